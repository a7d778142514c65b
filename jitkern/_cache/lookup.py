"""From a key to its entry: memory, the layers, the cache, the shared tier, then the compiler.

This is the one way in. `get` is `look_up`, then `missed`, then making and storing under a lock. A
library that compiles by itself, and must not wait for a lock, takes the same steps one at a time.
"""

import logging
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from jitkern._base.errors import CacheMiss, CompilerMissing
from jitkern._base.events import count, missed_ops, warn_once
from jitkern._base.locking import importing, one_at_a_time
from jitkern._base.memo import Memo
from jitkern._base.settings import Settings, current_settings, log
from jitkern._cache.tiers import Found, Tiers
from jitkern._compilers.toolchain import installed_version, missing_compiler
from jitkern._model.entry import Entry
from jitkern._model.key import Key, digest

Make = Callable[[Key], Entry]
Fits = Callable[[Entry], bool]  # judges what no key can name, such as the headers that were read
Made = Callable[[float], None]  # is told when the work began, by `time.perf_counter`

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
    if found := tiers.find(key, insist=settings.strict):
        return found
    made = missed(key, settings)
    if installed_version(key.compiler) is None:
        raise missing_compiler(key)
    try:
        with tiers.lock(key):
            if not (found := tiers.find(key, local=True)):  # another process may have been first
                start = time.perf_counter()
                found = make(key), "made"
                made(start)
                tiers.put(key, found[0], vouch=True)
    except CompilerMissing:
        # A compiler that is installed but cannot be imported is as good as none.
        if tiers.warming or not (found := Tiers(settings._replace(strict=True)).find(key)):
            raise
    return tiers.loadable(key, found)


def look_up(
    key: Key, settings: Settings | None = None, insist: bool = False, fits: Fits = bool
) -> Entry | None:
    """`get`, but `None` where that would make the entry or wait for it, or if it does not fit."""
    if entry := _entries.get(name := digest(key.recipe())):
        return _recall(name, key) if fits(entry) else None
    found = Tiers(settings or current_settings()).find(key, insist=insist)
    return _remember(name, key, *found) if found and fits(found[0]) else None


def missed(key: Key, settings: Settings, metadata: Mapping[str, Any] = {}, why: str = "") -> Made:
    """Count a miss, which strict mode refuses. Call the result once the entry has been made.

    `metadata` is as much of the entry's as is known. `why` is for a cause that no key shows.
    """
    count("misses", key)
    missed_ops[key.op] = None
    for layer in settings.cache_layers:
        if not os.path.isdir(layer):
            warn_once(layer, f"the cache layer {layer} is not a directory")
    with importing:
        from jitkern._cache.explain import diagnose, refusal, remedy

    def explanation() -> str:
        return f"{why or diagnose(key, settings, metadata).reason} {remedy(key, settings)}"

    def made(start: float) -> None:
        count("compiles", key, seconds := time.perf_counter() - start)
        level = logging.WARNING if settings.serve else logging.INFO
        if log.isEnabledFor(level):  # comparing entries reads the cache
            how = f"{key.compiler} {installed_version(key.compiler)} in {seconds:.2f} s"
            log.log(level, "%s %s with %s. %s", key.kind.done, key, how, explanation())

    if settings.strict:
        raise CacheMiss(f"{refusal(key, settings)} {explanation()}")
    return made


def _recall(name: str, key: Key) -> Entry | None:
    if entry := _entries.get(name):
        count("memory_hits", key)
    return entry


def _remember(name: str, key: Key, entry: Entry, tier: str) -> Entry:
    if tier != "made":
        count(f"{tier}_hits", key)
        log.debug("found %s in the %s, built by %s", key, tier, entry.built_by)
    return _entries.setdefault(name, entry)
