"""Keeps a cache under a size cap. The least recently used entries go first."""

import errno
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from jitkern._events import count
from jitkern._store import Store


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


def trim(store: Store, max_size: int, newest: Container[Path] = ()) -> list[Path]:
    """Evict down to the cap. `newest` go last, whatever a coarse or skewed clock says of them."""
    entries = sorted(usage(store), key=lambda entry: entry.path in newest)
    evicted = [entry.path for entry in excess(entries, max_size)]
    for path in evicted:
        store.remove(path)
        count("evictions", path)
    return evicted


def cap_too_small(max_size: int, needed_for: str) -> OSError:
    return OSError(
        errno.EDQUOT, f"JITKERN_MAX_SIZE ({max_size} bytes) is too small for {needed_for}"
    )
