"""The source of the Hopper SwiGLU kernel, run on the CPU."""

from types import SimpleNamespace

import pytest
import torch

from jitkern import Variant
from jitkern.ops.ltx2 import _swiglu
from tests.support import emulator
from tests.support.ltx2 import SWIGLU, assert_same


@pytest.fixture(autouse=True)
def two_multiprocessors(monkeypatch):
    monkeypatch.setattr(Variant, "launch", emulator.launch)
    monkeypatch.setattr(_swiglu, "device_info", lambda device: SimpleNamespace(multiprocessors=2))


def product_in_order(x, weight):
    """Steps of 16 in ascending order, added to one fp32 accumulator."""
    total = torch.zeros(*x.shape[:-1], len(weight))
    for columns, rows in zip(x.float().split(16, -1), weight.float().T.split(16), strict=True):
        step = torch.zeros_like(total)
        for column, row in zip(columns.split(1, -1), rows, strict=True):
            step.addcmul_(column, row)  # a product of two bf16 values is exact
        total += step
    return total.bfloat16()


def silu(x):
    return (x.float() / (1 + (-x.double()).exp().float())).bfloat16()


def test_blocks_walk_the_tiles_of_a_batch_and_sum_in_order():
    x, gate, up, down = SWIGLU.inputs((2, 300, 256), "cpu")
    x[1, 200, 7] = torch.nan
    out, whole = torch.full_like(x, 7), x[:, :256]
    _swiglu._launch_hopper(whole, _swiglu._Weights(gate, up, down), out)
    hidden = silu(product_in_order(whole, gate)) * product_in_order(whole, up)
    assert_same(out[:, :256], product_in_order(hidden, down))
    assert (out[:, 256:] == 7).all()


def test_its_division_gives_the_silu_of_every_finite_value():
    x, *weights = SWIGLU.inputs((1, 512, 256), "cpu")
    weights, out = _swiglu._Weights(*weights), torch.empty_like(x)
    _swiglu._expose_silu(x, weights)
    _swiglu._launch_hopper(x, weights, out)
    values = x[..., :128]
    assert_same(out[..., :128], silu(values).where(values.isfinite(), torch.nan))
