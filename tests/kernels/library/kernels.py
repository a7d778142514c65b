from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.libdevice import rsqrt

from tests.kernels.library import helpers
from tests.kernels.library.helpers import shift as moved


class Pair(NamedTuple):
    array: object
    step: int


@triton.jit
def mixed(
    out: torch.Tensor,
    absent,
    n,
    one,
    wide,
    flag,
    factor,
    pair,
    sizes,
    ACTIVATION: tl.constexpr,
    KIND: tl.constexpr,
    MODE: tl.constexpr,
    BLOCK: tl.constexpr = 64,
):
    """Most of what a specialisation can hold. Naïve text, too."""
    offsets = tl.arange(0, helpers.halved(BLOCK)) * one
    x = tl.load(pair.array + offsets * pair.step, mask=offsets < n, other=helpers.LOWEST)
    if absent is None and MODE == "Doubled":
        x = rsqrt(moved(ACTIVATION(x))) * factor
    if tl.target_info.cuda_capability_geq(9, 0):
        x += 1
    tl.store(out + offsets + wide + sizes[0] + sizes[1], x.to(KIND), mask=flag)


def make_fill(value):
    VALUE = tl.constexpr(value)

    @triton.jit(repr=lambda specialization: f"fill_{specialization.constants['BLOCK']}")
    def fill(out, n, BLOCK: tl.constexpr):
        offsets = tl.arange(0, BLOCK)
        tl.store(out + offsets, VALUE, mask=offsets < n)

    return fill


benchmarked = []


def fake_timing(launch, quantiles):
    launch()
    benchmarked.append(launch)
    return [-len(benchmarked)] * 3


@triton.autotune(
    [triton.Config({"BLOCK": block}, num_warps=block // 32) for block in (32, 64, 128)],
    key=["n"],
    do_bench=fake_timing,
)
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def tuned(out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.static_assert(BLOCK < 128)
    offsets = tl.arange(0, BLOCK)
    tl.store(out + offsets, 1.0, mask=EVEN | (offsets < n))


@triton.jit
def copy_tile(source, out):
    described = tl.make_tensor_descriptor(source, [16, 16], [16, 1], [16, 16])
    tl.store(out + tl.arange(0, 256), described.load([0, 0]).reshape(256))


@triton.jit
def copy_described(described, out):
    tl.store(out + tl.arange(0, 256), described.load([0, 0]).reshape(256))


@triton.autotune([triton.Config({"BLOCK": b}) for b in (32, 64)], key=[], do_bench=fake_timing)
@triton.heuristics({"BLOCK": lambda args: args["BLOCK"] // 2})
@triton.jit
def retuned(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0)


class Level:
    """A value that only its library can make."""


@triton.jit
def levelled(out, LEVEL: tl.constexpr):
    tl.store(out, 1 if LEVEL == 2 else 0)
