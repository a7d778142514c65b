"""From a key to its entry: memory, then disk, then the compiler under the key's lock."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from jitkern import _explain, _settings
from jitkern._compilers import compile_once, installed_version, missing_compiler
from jitkern._entry import Entry
from jitkern._errors import CacheMiss, CompilerMissing, DamagedEntry
from jitkern._events import count, warn_once
from jitkern._key import Key, digest
from jitkern._locking import key_lock
from jitkern._memo import Memo
from jitkern._settings import NO_HOME, log
from jitkern._store import Store

_entries: Memo[str, Entry] = Memo()


def get(key: Key) -> Entry:
    """A worker's look-up, which gets its kernel whatever the storage does."""
    name = digest(key.recipe())
    with _entries.lock(name):
        if name in _entries:
            count("hits")
        return _entries.once(name, lambda: _fetch(key))


def _fetch(key: Key) -> Entry:
    settings = _settings.current()
    store = Store(settings.cache_dir) if settings.cache_dir else None
    if entry := find(store, key, any_version=settings.strict):
        return _hit(key, entry)
    if settings.strict:
        raise CacheMiss(_explain.miss_message(key))
    if store is None:
        _run_from_memory(None, NO_HOME)
        return _compile(key, compile_once)
    try:
        entry, compiled = build(
            store, key, compile_once, settings.lock_timeout, lambda e: _run_from_memory(store, e)
        )
    except CompilerMissing:
        # A compiler that is installed but cannot be imported is as good as none.
        if entry := find(store, key, any_version=True):
            return _hit(key, entry)
        raise
    return entry if compiled else _hit(key, entry)


def find(store: Store | None, key: Key, any_version: bool = False) -> Entry | None:
    """The installed compiler's entry; failing that, if allowed or there is none, another's."""
    if store is None:
        return None
    try:
        for path in _candidates(store, key, any_version):
            try:
                if entry := store.read(path):
                    return entry
            except DamagedEntry as damage:
                warn_once(path, f"ignoring the cache entry {path}: {damage}")
    except OSError as error:
        warn_once(store.directory, f"cannot read the kernel cache {store.directory}: {error}")
    return None


def _candidates(store: Store, key: Key, any_version: bool) -> Iterator[Path]:
    recipe, version = key.recipe(), installed_version(key.compiler)
    if version is not None:
        yield store.path(recipe, version)
    if version is None or any_version:
        yield from store.versions(recipe)


def build(
    store: Store,
    key: Key,
    compiler: Callable[[Key], Entry],
    lock_timeout: float,
    on_write_error: Callable[[OSError], None],
) -> tuple[Entry, bool]:
    """Compile and publish `key` unless another process gets there first. True if we compiled."""
    if installed_version(key.compiler) is None:
        raise missing_compiler(key)
    lock = store.lock_path(key.recipe())
    with key_lock(lock, str(key), lock_timeout, done=lambda: find(store, key) is not None):
        if entry := find(store, key):
            return entry, False
        entry = _compile(key, compiler)
        try:
            store.publish(entry)
        except OSError as error:
            on_write_error(error)
        return entry, True


def _compile(key: Key, compiler: Callable[[Key], Entry]) -> Entry:
    start = time.perf_counter()
    entry = compiler(key)
    count("compiles")
    _explain.log_compile(key, entry, time.perf_counter() - start)
    return entry


def _hit(key: Key, entry: Entry) -> Entry:
    count("hits")
    log.debug("found %s in the cache, built by %s", key, entry.built_by)
    return entry


def _run_from_memory(store: Store | None, cause: object) -> None:
    directory = store.directory if store else None
    place = f"the kernel cache {directory}" if store else "a kernel cache"
    warn_once(directory, f"cannot write to {place} ({cause}); kernels are kept in memory only")
