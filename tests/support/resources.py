"""What a binary asks of a multiprocessor, beside what each arch has."""

import math
import re

from tests.support.sass import cuobjdump

# From the CUDA programming guide's table of compute capabilities.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
MOST_THREADS, MOST_REGISTERS, MOST_BLOCK_REGISTERS = 1024, 255, 65536


def assert_fits(entry, tmp_path):
    arch, what = int(entry.recipe["arch"][3:]), entry.recipe["constants"]
    usage = cuobjdump("-res-usage", entry.cubin, tmp_path)
    registers, static = map(int, re.search(r"REG:(\d+) .*?SHARED:(\d+)", usage).groups())
    if arch >= 90:  # where it counts the driver's own KiB, which the limit leaves out
        static = max(static - 1024, 0)
    threads = math.prod(entry.launch.threads)
    assert entry.launch.shared_bytes + static <= SHARED_KIB[arch] * 1024, what
    assert threads <= MOST_THREADS and registers <= MOST_REGISTERS, what
    assert threads * (registers + -registers % 8) <= MOST_BLOCK_REGISTERS, what
