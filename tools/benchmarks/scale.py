"""What a hit and each command cost in a cache of 10,000 entries, and how costs grow. No GPU.

The entries are copies of a real one under other keys, all of its op and arch: the worst layout.
"""

import argparse
import contextlib
import itertools
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jitkern
from jitkern._base.memo import forget, set_aside
from jitkern._builtin.varlen import PACK
from jitkern._cache.lookup import compile_key
from jitkern._storage.eviction import trim, usage
from jitkern._storage.store import Store

SMALL, LARGE = 10, 10_000
MOST_SECONDS, MOST_MEGABYTES = 5, 200
VARIANT = PACK.variants()[0]

ROWS, MOST_GROWTH = (100, 1000, 10_000), 12
MANY = """
import jitkern
MANY = jitkern.Kernel(
    "many", source="many.cu", args={{"x": "*i32"}}, constants={{"N": range({rows})}},
    options={{"threads": 1}},
)
"""
RECORD = """
import contextlib, jitkern, many
jitkern.configure(strict=True, record={manifest!r})
for number in range({rows}):
    with contextlib.suppress(jitkern.CacheMiss):
        many.MANY.variant(N=number).compile(90)
"""


def fill(cache: Path, size: int) -> Store:
    store = Store(cache)
    with set_aside():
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
            forget()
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


def recording(folder: Path, rows: int) -> list[str]:
    return ["-c", RECORD.format(rows=rows, manifest=str(folder / "recorded.json"))]


def explaining(folder: Path, rows: int) -> list[str]:
    """Every variant misses, among as many entries of another arch."""
    publish_variants(folder / "cache", arch=80)
    return ["-m", "jitkern", "explain", "many", "--arch", "90", "--module", "many"]


def warming(folder: Path, rows: int) -> list[str]:
    """Writes evict. A shared tier stands in for the compiler, whose time does not grow."""
    cap = max(publish_variants(folder / "tier", 90), publish_variants(folder / "cache", 80))
    settings = f"jitkern.configure(max_size={cap}, remote={str(folder / 'tier')!r})"
    code = f"import jitkern._cli; {settings}; jitkern._cli.main()"
    return ["-c", code, "warm", "--arch", "90", "--op", "many", "--module", "many"]


def publish_variants(cache: Path, arch: int) -> int:
    """One real binary under every variant's key. Returns their size."""
    kernel, store = runpy.run_path(str(cache.parent / "many.py"))["MANY"], Store(cache)
    entry = compile_key(kernel.variant(N=0).key(arch))
    for variant in kernel.variants():
        store.publish(entry._replace(recipe=variant.key(arch).recipe()))
    return sum(entry.size for entry in usage(store))


def seconds_for(work: Callable[[Path, int], list[str]], rows: int, folder: Path) -> float:
    place = Path(tempfile.mkdtemp(dir=folder))
    (place / "many.cu").write_text("__global__ void many(int* x) { *x = N; }")
    (place / "many.py").write_text(MANY.format(rows=rows))
    command = [sys.executable, *work(place, rows)]
    variables = {**os.environ, "JITKERN_CACHE_DIR": str(place / "cache")}
    os.sync()  # or the set-up's writes would be timed too
    start = time.perf_counter()
    subprocess.run(command, cwd=place, env=variables, check=True, capture_output=True)
    return time.perf_counter() - start


def growth(folder: Path) -> None:
    """Whole processes, less the time of one with a single row. Short runs are repeated more."""
    for work in (recording, explaining, warming):
        runs: dict[int, list[float]] = {rows: [] for rows in (1, *ROWS)}
        # In turn, so that a change in the machine's load hits all sizes alike.
        for rows in ([1, ROWS[0]] * 4 + [ROWS[1], ROWS[2], ROWS[1]]) * 3:
            runs[rows].append(seconds_for(work, rows, folder))
        start_up, *seconds = map(statistics.median, runs.values())
        net = [taken - start_up for taken in seconds]
        ratios = [more / fewer for fewer, more in itertools.pairwise(net)]
        times = ", ".join(f"{n} rows {taken:.2f} s" for n, taken in zip(ROWS, net, strict=True))
        met = "met" if max(ratios) <= MOST_GROWTH else "MISSED"
        print(f"{work.__name__:11}{times}; x{ratios[0]:.1f}, x{ratios[1]:.1f}  {met}")


def misses(store: Store) -> None:
    forget()
    jitkern.configure(cache_dir=store.directory, strict=True)
    for which in ("the first", "the same"):
        start = time.perf_counter()
        with contextlib.suppress(jitkern.CacheMiss):
            PACK.variants()[1].compile("sm_90")
        print(f"{which} strict miss among {LARGE}: {(time.perf_counter() - start) * 1e3:.1f} ms")


def main(folder: Path) -> None:
    stores = {size: fill(folder / str(size), size) for size in (SMALL, LARGE)}
    large = stores[LARGE]
    total = sum(entry.size for entry in usage(large))
    print(f"{len(os.sched_getaffinity(0))} cores; {LARGE} entries hold {total / 1e6:.0f} MB")
    hits(stores)
    misses(large)
    start = time.perf_counter()
    trim(large, total)
    print(f"keeping a size cap, for each write: {time.perf_counter() - start:.2f} s")
    for words in ("ls", "ls --json", "verify", "prune --stale --dry-run"):
        command(large, words)
    command(large, "export", folder / "bundle", has_target=False)
    command(copy := Store(folder / "copy"), "import", folder / "bundle", has_target=False)
    command(large, "prune --stale")
    command(copy, "prune --max-size 0")
    growth(folder)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
