"""How long `jitkern warm` takes, and whether a hit slows down in a large cache. Needs no GPU."""

import json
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
from jitkern._store import Store


def warm(cache: str, *flags: str) -> None:
    command = [sys.executable, "-m", "jitkern", "warm", "--arch", "sm_90", "--cache-dir", cache]
    start = time.perf_counter()
    output = subprocess.run([*command, "--json", *flags], check=True, capture_output=True).stdout
    seconds = time.perf_counter() - start
    print(f"warm {' '.join(flags):10}{seconds:7.2f} s, {json.loads(output)['compiled']} compiled")


def hits(cache: Path) -> None:
    variant, store = PACK.variants()[0], Store(cache)
    jitkern.configure(cache_dir=cache)
    variant.compile("sm_90")
    entry, held = store.read(next(store.paths())), 1
    for size in (10, 10_000):
        for number in range(held, size):
            store.publish(entry._replace(recipe={**entry.recipe, "tile": str(number)}))
        held, times = size, []
        for _ in range(200):
            _memo.forget()
            jitkern.configure(cache_dir=cache, strict=True)
            start = time.perf_counter()
            variant.compile("sm_90")
            times.append(time.perf_counter() - start)
        print(
            f"a process's first hit among {size} entries: {statistics.median(times) * 1e3:.2f} ms"
        )


if __name__ == "__main__":
    print(len(os.sched_getaffinity(0)), "cores")
    with tempfile.TemporaryDirectory() as folder:
        warm(f"{folder}/serial", "--jobs", "1")
        warm(f"{folder}/parallel")
        warm(f"{folder}/parallel")
        hits(Path(folder, "large"))
