"""How long `jitkern warm` takes. Needs no GPU."""

import json
import os
import subprocess
import sys
import tempfile
import time


def warm(cache: str, *flags: str) -> None:
    command = [sys.executable, "-m", "jitkern", "warm", "--arch", "sm_90", "--cache-dir", cache]
    start = time.perf_counter()
    output = subprocess.run([*command, "--json", *flags], check=True, capture_output=True).stdout
    seconds = time.perf_counter() - start
    print(f"warm {' '.join(flags):10}{seconds:7.2f} s, {json.loads(output)['compiled']} compiled")


if __name__ == "__main__":
    print(len(os.sched_getaffinity(0)), "cores")
    with tempfile.TemporaryDirectory() as folder:
        warm(f"{folder}/serial", "--jobs", "1")
        warm(f"{folder}/parallel")
        warm(f"{folder}/parallel")
