"""Keeps a cache under a size cap. The least recently used entries go first."""

import errno
from collections import OrderedDict
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from jitkern._base.events import count
from jitkern._base.memo import Memo
from jitkern._storage.store import Store


class Usage(NamedTuple):
    last_used: float
    path: Path
    size: int


def usage(store: Store) -> list[Usage]:
    """Every entry, the least recently used first. None is opened."""
    found = []
    for path in store.paths():
        if status := store.status(path):
            found.append(Usage(status.st_mtime, path, status.st_size))
    return sorted(found, key=lambda entry: entry.last_used)


def excess(entries: list[Usage], max_size: int) -> list[Usage]:
    """The first of `entries`, as many as must go for the rest to fit."""
    over = sum(entry.size for entry in entries) - max_size
    chosen = []
    for entry in entries:
        if over <= 0:
            break
        chosen.append(entry)
        over -= entry.size
    return chosen


def _eviction_order(store: Store, newest: Container[Path]) -> list[Usage]:
    """Entries in the order to evict them. `newest` go last, whatever the clock says."""
    return sorted(usage(store), key=lambda entry: entry.path in newest)


def trim(store: Store, max_size: int, newest: Container[Path] = ()) -> list[Path]:
    """Evict down to the cap."""
    entries = _eviction_order(store, newest)
    return _evict(store, [entry.path for entry in excess(entries, max_size)])


class _Ledger:
    """What a cache holds, as listed once and as this process has changed it since."""

    def __init__(self, store: Store, newest: Container[Path]) -> None:
        entries = _eviction_order(store, newest)
        self.newest = newest
        self.sizes = OrderedDict((entry.path, entry.size) for entry in entries)
        self.total = sum(self.sizes.values())


_ledgers: Memo[Path, _Ledger | None] = Memo()


@contextmanager
def many_writes(store: Store, max_size: int | None) -> Iterator[None]:
    """Make eviction list the cache twice in all, rather than after each write inside."""
    _ledgers[store.directory] = None
    try:
        yield
    finally:
        ledger = _ledgers.pop(store.directory, None)
    if ledger and max_size:  # others may have written meanwhile
        trim(store, max_size, ledger.newest)


def make_room(store: Store, max_size: int, newest: Container[Path], written: Path) -> list[Path]:
    """`trim`, after a write."""
    if store.directory not in _ledgers:
        return trim(store, max_size, newest)
    evicted = []
    with _ledgers.lock():
        ledger = _ledgers[store.directory] = _ledgers[store.directory] or _Ledger(store, newest)
        if status := store.status(written):
            ledger.total += status.st_size - ledger.sizes.pop(written, 0)
            ledger.sizes[written] = status.st_size
        while ledger.total > max_size:
            path, size = ledger.sizes.popitem(last=False)
            ledger.total -= size
            evicted.append(path)
    return _evict(store, evicted)


def _evict(store: Store, paths: list[Path]) -> list[Path]:
    for path in paths:
        store.remove(path)
        count("evictions", path)
    return paths


def cap_too_small(max_size: int, needed_for: str) -> OSError:
    return OSError(
        errno.EDQUOT, f"JITKERN_MAX_SIZE ({max_size} bytes) is too small for {needed_for}"
    )
