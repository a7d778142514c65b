"""When a fusion returns None, and what its self-check does."""

import itertools
import logging
import re
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

pytest.importorskip("diffusers")  # or a half-imported test_fusions hides the cause

from jitkern import Variant
from jitkern._builtin import ltx2 as kernels
from jitkern._cuda import torch_state
from jitkern.ops import ltx2
from jitkern.ops.ltx2 import _guards, _self_check, _swiglu
from tests.ops.ltx2.test_fusions import each_fusion, misaligned
from tests.support import interpreter
from tests.support.ltx2 import ADD3, FUSIONS, NORM, QK, SWIGLU
from tests.support.plans import expose_launches


def spoil_launches(monkeypatch, name, only=None):
    """Flip the last bit of one element of the named argument, after each launch."""
    expose_launches(monkeypatch)
    launch = Variant.launch

    def spoiled(variant, grid, *args):
        launch(variant, grid, *args)
        if only in (None, variant.kernel):
            out = args[list(variant.kernel.args).index(name)]
            out.view(-1)[out.numel() // 2 + 5].view(torch.int16).bitwise_xor_(1)

    monkeypatch.setattr(Variant, "launch", spoiled)


@pytest.mark.parametrize(
    ("name", "output"),
    [("qk", "q_out"), ("qk", "k_out"), ("norm", "out"), ("add3", "out"), ("swiglu", "gate")],
)
def test_a_kernel_wrong_by_one_bit_is_turned_off(device, monkeypatch, warned, name, output):
    spoil_launches(monkeypatch, output)
    args = FUSIONS[name].inputs(FUSIONS[name].small, device)
    assert FUSIONS[name].fused(*args) is None
    monkeypatch.setattr(Variant, "launch", None)
    assert FUSIONS[name].fused(*args) is None
    [warning] = warned()
    assert "differs from eager PyTorch" in warning
    assert name == "swiglu" or re.search(r": 1 of \d+ elements differ \(1 by one ulp", warning)


def test_a_mismatch_turns_off_one_configuration(interpreted, monkeypatch):
    x, a, b, *others = NORM.inputs(NORM.small, "cpu")
    with monkeypatch.context() as patch:
        spoil_launches(patch, "out")
        assert NORM.fused(x, a, b, *others) is None
    assert NORM.fused(x, a, b, *others) is None
    NORM.check(x, a, None, *others)


@pytest.fixture
def stand_in_hopper(interpreted, monkeypatch):
    """Does what the Hopper kernel is told to do, and lists the grids that it was given."""
    grids = []

    def launch(variant, grid, *args):
        if variant.kernel is not kernels.HOPPER_SWIGLU:
            return interpreter.launch(variant, grid, *args)
        x, gate, up, down, out, out_batch, tiles, per_batch, _ = args
        x, weights = x[0, 0], _swiglu._Weights(gate[0, 0, 0], up[0, 0, 0], down[0, 0, 0])
        assert x.shape == (tiles // per_batch, 128 * per_batch, 256)
        out.as_strided(x.shape, (out_batch, 256, 1)).copy_(_swiglu._eager(x, weights))
        grids.append(grid)

    monkeypatch.setattr(Variant, "launch", launch)
    monkeypatch.setattr(Variant, "try_load", lambda variant, device: True)
    monkeypatch.setattr(_swiglu, "device_info", lambda device: SimpleNamespace(multiprocessors=9))
    return grids


def test_whole_tiles_of_dense_inputs_go_to_the_hopper_kernel(stand_in_hopper, warned):
    x, *weights = SWIGLU.inputs((2, 1100, 256), "cpu")
    SWIGLU.check(x, *weights)
    assert stand_in_hopper == [8, 8, 9]  # the self-check's two, then 16 tiles on 9 multiprocessors
    SWIGLU.check(misaligned(x), *weights)
    SWIGLU.check(x[:, :600], *weights)
    assert (len(stand_in_hopper), warned()) == (3, [])


def test_an_inexact_hopper_kernel_gives_way_to_cublas(stand_in_hopper, monkeypatch, warned):
    spoil_launches(monkeypatch, "out", only=kernels.HOPPER_SWIGLU)
    SWIGLU.check(*SWIGLU.inputs((1, 600, 256), "cpu"))
    [warning] = warned()
    assert "Hopper" in warning
    assert len(stand_in_hopper) == 1


def test_the_silu_sweep_shows_every_finite_value(interpreted):
    x, *weights = (tensor.data for tensor in SWIGLU.inputs((1, 512, 256), "cpu"))
    _swiglu._expose_silu(x, _swiglu._Weights(*weights))
    values, shown = x[0, :, :128], _swiglu._eager(x, weights)[0, :, :128]
    assert values.view(torch.int16).unique().numel() == 2**16
    finite = values.isfinite()
    assert torch.equal(shown[finite], torch.nn.functional.silu(values[finite]))


def test_the_check_runs_once_and_leaves_the_random_state(interpreted, monkeypatch):
    args = ADD3.inputs((5,), "cpu")
    state = torch.get_rng_state()
    ADD3.check(*args)
    assert torch.equal(state, torch.get_rng_state())
    monkeypatch.setattr(_self_check, "Samples", None)
    ADD3.check(*args)


@each_fusion
def test_a_first_call_during_capture_declines_and_is_forgotten(interpreted, monkeypatch, fusion):
    args = fusion.inputs(fusion.small, "cpu")

    def capturing(patch):
        patch.setattr(torch_state, "is_capturing", lambda device: True)

    with monkeypatch.context() as patch:
        capturing(patch)
        patch.setattr(Variant, "launch", None)
        assert fusion.fused(*args) is None
    fusion.check(*args)
    capturing(monkeypatch)
    fusion.check(*args)


@each_fusion
def test_a_device_fault_is_raised(interpreted, monkeypatch, fusion):
    def fault(*args):
        raise torch.AcceleratorError("an illegal memory access was encountered")

    monkeypatch.setattr(Variant, "launch", fault)
    with pytest.raises(torch.AcceleratorError):
        fusion.fused(*fusion.inputs(fusion.small, "cpu"))


def replaced(args, index, change):
    return [change(arg) if i == index else arg for i, arg in enumerate(args)]


@each_fusion
def test_any_unsuitable_tensor_gives_none(interpreted, fusion):
    changes = [
        lambda x: x.half(),
        lambda x: x.to("meta"),
        lambda x: x[:0],
        lambda x: x[..., :-8],
        lambda x: x.to_sparse(),
        lambda x: x.detach().as_subclass(type("Quantised", (torch.Tensor,), {})),
        lambda x: 1.0,
    ]
    args = fusion.inputs(fusion.small, "cpu")
    for index in [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)]:
        for change in changes:
            assert fusion.fused(*replaced(args, index, change)) is None


def test_unsuitable_settings_give_none(interpreted):
    args = QK.inputs(QK.small, "cpu")
    unsuitable = {
        4: [None, 0, -1e-6, 1e-40, float("nan")],
        5: [float("inf"), 1e39, torch.tensor(1.0)],
        6: [None, (32, 32), (16, 24, 22), (15, 25, 24), (0, 32, 32), (16.0, 24, 24)],
        7: [0, -2.0, "10000"],
    }
    for index, values in unsuitable.items():
        for value in values:
            assert QK.fused(*args[:index], value, *args[index + 1 :]) is None
    for width in (248, 2056):
        sizes = (1, width), (4 * width, width), (4 * width, width), (width, 4 * width)
        assert SWIGLU.fused(*(torch.empty(size, dtype=torch.bfloat16) for size in sizes)) is None


def test_what_torch_would_norm_in_another_order_gives_none(interpreted):
    for fusion, index in [(QK, 0), (QK, 1), (QK, 2), (QK, 3), (NORM, 3)]:
        assert (
            fusion.fused(*replaced(fusion.inputs(fusion.small, "cpu"), index, misaligned)) is None
        )


def test_a_channels_last_term_gives_none(interpreted):
    layouts = {(1, 2, 3, 256): torch.channels_last, (1, 2, 3, 2, 256): torch.channels_last_3d}
    for (shape, layout), index in itertools.product(layouts.items(), range(3)):
        args = NORM.inputs(shape, "cpu")
        args[index] = args[index].contiguous(memory_format=layout)
        assert NORM.fused(*args) is None


@each_fusion
def test_unsuitable_surroundings_give_none(interpreted, monkeypatch, fusion):
    args = fusion.inputs(fusion.small, "cpu")
    monkeypatch.setattr(Variant, "launch", None)
    with torch.enable_grad():
        assert fusion.fused(*args) is None
    for home, name, value in [
        (torch, "is_autocast_enabled", True),
        (_guards, "nvidia_arch", 120),
        (Variant, "loads", False),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(home, name, lambda *args, value=value: value)
            assert fusion.fused(*args) is None


@each_fusion
def test_a_cpu_tensor_gives_none_and_one_debug_line(caplog, fusion):
    args = fusion.inputs(fusion.small, "cpu")
    assert fusion.fused(*args) is fusion.fused(*args) is None
    [record] = caplog.records
    assert record.levelname == "DEBUG"
    assert fusion.fused.__name__ in record.message and "one CUDA device" in record.message


def test_tracers_see_the_eager_code(monkeypatch):
    monkeypatch.setattr(_guards, "nvidia_arch", None)
    with FakeTensorMode():
        assert ADD3.fused(*ADD3.inputs((4,), "cuda")) is None

    def total(*terms):
        out = ADD3.fused(*terms)
        return ADD3.eager(*terms) if out is None else out

    args = ADD3.inputs((4,), "cpu")
    assert torch.equal(torch.compile(total, backend="eager", fullgraph=True)(*args), total(*args))


def test_a_negated_view_or_a_tangent_is_left_to_eager_code(device):
    x = torch.ones(8, dtype=torch.bfloat16, device=device)
    assert ltx2.try_residual_add3_exact(x, x, x, x) is not None
    assert ltx2.try_residual_add3_exact(x, x, x._neg_view(), x) is None
    with torch.autograd.forward_ad.dual_level():
        assert (
            ltx2.try_residual_add3_exact(x, x, x, torch.autograd.forward_ad.make_dual(x, x)) is None
        )


def test_the_log_variable_applies_before_any_look_up(monkeypatch, caplog):
    logging.getLogger("jitkern").setLevel(logging.NOTSET)
    monkeypatch.setenv("JITKERN_LOG", "debug")
    assert ltx2.try_residual_add3_exact(*torch.ones(4, 8)) is None
    assert "not bfloat16" in caplog.text
