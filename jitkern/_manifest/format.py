"""The manifest: the recipes that a program used, as JSON. docs/manifests.md gives the format."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jitkern._manifest.ecosystems import Row, Section, ecosystems
from jitkern._model.arch import arch_name, parse_arch
from jitkern._model.dtypes import parse_dtype
from jitkern._model.key import NO_DTYPE, canonical_json, is_op_name

FORMAT = 3
MAX_MANIFEST_BYTES = 32 << 20

_DECLARED = Section(
    {"op": str},
    {"source": str, "dtype": str, "tile": str, "values": dict, "module": str, "arch": str}
    | {"revision": int, "environment": dict},
)
_TUNED = Section(
    {"op": str, "gpu": str, "arch": str, "key": object},
    _DECLARED.optional | {"config": dict, "candidates": str},
    outcome=("config", "candidates"),
)
_SOURCE_FIELDS: tuple[dict[str, type], dict[str, type]] = (
    {"lines": list},
    {"module": str, "context": str},
)
_SOURCE_NAME = re.compile(r"\w[\w.]*\.(py|cu)@\w+", re.ASCII)
_TYPE_NAMES = {int: "a whole number", str: "a string", dict: "an object", list: "a list"}


@cache
def _sections() -> dict[str, Section]:
    adopted = {
        name: section for one in ecosystems().values() for name, section in one.SECTIONS.items()
    }
    others = {
        "adopted_by_call": Section({"op": str}, {}),
        "unrecorded": Section({"op": str, "reason": str}, {}),
    }
    return {"declared": _DECLARED, "tuned": _TUNED, **adopted, **others}


class Source(NamedTuple):
    """A file of an adopted kernel: one Triton function that stands alone, or CUDA C++."""

    file: str
    text: str
    module: str | None  # where `warm` can see whether the function has changed since
    context: str | None = None  # and whether the code around it has

    @property
    def name(self) -> str:
        return f"{self.file}@{hashlib.sha256(self.text.encode()).hexdigest()[:12]}"


Addition = tuple[str, Row, Sequence[Source]]  # a row, after its section and before its sources


class Manifest:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.format = FORMAT  # as the file states it
        self.rows: dict[str, list[Row]] = {section: [] for section in _sections()}
        self.sources: dict[str, Source] = {}
        self._places: dict[tuple[str, str], int] = {}

    def find(self, section: str, row: Row) -> Row | None:
        """The row itself if it is there, or for a choice, the one for the same problem."""
        place = self._places.get(_identity(section, row))
        return None if place is None else self.rows[section][place]

    def has(self, section: str, row: Row) -> bool:
        return canonical_json(self.find(section, row)) == canonical_json(row)

    def add(self, section: str, row: Row) -> None:
        """Add a row. An autotuning choice replaces the earlier one for the same problem."""
        rows = self.rows[section]
        place = self._places.setdefault(_identity(section, row), len(rows))
        rows[place : place + 1] = [row]

    def add_recent(self, item: Any) -> None:
        """Take in an item of "recent": one row under its section's name, and its new sources."""
        _check_fields(item, {}, {**dict.fromkeys((*_sections(), "sources"), dict), "mark": str})
        item.pop("mark", None)
        for name, fields in item.pop("sources", {}).items():
            self.sources[name] = _source(name, fields)
        for section, row in item.items():
            self.add(section, _row(section, row, self))

    def sources_of(self, row: Row) -> list[Source]:
        return [self.sources[name] for name in row["sources"]]

    def encode(self) -> bytes:
        """The file's bytes: sorted, a row to a line, so that a diff shows only real changes."""
        parts = [f'  "jitkern_manifest": {FORMAT}']
        for section, rows in self.rows.items():
            if rows:
                lines = ",\n".join(sorted(f"    {json.dumps(row)}" for row in rows))
                parts.append(f'  "{section}": [\n{lines}\n  ]')
        used = {name for rows in self.rows.values() for r in rows for name in r.get("sources", ())}
        if used:
            sources = {name: _source_fields(self.sources[name]) for name in sorted(used)}
            parts.append('  "sources": ' + json.dumps(sources, indent=2).replace("\n", "\n  "))
        return ("{\n" + ",\n".join(parts) + "\n}\n").encode()


def _identity(section: str, row: Row) -> tuple[str, str]:
    return section, canonical_json(row | dict.fromkeys(_sections()[section].outcome))


def recent_item(section: str, row: Row, sources: Sequence[Source]) -> bytes:
    texts = {source.name: _source_fields(source) for source in sources}
    return json.dumps({section: row, **({"sources": texts} if texts else {})}).encode()


def _source_fields(source: Source) -> dict[str, Any]:
    origin = {name: text for name in _SOURCE_FIELDS[1] if (text := getattr(source, name))}
    return {**origin, "lines": source.text.split("\n")}


