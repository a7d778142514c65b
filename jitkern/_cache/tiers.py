"""The layers, the cache and the shared tier as one: find an entry in them, or put one there.

Host code is found only if its SHA-256 is vouched for: by a manifest, through `Key.vouched`, or by a
mark that its maker or `warm` left in a cache. No bundle and no shared tier can carry a mark.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from jitkern._base.errors import DamagedEntry, JitkernError, RemoteError
from jitkern._base.events import count, warn_once
from jitkern._base.locking import importing, key_lock
from jitkern._base.memo import Memo
from jitkern._base.settings import NO_HOME, Settings
from jitkern._compilers.toolchain import installed_version, installed_versions, toolchain
from jitkern._cuda.driver import can_load
from jitkern._model.entry import Entry
from jitkern._model.key import Key, digest, id_of
from jitkern._storage.store import Store, entry_name, local_stores

# After a failure the shared tier is left alone for this long, or every key would wait for it.
REMOTE_REST_SECONDS = 60

Found = tuple[Entry, str]  # with where it came from: "layer", "cache", "remote" or "made"

_in_use: Memo[Path, None] = Memo()
_damaged_files: Memo[object, None] = Memo()
_to_repair: Memo[str, bool] = Memo()
_remote_failures: Memo[str, float] = Memo()


class Tiers:
    """All the storage. A failure is only a warning, except that a write fails `warming`."""

    def __init__(self, settings: Settings, warming: bool = False) -> None:
        self.settings, self.warming = settings, warming
        self._store = Store(settings.cache_dir) if settings.cache_dir else None

    def find(self, key: Key, *, local: bool = False, insist: bool = False) -> Found | None:
        """The installed compiler's entry. Else another version's, if strict or none is installed.

        `local` leaves out the shared tier, and `insist` asks it even if it has just failed.
        """
        found = self._search(key, self.settings.strict, False, local, insist)
        return found and self.loadable(key, found, local)

    def loadable(self, key: Key, found: Found, local: bool = False) -> Found:
        """`found`, or another compiler version's entry if the driver can load only that."""
        if can_load(found[0].cuda_version):
            return found
        return (self._search(key, True, True, local, False) or found)[0], found[1]

    def trusted(self, key: Key) -> list[str]:
        """The digests vouched for, always in one order, so that a fleet runs the same code."""
        ranks = self.marks(id_of(key.recipe()))
        return list(dict.fromkeys([*key.vouched, *sorted(ranks, key=lambda one: -ranks[one])]))

    def marks(self, name: str) -> dict[str, int]:
        ranks: dict[str, int] = {}
        for store in local_stores(self.settings):
            with suppress(OSError):  # the look-up warns of a cache that cannot be read
                for sha256, rank in store.trusted(name).items():
                    ranks[sha256] = max(rank, ranks.get(sha256, 0))
        return ranks

    def _search(
        self, key: Key, any_version: bool, loadable: bool, local: bool, insist: bool
    ) -> Found | None:
        if (found := self._find_local(key, any_version, loadable)) or local:
            return found
        # A download holds no lock, so that ranks wait for a slow server side by side, not in turn.
        if entry := self._download(key, any_version, loadable, insist):
            self.put(key, entry)
        return entry and (entry, "remote")

    def _find_local(self, key: Key, any_version: bool, loadable: bool) -> Found | None:
        recipe = key.recipe()
        for version in _wanted_versions(key, any_version):
            for store in local_stores(self.settings):
                for path in [store.path(recipe, version)] if version else _listed(store, key):
                    entry = _read(store, path, key)
                    if not (entry and self._will_do(key, entry, version, loadable)):
                        continue
                    if store.directory in self.settings.cache_layers:
                        return entry, "layer"
                    store.mark_used(path)
                    store.claim(path, key.owner)
                    _in_use[path] = None
                    return entry, "cache"
        return None

    def _download(self, key: Key, any_version: bool, loadable: bool, insist: bool) -> Entry | None:
        if (url := self.settings.remote) is None:
            return None
        failed = _remote_failures.get(url)
        if failed and time.monotonic() - failed < REMOTE_REST_SECONDS and not insist:
            return None
        with importing:
            from jitkern._storage.remote import Remote

        remote, recipe = Remote(url, self.settings.remote_timeout), key.recipe()
        try:
            for version in _wanted_versions(key, any_version):
                for name in [entry_name(recipe, version)] if version else remote.versions(recipe):
                    try:
                        entry = remote.read(name)
                        if entry and self._will_do(key, entry, version, loadable):
                            return entry
                    except DamagedEntry as damage:
                        _note_damage(key, file := f"{remote}/{name}")
                        advice = "`jitkern push` from a sound cache replaces it"
                        warn_once((url, "damaged"), f"ignoring {file}: {damage}; {advice}")
        except RemoteError as error:
            _remote_failures[url] = time.monotonic()
            count("remote_errors", key)
            warn_once(url, f"{error}; going on without it")
        return None

    def _will_do(self, key: Key, entry: Entry, version: str | None, loadable: bool) -> bool:
        """Whether to take an entry that was found under `version`, or under any."""
        needs_mark = key.kind.runs_on_host and entry.sha256 not in key.vouched
        if needs_mark and entry.sha256 not in self.marks(id_of(key.recipe())):
            return False
        if loadable and not can_load(entry.cuda_version):
            return False
        if not (key.kind.can_be_rebuilt and (compiler := toolchain(key.compiler))):
            return True
        if version is None:
            return compiler.may_stand_in(key, entry, loadable)
        return not compiler.objection(entry)

    def lock(self, key: Key) -> AbstractContextManager[None]:
        """Keeps the other processes that share the cache from making `key` at the same time."""
        if self._store is None:
            return nullcontext()
        path, timeout = self._store.lock_path(key.recipe()), self.settings.lock_timeout
        return key_lock(path, str(key), timeout, done=lambda: bool(self.find(key, local=True)))

    def put(self, key: Key, entry: Entry, vouch: bool = False) -> None:
        """Write `entry` to the cache, and evict down to the cap. `vouch` marks host code."""
        in_memory = "kernels are kept in memory only"
        if (store := self._store) is None:
            return warn_once(None, f"cannot write to a kernel cache ({NO_HOME}); {in_memory}")
        try:
            entry = _beside_other_builds(store, key, entry)
            if max_size := self.settings.max_size:
                _publish_under_cap(store, entry, max_size)
            else:
                store.publish(entry)
            if vouch and key.kind.runs_on_host:
                store.trust(id_of(entry.recipe), entry.sha256)
        except OSError as error:
            count("write_errors", key)
            if self.warming:
                raise JitkernError(f"cannot write to the cache {store}: {error.strerror}") from None
            message = f"cannot write to the kernel cache {store} ({error}); {in_memory}"
            return warn_once(store.directory, message)
        store.claim(store.path(entry.recipe, entry.compiler_version), key.owner)
        if hasattr(key.kind, "catalogued"):
            with importing:
                from jitkern._cache import catalog

            catalog.add(store, entry.recipe)
        if _to_repair.pop(digest(entry.recipe), False):
            count("repairs", key)


