"""The LTX-2 fusions beside diffusers' own eager code, with inputs for both."""

from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import ltx2_diffusion_decoder as stock

from jitkern.ops import ltx2
from jitkern.ops.ltx2._self_check import difference

PRODUCTION = (1e-6, 0.125, (16, 24, 24), 10000.0)
GRID = (31, 136, 192)


def normal(*shape, device):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def qk_inputs(shape, device, settings=PRODUCTION):
    sizes = shape, shape, (64,), (64,)
    return [*(normal(*size, device=device) for size in sizes), *settings]


def eager_qk(query, key, query_weight, key_weight, eps, scale, dim_split, base):
    rope = stock.LTX2VideoVaeRotaryPosEmbed3D(64, base)
    rope.rope_dim_split = dim_split
    query = F.rms_norm(query, (64,), query_weight, eps) * scale
    return rope(query), rope(F.rms_norm(key, (64,), key_weight, eps))


def norm_inputs(shape, device):
    modulation = (shape[0], *[1] * (len(shape) - 2), 256)
    sizes = shape, shape, shape, (256,), modulation, modulation
    return [*(normal(*size, device=device) for size in sizes), 1e-6]


def eager_norm(x, a, b, weight, scale, shift, eps):
    total = x + a if b is None else x + a + b
    return F.rms_norm(total, (256,), weight, eps) * (1 + scale) + shift


def add3_inputs(shape, device):
    return [normal(*shape, device=device) for _ in range(4)]


def eager_add3(x, a, b, c):
    return x + a + b + c


def swiglu_inputs(shape, device):
    width = shape[-1]
    sizes = (4 * width, width), (4 * width, width), (width, 4 * width)
    weights = [normal(*size, device=device) / size[1] ** 0.5 for size in sizes]
    return [normal(*shape, device=device), *map(torch.nn.Parameter, weights)]


def swiglu_module(gate, up, down):
    with torch.device("meta"):
        mlp = stock.LTX2VideoVaeSwiGLU(*down.shape)
    mlp.w_gate.weight, mlp.w_up.weight, mlp.w_down.weight = gate, up, down
    return mlp


def eager_swiglu(x, *weights):
    return swiglu_module(*weights)(x)


class Fusion(NamedTuple):
    fused: Callable
    eager: Callable
    inputs: Callable
    small: tuple

    def check(self, *args):
        """Returning None is a failure too."""
        what = f"{self.fused.__name__} on {list(args[0].shape)}, strides {args[0].stride()}"
        assert_same(self.fused(*args), self.eager(*args), what)


QK = Fusion(ltx2.try_qk_rms_norm_scale_rope_3d_exact, eager_qk, qk_inputs, (2, 2, 3, 5, 3, 64))
NORM = Fusion(ltx2.try_residual_rms_norm_modulate_exact, eager_norm, norm_inputs, (2, 3, 5, 256))
ADD3 = Fusion(ltx2.try_residual_add3_exact, eager_add3, add3_inputs, (2, 5, 256))
SWIGLU = Fusion(ltx2.try_swiglu_tiled_exact, eager_swiglu, swiglu_inputs, (1, 3, 5, 256))
FUSIONS = {"qk": QK, "norm": NORM, "add3": ADD3, "swiglu": SWIGLU}


def shape_for(name, batch, grid):
    return (batch, *grid, 4, 64) if name == "qk" else (batch, *grid, 256)


def outputs(result):
    return result if isinstance(result, tuple) else (result,)


def assert_same(actual, expected, what="the result"):
    assert actual is not None, f"{what} is None; the jitkern log says why"
    for index, (ours, theirs) in enumerate(zip(outputs(actual), outputs(expected), strict=True)):
        problem = difference(ours, theirs)
        assert problem is None, f"{what}, output {index}: {problem}"
        assert ours.isnan().any() or torch.equal(ours, theirs)


@contextmanager
def every_fusion_applied(compare=False):
    """Counts a model's calls of each fusion, and fails at one that returns None.

    With `compare`, it also fails at the first call that differs from eager code.
    """
    calls = Counter()

    def watched(name, fusion):
        def call(*args):
            calls[name] += 1
            result, what = fusion.fused(*args), f"call {calls[name]} of {name}, {args[0].shape}"
            assert result is not None, f"{what} returned None; the jitkern log says why"
            if compare:
                assert_same(result, fusion.eager(*args), what)
            return result

        return call

    watchers = {fusion.fused.__name__: watched(name, fusion) for name, fusion in FUSIONS.items()}
    with mock.patch.multiple(ltx2, **watchers):
        yield calls
