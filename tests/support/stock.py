"""Sound entries without a compile, for tests of what the storage does with them."""

import os
import time
from pathlib import Path

from jitkern._model.entry import decode
from jitkern._storage.store import Store
from tests.support.processes import REPO
from tests.support.project import entries

_RELEASED = decode(entries(REPO / "tests/model/format_1")[0].read_bytes())


def stock_entry(number, **recipe):
    """Entries that differ only in a number below 100 are of one size, `ENTRY_BYTES`."""
    return _RELEASED._replace(recipe={**_RELEASED.recipe, "tile": f"{number:02}", **recipe})


ENTRY_BYTES = len(stock_entry(0).encode())


def stock(directory, numbers, **recipe):
    """Publish an entry for each number, last used that many days ago. Returns their paths."""
    store, paths = Store(Path(directory)), []
    for number in numbers:
        store.publish(entry := stock_entry(number, **recipe))
        paths.append(store.path(entry.recipe, entry.compiler_version))
        last_used(paths[-1], number)
    return paths


def last_used(path, days_ago):
    os.utime(path, (time.time(), time.time() - days_ago * 86_400))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-99] ^= 4
    path.write_bytes(data)


def contents(directory):
    """Each entry's bytes, by its name within the cache."""
    return {str(path.relative_to(directory)): path.read_bytes() for path in entries(directory)}


def fingerprint(directory):
    """Changes if anything under `directory` is made, removed, written or touched."""
    return {path: path.stat().st_ctime_ns for path in [directory, *directory.rglob("*")]}


def counted():
    """The counts of `jitkern.stats()` that are not zero, without the times."""
    from jitkern import stats

    return {name: n for name, n in stats().items() if n and not name.endswith("_seconds")}
