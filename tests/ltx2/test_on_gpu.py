"""Production sizes, graphs and streams."""

import pytest
import torch

from jitkern import Variant
from jitkern._builtin.ltx2 import HOPPER_SWIGLU
from jitkern.ops.ltx2 import _swiglu
from tests.support.ltx2 import FUSIONS, SWIGLU, assert_same, outputs

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
large = pytest.mark.xdist_group("large")

GRID = (31, 136, 192)


def shape_for(name, batch, grid):
    return (batch, *grid, 4, 64) if name == "qk" else (batch, *grid, 256)


@large
@pytest.mark.parametrize("name", FUSIONS)
def test_the_production_grid(name):
    fusion = FUSIONS[name]
    args = fusion.inputs(shape_for(name, 1, GRID), "cuda")
    with torch.inference_mode():
        fusion.check(*args)


@large
@pytest.mark.parametrize("name", ["qk", "norm", "add3"])
def test_past_two_to_the_31_elements(name):
    fusion, batch = FUSIONS[name], 11
    args = fusion.inputs(shape_for(name, batch, GRID), "cuda")
    assert args[0].numel() > 2**31
    results = fusion.fused(*args)
    assert results is not None
    for entry in (0, batch - 1):  # eager's temporaries for the whole batch would not fit
        own = [x[entry, None] if torch.is_tensor(x) and x.dim() > 1 else x for x in args]
        assert_same(tuple(out[entry, None] for out in outputs(results)), fusion.eager(*own))


@large
def test_swiglu_past_two_to_the_31_elements():
    args = SWIGLU.inputs((1, 2**23 + 2**14 + 9, 256), "cuda")
    actual, expected = SWIGLU.fused(*args), SWIGLU.eager(*args)
    assert actual is not None
    assert_same(actual.chunk(8, dim=1), expected.chunk(8, dim=1))


@pytest.mark.parametrize("width", [512, 1024, 2048])
def test_the_wider_mlps(width):
    for tokens in (257, 2 * _swiglu.TILE + 3):
        SWIGLU.check(*SWIGLU.inputs((1, tokens, width), "cuda"))


@pytest.mark.gpu(arch=90)
@pytest.mark.parametrize(("batch", "trainable"), [(1, True), (3, True), (2, False)])
def test_the_hopper_kernel_is_exact_and_so_is_chosen(monkeypatch, warned, batch, trainable):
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
