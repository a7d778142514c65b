"""A bundle: a cache's entries as one plain tar file. docs/cache.md gives the format."""

import io
import json
import os
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, cast

from jitkern._base.errors import BadBundle, DamagedEntry
from jitkern._base.files import replacing
from jitkern._model.entry import Entry
from jitkern._storage.store import check_size, decode_named, entry_name, is_entry_name

FORMAT = 1
INDEX = "jitkern-bundle.json"
MAX_BYTES = 64 << 30
MAX_ENTRIES = 1_000_000

_MAX_INDEX_BYTES = 1 << 20


def write_bundle(path: Path, entries: Iterable[Entry]) -> int:
    """Write `entries` in the order given, with no time, owner or umask. Returns how many."""
    with replacing(path, path.with_name(f".{os.urandom(16).hex()}.part")) as file:
        # The index comes first but is written last, once the count is known.
        file.seek(2 * tarfile.BLOCKSIZE)
        written = 0
        with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as tar:
            for entry in entries:
                data, name = entry.encode(), entry_name(entry.recipe, entry.compiler_version)
                tar.addfile(_member(name, data), io.BytesIO(data))
                written += 1
        index = json.dumps({"format": FORMAT, "entries": written}).encode() + b"\n"
        file.seek(0)
        file.write(_member(INDEX, index).tobuf(tarfile.PAX_FORMAT) + index)
    return written


def _member(name: str, data: bytes) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    return member


def read_bundle(file: IO[bytes]) -> Iterator[Entry]:
    """Yield each entry, checked. `BadBundle` may come at the very end, so read all first."""
    if file.seek(0, os.SEEK_END) > MAX_BYTES:
        raise BadBundle(f"it is larger than {MAX_BYTES >> 30} GiB")
    file.seek(0)
    try:
        tar = tarfile.TarFile(fileobj=file)
    except (tarfile.TarError, ValueError):
        raise BadBundle("it is not a plain tar file; decompress it first if need be") from None
    try:
        yield from _entries(tar)
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise BadBundle(f"it is damaged or cut short ({error})") from None


def _entries(tar: tarfile.TarFile) -> Iterator[Entry]:
    expected = _read_index(tar)
    names: set[str] = set()
    while member := tar.next():
        name = member.name
        if not (member.isfile() and is_entry_name(name)) or name in names:
            raise BadBundle(f"it holds {name!r:.300}, which is not an entry of its own in a cache")
        names.add(name)
        if len(names) > expected:
            raise BadBundle(f"it holds more than the {expected} entries that its index counts")
        try:
            check_size(member.size)
            yield decode_named(_contents(tar, member), name)
        except DamagedEntry as damage:
            raise BadBundle(f"its entry {name} is damaged: {damage}") from None
    if len(names) < expected:
        raise BadBundle(f"it is damaged or cut short after {len(names)} of {expected} entries")


def _read_index(tar: tarfile.TarFile) -> int:
    member = tar.next()
    if not (member and member.name == INDEX and member.isfile() and member.size < _MAX_INDEX_BYTES):
        raise BadBundle(f"it does not start with {INDEX}, as `jitkern export` writes")
    index = json.loads(_contents(tar, member))
    version = index.get("format") if isinstance(index, dict) else None
    if type(version) is int and version > FORMAT:
        raise BadBundle(f"it has format {version} and this release reads {FORMAT}; upgrade jitkern")
    if version != FORMAT or type(expected := index.get("entries")) is not int or expected < 0:
        raise BadBundle(f"its {INDEX} is damaged")
    if expected > MAX_ENTRIES:
        raise BadBundle(f"it holds more than {MAX_ENTRIES} entries")
    return expected


def _contents(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    return cast(IO[bytes], tar.extractfile(member)).read()
