"""The arithmetic of PyTorch's bf16 CUDA kernels, rounding for rounding.

Compile callers without `enable_fp_fusion`, so that a product is rounded before it is added.
"""

import triton
import triton.language as tl


@triton.jit
def rounded(x):
    """What the next eager op would read back from a bf16 tensor."""
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def _fold(partial, RUNS: tl.constexpr, DISTANCE: tl.constexpr):
    """p[l] + p[l + DISTANCE] within each run. A sum of two terms has only one order."""
    return tl.sum(tl.reshape(partial, (partial.shape[0], RUNS, 2, DISTANCE)), axis=2)


@triton.jit
def sum_of_squares(x):
    """Over rows of 64 or 256, in the order of `F.rms_norm`.

    There a thread takes four neighbours, a warp folds its 32 threads, and the warps are added.
    """
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    RUNS: tl.constexpr = (WIDTH + 127) // 128
    even, odd = tl.split(tl.reshape(x, (ROWS, WIDTH // 4, 2, 2)))
    x0, x2 = tl.split(even)
    x1, x3 = tl.split(odd)
    partial = tl.fma(x3, x3, tl.fma(x2, x2, tl.fma(x1, x1, x0 * x0)))
    if WIDTH > 64:  # at 64 the upper half of the warp holds zeros
        partial = _fold(partial, RUNS, 16)
    partial = _fold(_fold(_fold(_fold(partial, RUNS, 8), RUNS, 4), RUNS, 2), RUNS, 1)
    return tl.sum(tl.sum(partial, axis=2), axis=1)


@triton.jit
def rms_norm(x, weight, eps):
    inverse_rms = tl.rsqrt(sum_of_squares(x) * (1.0 / x.shape[1]) + eps)
    return rounded(weight * (inverse_rms[:, None] * x))
