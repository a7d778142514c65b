"""Warm the cache as a Docker build would, then serve from it as a worker would."""

import subprocess
import sys

import torch

import jitkern
from jitkern import ops


def run_jitkern(*words: str) -> None:
    print("\n$ jitkern", *words, flush=True)
    subprocess.run([sys.executable, "-m", "jitkern", *words], check=True)


def serve() -> None:
    jitkern.configure(strict=True)
    q, k, v = torch.randn(3, 8, 4352, 24, 128, dtype=torch.bfloat16, device="cuda")
    kept = torch.rand(8, 4352, device="cuda") < 0.97
    indices = kept.flatten().nonzero().flatten()
    packed, _, _ = ops.fused_pack_qkv(q, k, v, indices)
    inverse = ops.build_inv_indices(indices, kept.numel())
    padded = ops.fused_scatter_to_padded(packed, inverse, *kept.shape)
    if not torch.equal(padded, q * kept[..., None, None]):
        sys.exit("The round trip differs from PyTorch's result.")
    print(f"\nPacked and scattered {list(q.shape)} bit-exactly, with no compile.")


def main() -> None:
    gpu_names = torch.cuda.is_available()
    arch = "native" if gpu_names else "sm_90"
    run_jitkern("ops")
    run_jitkern("warm", "--arch", arch)
    run_jitkern("verify")
    if gpu_names:
        serve()
    else:
        print("\nThere is no GPU here, so nothing was launched. The cache is ready for an H100.")


if __name__ == "__main__":
    main()
