"""What a hit and each command cost in a cache of 10,000 entries. Needs no GPU.

The entries are copies of a real one under other keys, all of its op and arch: the worst layout.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jitkern
from jitkern import _memo
from jitkern._builtin.varlen import PACK
from jitkern._eviction import trim, usage
from jitkern._store import Store

SMALL, LARGE = 10, 10_000
MOST_SECONDS, MOST_MEGABYTES = 5, 200
VARIANT = PACK.variants()[0]


def fill(cache: Path, size: int) -> Store:
    store = Store(cache)
    with _memo.set_aside():
        jitkern.configure(cache_dir=cache)
        VARIANT.compile("sm_90")
    entry = store.read(next(store.paths()))
    for number in range(1, size):
        store.publish(entry._replace(recipe={**entry.recipe, "tile": f"copy{number}"}))
    return store


def hits(stores: dict[int, Store]) -> None:
    times: dict[int, list[float]] = {size: [] for size in stores}
    for _ in range(300):
        for size, store in stores.items():  # in turn, so that other load hits both alike
            _memo.forget()
            jitkern.configure(cache_dir=store.directory, strict=True)
            start = time.perf_counter()
            VARIANT.compile("sm_90")
            times[size].append(time.perf_counter() - start)
    for size, seconds in times.items():
        print(f"a process's first hit among {size}: {statistics.median(seconds) * 1e3:.2f} ms")


def command(store: Store, words: str, *more: object, has_target: bool = True) -> None:
    arguments = [*words.split(), *map(str, more), "--cache-dir", str(store.directory)]
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", "jitkern", *arguments], stdout=subprocess.DEVNULL
    )
    _, status, used = os.wait4(child.pid, 0)
    seconds, megabytes = time.perf_counter() - start, used.ru_maxrss * 1024 / 1e6
    if status:
        sys.exit(f"jitkern {words} failed")
    met = "met" if seconds < MOST_SECONDS and megabytes < MOST_MEGABYTES else "MISSED"
    cpu = used.ru_utime + used.ru_stime
    print(f"{words:26}{seconds:6.2f} s{cpu:7.2f} s CPU{megabytes:5.0f} MB  {met * has_target}")


def main(folder: Path) -> None:
    stores = {size: fill(folder / str(size), size) for size in (SMALL, LARGE)}
    large = stores[LARGE]
    total = sum(entry.size for entry in usage(large))
    print(f"{len(os.sched_getaffinity(0))} cores; {LARGE} entries hold {total / 1e6:.0f} MB")
    hits(stores)
    start = time.perf_counter()
    trim(large, total)
    print(f"keeping a size cap, for each write: {time.perf_counter() - start:.2f} s")
    for words in ("ls", "ls --json", "verify", "prune --stale --dry-run"):
        command(large, words)
    command(large, "export", folder / "bundle", has_target=False)
    command(copy := Store(folder / "copy"), "import", folder / "bundle", has_target=False)
    command(large, "prune --stale")
    command(copy, "prune --max-size 0")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
