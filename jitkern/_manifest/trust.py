"""The host code that manifests vouch for: a row does so by an entry's `id` and `sha256`."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from jitkern._base.events import warn_once
from jitkern._base.memo import Memo
from jitkern._base.settings import Settings
from jitkern._manifest.ecosystems import Row
from jitkern._manifest.format import Manifest, read_manifest, read_or_start
from jitkern._model.entry import Entry
from jitkern._model.key import Key, id_of
from jitkern._storage.store import Store

_digests: Memo[Path, dict[str, list[str]]] = Memo()  # a manifest's, by id


def voucher(entry: Entry) -> Row:
    """The fields with which a row vouches for an entry."""
    return {"id": id_of(entry.recipe), "sha256": entry.sha256}


def check_voucher(row: Row) -> None:
    for field, digits in ("id", 32), ("sha256", 64):
        if not re.fullmatch(f"[0-9a-f]{{{digits}}}", row[field]):
            raise ValueError(f'"{field}" must be {digits} hex digits, not {row[field]!r:.80}')


def vouched(key: Key, settings: Settings) -> Key:
    """`key`, with what the manifests that a worker trusts or records into say of it."""
    readers: dict[Path, Callable[[Path], Manifest]] = dict.fromkeys(settings.trust, read_manifest)
    readers |= {settings.record: read_or_start} if settings.record else {}
    if not (readers and key.kind.runs_on_host):
        return key
    name = id_of(key.recipe())
    found = (d for path, read in readers.items() for d in _in_manifest(path, read).get(name, ()))
    return key._replace(vouched=tuple(found))


def folder_beside(manifest: Path) -> Store:
    """Where a recording keeps its artifacts, which no build could make again."""
    return Store(manifest.with_suffix(".artifacts"))


def _in_manifest(path: Path, read: Callable[[Path], Manifest]) -> dict[str, list[str]]:
    def digests() -> dict[str, list[str]]:
        found = defaultdict(list)
        try:
            rows = [row for rows in read(path).rows.values() for row in rows if "sha256" in row]
        except ValueError as error:
            warn_once((path, "trust"), f"{error}; it vouches for no host code")
            return {}
        for row in sorted(rows, key=lambda row: row["sha256"]):
            found[row["id"]].append(row["sha256"])
        return found

    return _digests.once(path, digests)