def read_manifest(path: Path) -> Manifest:
    """Read and check a manifest. A `ValueError` gives the place and the cause."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_MANIFEST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the manifest {path}: {error.strerror}") from None
    try:
        check_manifest_size(len(data))
        if not data.strip():
            raise ValueError("it is empty")
        return _parse(path, json.loads(data, object_pairs_hook=_unique))
    except json.JSONDecodeError as error:
        place = f"{path}:{error.lineno}:{error.colno}"
        raise ValueError(f"{place}: not valid JSON: {_slip(error)}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def check_manifest_size(size: int) -> None:
    if size > MAX_MANIFEST_BYTES:
        raise ValueError(f"a manifest may be at most {MAX_MANIFEST_BYTES >> 20} MiB")


def _slip(error: json.JSONDecodeError) -> str:
    """Name a common editing mistake, where the parser says only what it expected."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith(("#", "//", "/*")):
        return "it cannot hold comments"
    if after.startswith("<<<<<<<"):
        return "it has a merge conflict"
    if before.endswith(",") and after.startswith(("]", "}")):
        return "no comma may follow the last item"
    return error.msg


def read_or_start(path: Path) -> Manifest:
    """Read a manifest to record into. An absent or empty file starts a new one."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    return read_manifest(path) if path.exists() and path.stat().st_size else Manifest(path)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a JSON object, refusing a repeated name. `json` would drop the first silently."""
    if len(fields := dict(pairs)) < len(pairs):
        twice = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"{twice!r:.80} is given twice in one object")
    return fields


def _parse(path: Path, document: Any) -> Manifest:
    if not isinstance(document, dict) or "jitkern_manifest" not in document:
        raise ValueError('not a manifest: it has no "jitkern_manifest" field')
    if (version := document.pop("jitkern_manifest")) not in range(1, FORMAT + 1):
        advice = "; upgrade jitkern" if type(version) is int and version > FORMAT else ""
        known = f"this jitkern reads 1 to {FORMAT}"
        raise ValueError(f"it has format {version!r:.40}, and {known}{advice}")
    _check_fields(
        document, {}, {**dict.fromkeys(_sections(), list), "sources": dict, "recent": list}
    )
    manifest = Manifest(path)
    manifest.format, place = version, ""
    try:
        for name, fields in document.get("sources", {}).items():
            place = f'"sources", {name!r:.200}'
            manifest.sources[name] = _source(name, fields)
        for section in _sections():
            for number, row in enumerate(document.get(section, ()), 1):
                place = f'"{section}", row {number}'
                checked, rows = _row(section, row, manifest), manifest.rows[section]
                manifest._places[_identity(section, checked)] = len(rows)
                rows.append(checked)  # even a repeat, so that messages number rows as the file does
        for number, item in enumerate(document.get("recent", ()), 1):
            place = f'"recent", row {number}'
            manifest.add_recent(item)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    return manifest


def _check_fields(fields: Any, required: dict[str, type], optional: dict[str, type]) -> None:
    if not isinstance(fields, dict):
        raise ValueError(f"an object is needed, not {fields!r:.80}")
    known = required | optional
    for name, value in fields.items():
        if name not in known:
            raise ValueError(f"unknown field {name!r:.80}; choose from {', '.join(known)}")
        if not isinstance(value, known[name]):
            raise ValueError(f'"{name}" must be {_TYPE_NAMES[known[name]]}, not {value!r:.80}')
    if missing := [name for name in required if name not in fields]:
        raise ValueError(f'"{missing[0]}" is missing')


def _source(name: str, fields: Any) -> Source:
    _check_fields(fields, *_SOURCE_FIELDS)
    if not _SOURCE_NAME.fullmatch(name):
        raise ValueError("a source is named like module.function.py@hash, with no folder")
    if not all(isinstance(line, str) for line in fields["lines"]):
        raise ValueError('"lines" must be a list of strings')
    text = "\n".join(fields["lines"])
    text.encode()  # refuses a lone surrogate here, where the place is known
    return Source(name.partition("@")[0], text, fields.get("module"), fields.get("context"))


def _row(section: str, row: Any, manifest: Manifest) -> Row:
    for name in ("tile", "arch"):
        if isinstance(row, dict) and type(row.get(name)) in (int, float):
            row[name] = str(row[name])
    required, optional, check, *_ = _sections()[section]
    _check_fields(row, required, optional)
    if section != "unrecorded" and not is_op_name(row["op"]):
        raise ValueError(f"{row['op']!r:.120} cannot be the name of an op")
    if "arch" in row:
        if not re.search(r"\d", row["arch"]) or "cuda" in row["arch"].lower():
            raise ValueError(f'"arch" must be like sm_90, not {row["arch"]!r:.80}')
        row["arch"] = arch_name(parse_arch(row["arch"]))
    if row.get("dtype", NO_DTYPE) != NO_DTYPE:
        row["dtype"] = parse_dtype(row["dtype"])
    for field in ("values", "constants", "config", "args", "environment", "needs"):
        allowed = str if field in ("args", "environment", "needs") else str | int | float
        if (section, field) == ("tuned", "config"):
            continue  # an option may be a list, and replay takes only a declared candidate
        for name, value in row.get(field, {}).items():
            if not isinstance(value, allowed):
                raise ValueError(f'{name!r:.80} in "{field}" cannot be {value!r:.80}')
    if row.get("sources") == []:
        raise ValueError('"sources" is empty')
    for name in row.get("sources", ()):
        if not isinstance(name, str) or name not in manifest.sources:
            raise ValueError(f'{name!r:.200} is not among the manifest\'s "sources"')
    if check:
        check(row)
    return dict(row)
