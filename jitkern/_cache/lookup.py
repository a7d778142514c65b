"""From a key to its entry: memory, the layers, the cache, the shared tier, then the compiler."""

import os
import time
from collections.abc import Callable

from jitkern._base.errors import CacheMiss, CompilerMissing
from jitkern._base.events import count, warn_once
from jitkern._base.locking import importing, one_at_a_time
from jitkern._base.memo import Memo
from jitkern._base.settings import Settings, current_settings, log
from jitkern._cache.tiers import Found, Tiers
from jitkern._compilers.toolchain import installed_version, missing_compiler
from jitkern._cuda.driver import can_load, gpu_names
from jitkern._model.entry import Entry
from jitkern._model.key import Key, digest

Make = Callable[[Key], Entry]

_entries: Memo[str, Entry] = Memo()


def compile_key(key: Key) -> Entry:
    with importing:
        from jitkern._compilers.process import CompilerProcess

    with CompilerProcess() as process:
        return process.compile(key)


def get(key: Key, make: Make = compile_key) -> Entry:
    """A worker's entry for `key`. If no tier has it, one thread of one process calls `make`."""
    name, settings = digest(key.recipe()), current_settings()

    def fetch(patience: float) -> Entry:
        tiers = Tiers(settings._replace(lock_timeout=patience))
        return _recall(name, key) or _remember(name, key, *obtain(tiers, key, make))

    return one_at_a_time(name, key, settings.lock_timeout, fetch)


def obtain(tiers: Tiers, key: Key, make: Make) -> Found:
    """Find the entry in storage, or make and store it. `get` calls this, and so does `warm`."""
    settings = tiers.settings
    # A strict worker has nowhere else to turn, so it asks a shared tier that has just failed.
    if found := tiers.serving(key, insist=settings.strict):
        return found

    count("misses", key)
    for layer in settings.cache_layers:
        if not os.path.isdir(layer):
            warn_once(layer, f"the cache layer {layer} is not a directory")
    with importing:
        from jitkern._cache.explain import log_making, miss_message
    if settings.strict:
        raise CacheMiss(miss_message(key, settings))
    if installed_version(key.compiler) is None:
        raise missing_compiler(key)

    try:
        with tiers.lock(key):
            if not (found := tiers.find_local(key)):  # another process may have got there first
                start = time.perf_counter()
                entry = make(key)
                count("compiles", key, seconds := time.perf_counter() - start)
                log_making(key, entry, seconds, settings)
                tiers.put(key, entry)
                found = entry, "made"
    except CompilerMissing:
        # A compiler that is installed but cannot be imported is as good as none.
        if tiers.warming or not (found := tiers.find(key, any_version=True)):
            raise
    return tiers.loadable(key, found)


def look_up(key: Key, settings: Settings | None = None, insist: bool = False) -> Entry | None:
    """`get`, but `None` where that would make the entry or wait for it."""
    if entry := _recall(name := digest(key.recipe()), key):
        return entry
    found = Tiers(settings or current_settings()).serving(key, insist)
    return found and _remember(name, key, *found)


def would_serve(key: Key, settings: Settings) -> Entry | None:
    """The entry that a new worker on this machine would run, with no shared tier to ask."""
    found = Tiers(settings._replace(remote=None)).serving(key)
    # A build machine's driver says nothing of the workers' unless it has their GPU.
    if found and not can_load(found[0].cuda_version) and gpu_names(key.arch):
        return None
    return found and found[0]


def _recall(name: str, key: Key) -> Entry | None:
    if entry := _entries.get(name):
        count("memory_hits", key)
    return entry


def _remember(name: str, key: Key, entry: Entry, tier: str) -> Entry:
    if tier != "made":
        count(f"{tier}_hits", key)
        log.debug("found %s in the %s, built by %s", key, tier, entry.built_by)
    return _entries.setdefault(name, entry)
