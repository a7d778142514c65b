"""Kernels whose values, defaults, types or tuning are out of the ordinary."""

import enum
from types import SimpleNamespace

import numpy as np
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tests.kernels.library.kernels import fake_timing

limits = SimpleNamespace(max=448.0, scales=[3.0])
LIMITS = [limits]
exp = gl.exp


@triton.jit
def clamped(x, HIGH: tl.constexpr = limits.max, SCALE: tl.constexpr = limits.scales[0] / 2):
    return tl.minimum(x, HIGH) * SCALE


@triton.jit
def defaults(
    out,
    LOW: tl.constexpr = -LIMITS[  # a default over several lines, after a naïve comment
        0
    ].max,
):
    tl.store(out, clamped(tl.maximum(tl.load(out), LOW)))


class Mode(enum.IntEnum):
    NONE = 0
    TWO = 2


class Side(enum.Enum):
    LEFT = "left"
    RIGHT = "right"


class Word(str, enum.Enum):  # noqa: UP042
    YES = "yes"


class Flag(enum.IntFlag):
    A = 1
    B = 2


class Contrary(enum.IntEnum):
    ONE = 1

    def __bool__(self):
        return False


LEFT = tl.constexpr(Side.LEFT)


@triton.jit
def compared(out, A: tl.constexpr, B: tl.constexpr):
    tl.store(out, (1.0 if A == B else 2.0) + (4.0 if A == LEFT else 0.0))


@triton.jit
def scaled(out, SCALE: tl.constexpr, SHAPE: tl.constexpr):
    tl.store(out, tl.load(out) * SCALE + SHAPE[1])


SCALE = 1 / np.sqrt(3)


@gluon.jit
def aliased(out):
    gl.store(out, exp(gl.load(out)))


@triton.jit
def halves(out, a: tl.float16, b: tl.bfloat16):
    tl.store(out, a.to(tl.float32))
    tl.store(out + 1, b.to(tl.float32))


@triton.jit
def seeded(out, seed: tl.int32, small: tl.uint8):
    tl.store(out, (seed + small).to(tl.float32))


@triton.jit
def sized(out, n, stride, pair, typed: tl.int32, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK) * stride + pair[0] + pair[1] + typed
    tl.store(out + offsets, 1.0, mask=offsets < n)


@triton.jit
def only_for_one(out, n):
    tl.store(out + tl.arange(0, n), 1.0)


@triton.jit
def clear(out, n, width, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 0.0, mask=tl.arange(0, BLOCK) < n)


def no_larger_than_n(configs, arguments, **rest):
    return {config for config in configs if config.kwargs["BLOCK"] <= max(arguments["n"], 32)}


def tuner(key=("n",), configs=None, do_bench=fake_timing, **options):
    configs = configs or [triton.Config({"BLOCK": block}) for block in (32, 64, 128)]
    return triton.autotune(configs, list(key), do_bench=do_bench, **options)(clear)


def pruning(key):
    def prune(*args, **kwargs):
        return sorted(no_larger_than_n(*args, **kwargs), key=lambda config: config.kwargs["BLOCK"])

    return tuner(key, prune_configs_by={"early_config_prune": prune})
