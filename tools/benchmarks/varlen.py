"""Pack and scatter against the copy ceiling, and the time to build tile metadata.

Triton and CuPy are made unimportable when JITKERN_STRICT=1, so that it measures a serving worker.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

import torch
from timing import device_ms, host_us, print_machine, verdict

from jitkern import ops

BATCH, SEQLEN, HEADS, DIM = 8, 4352, 24, 128
GRID = (21, 45, 80)


def cold_ms(grid: tuple[int, int, int]) -> float:
    torch.empty(1, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    ops.build_vsa_metadata(grid)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def metadata() -> None:
    command = [sys.executable, __file__, "--first-metadata"]
    firsts = [round(float(subprocess.check_output(command)), 2) for _ in range(7)]
    first = statistics.median(firsts)
    print(f"metadata, first call in each of 7 new processes: {firsts} ms")
    later = statistics.median(cold_ms((21, 45, 81 + i)) for i in range(9))
    cached = host_us({"cached": lambda: ops.build_vsa_metadata(GRID)})["cached"]
    print(f"metadata, median first call: {first:.2f} ms (target 3, {verdict(first <= 3)})")
    print(f"metadata, a new grid later: {later:.2f} ms (target 3, {verdict(later <= 3)})")
    print(f"metadata, cached: {cached:.2f} us (target 10, {verdict(cached <= 10)})")


def pack_and_scatter(permuted: bool) -> None:
    q, k, v = qkv = torch.randn(3, BATCH, SEQLEN, HEADS, DIM, dtype=torch.bfloat16, device="cuda")
    if permuted:
        q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv)
    kept = torch.rand(BATCH, SEQLEN, device="cuda") < 0.97
    indices = kept.flatten().nonzero().flatten()
    inverse = ops.build_inv_indices(indices, BATCH * SEQLEN)
    packed = q[kept]
    if permuted:
        packed = packed.transpose(0, 1).contiguous().transpose(0, 1)
    copied, rows = torch.empty_like(qkv), qkv[0].flatten(0, 1)
    contenders = {
        "copy": lambda: copied.copy_(qkv),
        "pack": lambda: ops.fused_pack_qkv(q, k, v, indices),
        "3 index_select": lambda: [x.flatten(0, 1).index_select(0, indices) for x in (q, k, v)],
        "scatter": lambda: ops.fused_scatter_to_padded(packed, inverse, BATCH, SEQLEN),
        "zeros, index_copy_": lambda: torch.zeros_like(rows).index_copy_(0, indices, packed),
    }
    assert all(map(torch.equal, contenders["pack"](), contenders["3 index_select"]()))
    assert torch.equal(contenders["scatter"]().flatten(0, 1), contenders["zeros, index_copy_"]())

    gathered, scattered = 6 * packed.nbytes, packed.nbytes + q.nbytes
    moved = [2 * qkv.nbytes, gathered, gathered, scattered, scattered]
    times = device_ms(contenders)
    rates = {name: size / ms / 1e9 for (name, ms), size in zip(times.items(), moved, strict=True)}
    print("permuted input" if permuted else "contiguous input")
    for name, rate in rates.items():
        share = rate / rates["copy"]
        target = f"(target 92%, {verdict(share >= 0.92)})" if name in ("pack", "scatter") else ""
        print(f"  {name:20}{times[name]:7.3f} ms {rate:5.2f} TB/s {share:6.1%} {target}")


def main() -> None:
    if os.environ.get("JITKERN_STRICT") == "1":
        sys.modules.update(triton=None, cupy=None)
    torch.manual_seed(0)
    print_machine()
    metadata()
    pack_and_scatter(permuted=False)
    pack_and_scatter(permuted=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-metadata", action="store_true", help=argparse.SUPPRESS)
    if parser.parse_args().first_metadata:
        print(cold_ms(GRID))
    else:
        main()
