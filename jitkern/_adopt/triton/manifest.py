"""Triton's sections of a manifest, and the entries that their rows ask for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from jitkern._adopt.triton import promises
from jitkern._adopt.triton.forms import (
    definition,
    general_forms,
    untyped_parameters,
    varying_constants,
)
from jitkern._adopt.triton.keys import triton_key, tuning_key
from jitkern._adopt.triton.neighbors import neighbors
from jitkern._base.settings import current_settings
from jitkern._declare.languages import TRITON_OPTIONS
from jitkern._manifest.ecosystems import Row, Section
from jitkern._manifest.findings import Finding, Gap, Note, Spare, Wanted
from jitkern._manifest.format import Manifest
from jitkern._manifest.freshness import has_changed
from jitkern._model.arch import arch_name
from jitkern._model.key import canonical_json


def _check(row: Row) -> None:
    """Check a row. Only the compiler can tell whether an option exists."""
    options = row.get("options", {})
    variables = options.get("environment", {})
    if not (isinstance(variables, dict) and all(isinstance(v, str) for v in variables.values())):
        raise ValueError('"environment" must be an object of strings')
    for name, kind in TRITON_OPTIONS.items():
        if name in options and type(options[name]) is not kind:
            raise ValueError(f"option {name} must be {kind.__name__}, not {options[name]!r:.80}")
    if f".{row['op']}.py@" not in row["sources"][0]:
        raise ValueError(f"the first source must be that of {row['op']}, not {row['sources'][0]}")


SECTIONS = {
    "triton": Section(
        {"op": str, "args": dict, "constants": dict, "options": dict, "sources": list},
        {"arch": str, "variables": dict},
        _check,
    ),
    "autotuned": Section(
        {"op": str, "gpu": str, "arch": str, "key": str, "config": dict}
        | {"candidates": str, "sources": list},
        {"heuristics": list},
        _check,
    ),
}


def wanted(manifest: Manifest, arch: int) -> Iterator[Finding]:
    name = arch_name(arch)
    folders = manifest.path.absolute().parent, Path.cwd()
    changed = {source for source in manifest.sources.values() if has_changed(source, folders)}
    built = _Configurations(manifest.rows["triton"])
    tuned_here = [row for row in manifest.rows["autotuned"] if row["arch"] == name]
    problems_here = {(row["op"], row["key"]) for row in tuned_here}
    ops_here = {row["op"] for row in tuned_here}
    kernels: dict[str, list[Row]] = defaultdict(list)
    for row in manifest.rows["triton"] + manifest.rows["autotuned"]:
        op, sources = row["op"], manifest.sources_of(row)
        files = {source.file: source.text for source in sources}
        if row.get("arch", name) != name and op in ops_here:
            continue  # another GPU's choice, which may not even compile for this one
        if edited := [source for source in sources if source in changed]:
            what = f"{edited[0].file.removesuffix('.py')} has changed since it was recorded"
            yield Gap(op, f"cannot build {op}: {what}. {promises.AGAIN}")
        elif "config" not in row:
            yield Wanted(triton_key(row, files, arch), manifest.path)
            kernels[row["sources"][0]].append(row)
        elif row["arch"] == name:
            yield Wanted(tuning_key(row, files), manifest.path, {"config": row["config"]})
            if not built.has(row):
                what = f'no row of "triton" has the choice {row["config"]} for {op}'
                yield Gap(op, f"{what}. Record again, or edit the kernel's row too.")
    for row in manifest.rows["autotuned"]:
        if (row["op"], row["key"]) not in problems_here:
            what = f"{row['op']} was autotuned for {row['key']} on {row['gpu']}"
            yield Gap(row["op"], f"{what}, but on no {name} GPU. Record on one too.")
    for rows in kernels.values():
        with suppress(SyntaxError, ValueError):  # the compiler reports a row that was mistyped
            yield from _for_other_calls(manifest, rows, arch)
        yield from promises.of_kernel(manifest, rows, folders)
    yield from promises.of_choices(manifest, tuned_here, arch, folders)


def _for_other_calls(manifest: Manifest, rows: Sequence[Row], arch: int) -> Iterator[Finding]:
    """The general forms and neighbours of one kernel's rows, and what those leave uncovered."""
    op, first, settings = rows[0]["op"], rows[0]["sources"][0], current_settings()
    untyped = untyped_parameters(text := manifest.sources[first].text, op)

    def spare(form: Row, lack: str, detail: str = "") -> Spare:
        files = {source.file: source.text for source in manifest.sources_of(form)}
        return Spare(triton_key(form, files, arch), lack, detail)

    for form, calls in general_forms(rows, untyped):
        yield spare(form, calls and f"{op} has no general form for {calls}, which would miss")
    choices = [row for row in manifest.rows["autotuned"] if row["sources"][0] == first]
    tuned = {n for row in choices for n in row["config"] if n not in row.get("heuristics", ())}
    budget = 0 if settings.exact else settings.neighbors
    near = neighbors(rows, definition(text, op), untyped, tuned) if budget else []
    for name, form in near[:budget]:
        yield spare(form, f"{op}: some neighbours are absent, or do not compile, for ", name)
    varying = varying_constants(rows, untyped) - tuned
    if names := ", ".join(sorted(varying)):
        what = "these constants varied in the recording, and a new value"
        what += " would miss, unless it is a neighbour" if budget else " would miss"
        yield Note(op, f"{op}: {what}: {names}")
    if names := ", ".join(sorted({name for name, _ in near[budget:]})):
        what = f"{len(near) - budget} more neighbours are over the budget of {budget}"
        yield Note(op, f"{op}: {what} (JITKERN_NEIGHBORS), for {names}")


class _Configurations:
    """The configurations with which a manifest's kernels were recorded."""

    def __init__(self, kernels: Sequence[Row]) -> None:
        self._values: dict[str, list[Row]] = defaultdict(list)
        self._index: dict[tuple[str, ...], dict[tuple[str, ...], set[str]]] = {}
        for kernel in kernels:
            options = {"num_ctas": 1, "maxnreg": None, **kernel["options"]}
            values = {name: options[name] for name in TRITON_OPTIONS if name in options}
            self._values[kernel["sources"][0]].append(values | kernel["constants"])

    def has(self, choice: Row) -> bool:
        """Whether some kernel agrees with a choice in all the values that it states."""
        source, config = choice["sources"][0], choice["config"]
        names = sorted(config.keys() - set(choice.get("heuristics", ())))
        if (place := (source, *names)) not in self._index:
            self._index[place] = defaultdict(set)
            for values in self._values[source]:
                stated = tuple(name for name in names if name in values)
                self._index[place][stated].add(canonical_json([values[n] for n in stated]))
        return any(
            canonical_json([config[name] for name in stated]) in seen
            for stated, seen in self._index[place].items()
        )
