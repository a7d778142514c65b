"""Each stage of the arithmetic alone, then production sizes, graphs and streams."""

import pytest
import torch

from jitkern import Variant
from jitkern._builtin.ltx2 import HOPPER_SWIGLU
from jitkern.ops.ltx2 import _self_check, _swiglu
from tests.support.ltx2 import (
    FUSIONS,
    GRID,
    NORM,
    PRODUCTION,
    QK,
    SWIGLU,
    assert_same,
    normal,
    outputs,
    shape_for,
)
from tests.support.plans import expose_launches

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
large = pytest.mark.xdist_group("large")


@pytest.fixture
def unchecked(monkeypatch):
    """Lets a kernel run that its self-check would turn off, to show where it goes wrong."""
    monkeypatch.setattr(_self_check, "_is_exact", lambda *args: True)


@pytest.mark.parametrize("stage", ["norm", "scale", "t", "h", "w"])
def test_each_stage_of_qk(unchecked, stage):
    """Position 0 is not rotated, so an axis of one token has no effect."""
    grid = [300 if axis == stage else 1 for axis in "thw"]
    eps, _, split, base = PRODUCTION
    settings = eps, 0.3 if stage == "scale" else 1.0, split, base
    QK.check(*QK.inputs((1, *grid, 2**16 // max(grid), 64), "cuda", settings))


@pytest.mark.parametrize(
    ("stage", "zeroed"),
    [("norm", (1, 2, 4, 5)), ("sum", (4, 5)), ("scale", (1, 2, 5)), ("shift", (1, 2, 4))],
)
def test_each_stage_of_the_residual_norm(unchecked, stage, zeroed):
    args = NORM.inputs((2, 2**14, 256), "cuda")
    for index in zeroed:
        args[index].zero_()
    NORM.check(*args)


@pytest.mark.parametrize("stage", ["silu", "gate", "up", "down"])
def test_each_stage_of_swiglu(unchecked, stage):
    """A product with a matrix that only picks columns is the same in any order."""
    args = SWIGLU.inputs((1, 2 * _swiglu.TILE, 256), "cuda")
    for name, weight in zip(("gate", "up", "down"), args[1:], strict=True):
        if name != stage:
            picks = torch.eye(*weight.shape) if name == "down" else torch.eye(256).repeat(4, 1)
            weight.copy_(picks)
    SWIGLU.check(*args)


@large
@pytest.mark.parametrize("name", FUSIONS)
def test_the_production_grid(name):
    fusion = FUSIONS[name]
    args = fusion.inputs(shape_for(name, 1, GRID), "cuda")
    with torch.inference_mode():
        fusion.check(*args)


@large
@pytest.mark.parametrize(("name", "large_inputs"), [("qk", 2), ("norm", 3), ("add3", 4)])
def test_past_two_to_the_31_elements(name, large_inputs):
    fusion, batch = FUSIONS[name], 42
    shape = torch.Size(shape_for(name, batch, (8, *GRID[1:])))
    assert shape[1:].numel() * (batch - 1) > 2**31
    args = fusion.inputs(shape_for(name, batch, (1, 1, 1)), "cuda")
    buffer = normal(shape.numel() + 64 * large_inputs, device="cuda")  # shared, to save memory
    args[:large_inputs] = [
        buffer[64 * i : 64 * i + shape.numel()].view(shape) for i in range(large_inputs)
    ]
    results = fusion.fused(*args)
    assert results is not None
    for entry in (0, batch - 2, batch - 1):
        own = [x[entry, None] if torch.is_tensor(x) and x.dim() > 1 else x for x in args]
        actual = tuple(out[entry, None] for out in outputs(results))
        assert_same(actual, fusion.eager(*own), f"batch entry {entry}")


@large
def test_swiglu_past_two_to_the_31_elements():
    args = SWIGLU.inputs((1, 2**23 + 2**14 + 9, 256), "cuda")
    actual, expected = SWIGLU.fused(*args), SWIGLU.eager(*args)
    assert actual is not None
    assert_same(actual.chunk(32, dim=1), expected.chunk(32, dim=1), "the result in 32 pieces")


@pytest.mark.parametrize("width", [512, 1024, 2048])
def test_the_wider_mlps(width):
    for tokens in (257, 2 * _swiglu.TILE + 3):
        SWIGLU.check(*SWIGLU.inputs((1, tokens, width), "cuda"))


@pytest.mark.gpu(arch=90)
@pytest.mark.parametrize(("batch", "trainable"), [(1, True), (3, True), (2, False)])
def test_the_hopper_kernel_is_exact_and_so_is_chosen(monkeypatch, warned, batch, trainable):
    expose_launches(monkeypatch)
    x, *weights = SWIGLU.inputs((batch, 3 * _swiglu.TILE + 130, 256), "cuda")
    weights = [weight.requires_grad_(trainable) for weight in weights]
    SWIGLU.check(x, *weights)
    assert warned() == []
    launch, launched = Variant.launch, []
    monkeypatch.setattr(Variant, "launch", lambda v, *a: (launched.append(v.kernel), launch(v, *a)))
    SWIGLU.check(8 * x, *weights)
    assert launched.count(HOPPER_SWIGLU) == 1


@pytest.mark.parametrize("width", [256, 512])
def test_swiglu_needs_at_most_a_tile_of_memory(width):
    args = SWIGLU.inputs((1, 5 * _swiglu.TILE + 7, width), "cuda")
    SWIGLU.check(*args)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = SWIGLU.fused(*args)
    hidden_bytes = _swiglu.TILE * 4 * width * 2
    assert torch.cuda.max_memory_allocated() - before - out.nbytes < 3 * hidden_bytes


@pytest.mark.parametrize("name", FUSIONS)
def test_graph_capture_at_the_first_call_and_after(name):
    fusion = FUSIONS[name]
    args = fusion.inputs(shape_for(name, 1, (5, 60, 70)), "cuda")
    fusion.eager(*args)  # cuBLAS cannot start up during a capture
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        assert fusion.fused(*args) is None
        unfused = fusion.eager(*args)
    fusion.check(*args)
    with torch.cuda.graph(second):
        fused = fusion.fused(*args)
    args[0].normal_()
    first.replay()
    second.replay()
    assert_same(unfused, fusion.eager(*args))
    assert_same(fused, unfused)


def test_later_calls_never_wait_for_the_device_even_on_new_shapes():
    def inputs(grid):
        return [(f, f.inputs(shape_for(name, 1, grid), "cuda")) for name, f in FUSIONS.items()]

    for fusion, args in inputs((5, 60, 70)):
        fusion.check(*args)
    cases, stream = inputs((3, 21, 300)), torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            results = [fusion.fused(*args) for fusion, args in cases]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    for (fusion, args), result in zip(cases, results, strict=True):
        assert_same(result, fusion.eager(*args))