def _wanted_versions(key: Key, any_version: bool) -> Iterator[str | None]:
    """The compiler versions to look for, best first. `None` stands for any version."""
    yield from installed_versions(key.compiler)
    may_differ = any_version and not key.kind.needs_installed_compiler
    if may_differ or installed_version(key.compiler) is None:
        yield None


def _beside_other_builds(store: Store, key: Key, entry: Entry) -> Entry:
    """`entry`, under its compiler's longest version if another build has the usual one."""
    if "build" in entry.metadata and (compiler := toolchain(key.compiler)):
        with suppress(DamagedEntry):
            there = store.read(store.path(entry.recipe, entry.compiler_version))
            if there and compiler.objection(there) and not compiler.objection(entry):
                return entry._replace(compiler_version=[*compiler.versions()][-1])
    return entry


def _listed(store: Store, key: Key) -> list[Path]:
    try:
        return store.versions(key.recipe())
    except OSError as error:
        _warn_unreadable(store, error)
        return []


def _read(store: Store, path: Path, key: Key) -> Entry | None:
    try:
        return store.read(path)
    except DamagedEntry as damage:
        _note_damage(key, path)
        warn_once(path, f"ignoring the cache entry {path}: {damage}")
    except OSError as error:
        _warn_unreadable(store, error)
    return None


def _warn_unreadable(store: Store, error: OSError) -> None:
    warn_once(store.directory, f"cannot read the kernel cache {store.directory}: {error}")


def _note_damage(key: Key, file: object) -> None:
    _damaged_files.once(file, lambda: count("damaged", file))
    _to_repair[digest(key.recipe())] = True


def _publish_under_cap(store: Store, entry: Entry, max_size: int) -> None:
    """Write, then evict. Evicting an entry in use is an error, so that `warm` reports the gap."""
    with importing:
        from jitkern._storage.eviction import cap_too_small, make_room

    path, size = store.path(entry.recipe, entry.compiler_version), len(entry.encode())
    if fits := size <= max_size:
        # First, so that another thread's eviction cannot see the file and take it for unused.
        _in_use[path] = None
        store.publish(entry)
    evicted = make_room(store, max_size, _in_use, path)
    if not fits or any(path in _in_use for path in evicted):
        raise cap_too_small(max_size, "all the kernels in use")
