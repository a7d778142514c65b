"""Times a worker's cold start with an empty cache, and then with one that was warmed for it.

Both caches are temporary. With no GPU, a worker gets its kernels for an H100 and launches nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import jitkern

OPS = "--op", "fused_pack_qkv", "--op", "fused_scatter_to_padded", "--dtype", "bfloat16"


def fetch_kernels(arch: str) -> float:
    from jitkern._builtin.varlen import PACK, SCATTER

    start = time.perf_counter()
    for kernel in (PACK, SCATTER):
        kernel.variant("bfloat16", WIDE=True, INDEX="int64").compile(arch)
    return time.perf_counter() - start


def serve_request() -> float:
    import torch

    from jitkern import ops

    q, k, v = torch.randn(3, 2, 4352, 24, 128, dtype=torch.bfloat16, device="cuda")
    kept = torch.rand(2, 4352, device="cuda") < 0.97
    indices = kept.flatten().nonzero().flatten()
    inverse = ops.build_inv_indices(indices, kept.numel())
    torch.cuda.synchronize()
    start = time.perf_counter()
    packed, _, _ = ops.fused_pack_qkv(q, k, v, indices)
    padded = ops.fused_scatter_to_padded(packed, inverse, *kept.shape)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    if not torch.equal(padded, q * kept[..., None, None]):
        sys.exit("The round trip differs from PyTorch's result.")
    print(f"Packed and scattered {list(q.shape)}, and the result equals PyTorch's.")
    return seconds


def work(arch: str) -> None:
    seconds = serve_request() if arch == "native" else fetch_kernels(arch)
    what = "The first request" if arch == "native" else "Getting its two kernels"
    print(f"{what} took {1000 * seconds:,.0f} ms, with {jitkern.stats()['compiles']} compiles.")


def run(title: str, *arguments: str, **variables: str) -> None:
    """In a new process, and without the caller's settings, which might name other caches."""
    print(f"\n{title}", flush=True)
    inherited = {name: x for name, x in os.environ.items() if not name.startswith("JITKERN_")}
    subprocess.run([sys.executable, *arguments], env=inherited | variables, check=True)


def main(folder: str) -> None:
    import torch

    arch = "native" if torch.cuda.is_available() else "sm_90"
    print(f"The caches are in {folder}, which is deleted at the end.")
    if arch != "native":
        print("There is no GPU here, so the kernels are built for an H100, and none is launched.")
    worker, warm = (__file__, "--worker", arch), ("jitkern", "warm", "--arch", arch, *OPS)
    empty, warmed = ({"JITKERN_CACHE_DIR": f"{folder}/{name}"} for name in ("empty", "warmed"))
    run("1. A worker starts with an empty cache, and waits for the compiler.", *worker, **empty)
    run(f"2. A build step warms another cache.\n$ {' '.join(warm)}", "-m", *warm, **warmed)
    title = "3. A worker starts with that cache, and JITKERN_STRICT=1 forbids it to compile."
    run(title, *worker, **warmed, JITKERN_STRICT="1")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    if worker_arch := parser.parse_args().worker:
        work(worker_arch)
    else:
        with tempfile.TemporaryDirectory(prefix="jitkern-demo-") as temporary:
            main(temporary)
