"""A user's Triton kernels inside a graph: plain, autotuned, and with tensor descriptors."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def scale(x, out, absent, n, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * factor, i < n)


@triton.autotune([triton.Config({"BLOCK": 2**k}, num_warps=k - 5) for k in (7, 9)], key=["n"])
@triton.jit
def square(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i, i < n)
    tl.store(out + i, value * value, i < n)


@triton.jit
def negate_start(source, target):
    target.store([0], -source.load([0]))


def forward(x):
    x, n = x.cos(), x.numel()
    scaled, squared = torch.empty_like(x), torch.empty_like(x)
    scale[(triton.cdiv(n, 256),)](x, scaled, None, n, 1.5, BLOCK=256)
    square[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](scaled, squared, n)
    negate_start[(1,)](*(TensorDescriptor.from_tensor(y, [64]) for y in (x, squared)))
    return squared + 1
