"""How long `jitkern warm` takes. Needs no GPU."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time


def warm(cache: str, *flags: str) -> None:
    command = [sys.executable, "-m", "jitkern", "warm", "--arch", "sm_90", "--cache-dir", cache]
    start, cpu_before = time.perf_counter(), sum(os.times()[2:4])
    output = subprocess.run([*command, "--json", *flags], check=True, capture_output=True).stdout
    seconds, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - cpu_before
    compiled = json.loads(output)["compiled"]
    print(f"warm {' '.join(flags):10}{seconds:7.2f} s{cpu:7.2f} s CPU, {compiled} compiled")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(len(os.sched_getaffinity(0)), "cores")
    with tempfile.TemporaryDirectory() as folder:
        warm(f"{folder}/serial", "--jobs", "1")
        warm(f"{folder}/parallel")
        warm(f"{folder}/parallel")
