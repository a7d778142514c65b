"""The commands that move entries between machines: `export`, `import`, `push` and `pull`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from jitkern._base.errors import BadBundle, DamagedEntry, JitkernError
from jitkern._base.settings import configure, current_settings
from jitkern._cli.contents import read_all
from jitkern._cli.options import AsJson, BadUsage, CacheDir, open_contents, open_store, user_input
from jitkern._cli.output import print_counts, tell
from jitkern._model.entry import Entry
from jitkern._storage.bundle import read_bundle, write_bundle
from jitkern._storage.eviction import cap_too_small, trim
from jitkern._storage.remote import Remote
from jitkern._storage.store import Store, entry_name

T = TypeVar("T")

_TRANSFERS_AT_ONCE = 8

Bundle = Annotated[str, typer.Argument(metavar="FILE", help="The bundle, a tar file.")]
Url = Annotated[
    str | None,
    typer.Argument(metavar="[URL]", help="The shared tier, in place of JITKERN_REMOTE."),
]


def export(file: Bundle, as_json: AsJson = False, cache_dir: CacheDir = None) -> None:
    """Write every entry to one reproducible file."""
    store = open_contents(required=True)

    def sound_entries() -> Iterator[Entry]:
        for path, entry in read_all(store):
            if isinstance(entry, Exception):
                raise JitkernError(
                    f"cannot export {path}: {entry}. Run `jitkern verify --fix` first."
                )
            yield entry

    path = _bundle_path(file)
    try:
        written = write_bundle(path, sound_entries())
    except OSError as error:
        raise JitkernError(f"cannot export to {path}: {error.strerror}") from None
    print_counts({"exported": written}, path, as_json)


def import_(file: Bundle, as_json: AsJson = False, cache_dir: CacheDir = None) -> None:
    """Add a bundle's entries, or none if any is damaged."""
    store = open_store()
    counts = dict.fromkeys(("imported", "cached"), 0)
    with _bundle_path(file).open("rb") as bundle:
        try:
            sizes = {_name(entry): len(entry.encode()) for entry in read_bundle(bundle)}
            _check_fit(sizes, "the bundle")
            for entry in read_bundle(bundle):
                if _holds(store, _name(entry)):
                    counts["cached"] += 1
                else:
                    store.receive(entry)
                    counts["imported"] += 1
        except BadBundle as error:
            raise JitkernError(f"cannot import {file}: {error}") from None
    _make_room(store, sizes)
    print_counts(counts, store, as_json)


def push(url: Url = None, as_json: AsJson = False, cache_dir: CacheDir = None) -> None:
    """Upload the entries of which the shared tier has no sound copy."""
    remote, store = _open_remote(url), open_contents(required=True)

    def upload(path: Path) -> str | None:
        try:
            entry = store.read(path)
        except DamagedEntry as damage:
            return _skip(path, damage)
        if entry is None:  # evicted meanwhile
            return None
        with suppress(DamagedEntry):
            if remote.read(store.name(path)):
                return "present"
        remote.publish(entry)
        return "pushed"

    _report(_transfer(upload, store.paths(), ("pushed", "present")), remote, as_json)


def pull(url: Url = None, as_json: AsJson = False, cache_dir: CacheDir = None) -> None:
    """Download the entries of which the cache has no sound copy."""
    remote, store = _open_remote(url), open_store()

    def download(name: str) -> str | None:
        if _holds(store, name):
            return "cached"
        try:
            entry = remote.read(name)
        except DamagedEntry as damage:
            return _skip(f"{remote}/{name}", damage)
        if entry is None:  # expired meanwhile
            return None
        store.receive(entry)
        return "pulled"

    if not (sizes := remote.sizes() if remote.exists() else {}):
        raise JitkernError(f"the shared tier {remote} holds no entries; is that the URL of a push?")
    _check_fit(sizes, "the whole shared tier")
    try:
        counts = _transfer(download, sizes, ("pulled", "cached"))
    finally:
        _make_room(store, sizes)
    _report(counts, store, as_json)


def _name(entry: Entry) -> str:
    return entry_name(entry.recipe, entry.compiler_version)


def _bundle_path(file: str) -> Path:
    path = Path(os.path.realpath(os.path.expanduser(file)))
    if file == "-" or (path.exists() and not path.is_file()):
        raise BadUsage(f"a bundle must be a regular file, which {file!r} is not")
    return path


def _open_remote(url: str | None) -> Remote:
    with user_input():
        if url is not None:
            configure(remote=url)
        settings = current_settings()
    if settings.remote is None:
        raise BadUsage("give the shared tier's URL, or set JITKERN_REMOTE")
    return Remote(settings.remote, settings.remote_timeout)


def _holds(store: Store, name: str) -> bool:
    with suppress(DamagedEntry):
        if store.read(path := store.directory / name):
            store.mark_used(path)
            return True
    return False


def _check_fit(sizes: Mapping[str, int], what: str) -> None:
    needed, max_size = sum(sizes.values()), current_settings().max_size
    if max_size and needed > max_size:
        raise JitkernError(cap_too_small(max_size, f"{what} ({needed} bytes)").strerror)


def _make_room(store: Store, arrivals: Iterable[str]) -> None:
    if max_size := current_settings().max_size:
        trim(store, max_size, newest={store.directory / name for name in arrivals})


def _skip(file: object, damage: DamagedEntry) -> str:
    tell(f"skipping {file}: {damage}")
    return "damaged"


def _transfer(
    move: Callable[[T], str | None], items: Iterable[T], outcomes: Iterable[str]
) -> dict[str, int]:
    """Count the outcomes of `move`. The first exception cancels all that have not begun."""
    counts = dict.fromkeys((*outcomes, "damaged"), 0)
    with ThreadPoolExecutor(_TRANSFERS_AT_ONCE) as pool:
        for outcome in filter(None, pool.map(move, items)):
            counts[outcome] += 1
    return counts


def _report(counts: dict[str, int], place: Store | Remote, as_json: bool) -> None:
    print_counts(counts, place, as_json)
    if counts["damaged"]:
        raise typer.Exit(1)
