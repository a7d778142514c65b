"""Each fusion against diffusers' eager code, in Triton's interpreter and on the GPU."""

import pytest
import torch
import torch.nn.functional as F

from jitkern import Kernel, Variant
from jitkern._builtin import ltx2 as kernels
from jitkern._builtin.common import SOURCES
from jitkern.ops.ltx2 import _swiglu
from tests.support import cuda_arithmetic
from tests.support.ltx2 import ADD3, FUSIONS, NORM, QK, SWIGLU, assert_same, normal, outputs
from tests.support.sass import disassemble

each_fusion = pytest.mark.parametrize("fusion", FUSIONS.values(), ids=FUSIONS)


def misaligned(x, elements=1):
    return x.new_empty(x.numel() + elements)[elements:].view(x.shape).copy_(x)


def from_fused_buffer(x):
    return torch.cat([x, x, x], dim=-1).chunk(3, dim=-1)[1]


def with_strided_channels(x):
    return torch.stack([x, x], dim=-1)[..., 0]


def with_outer_axes_swapped(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1)


def test_qk_norm_and_rope(device):
    for shape in [(1, 1, 1, 1, 1), (2, 3, 2, 11, 3), (1, 1, 2, 1, 33), (1, 1, 1, 300, 1)]:
        QK.check(*QK.inputs((*shape, 64), device))


def test_qk_with_other_settings(device):
    for settings in [(1e-2, 0.3, (2, 40, 22), 100), (1e-30, -2, [50, 6, 8], 1e6)]:
        QK.check(*QK.inputs((1, 3, 4, 5, 2, 64), device, settings))


def test_residual_norm(device):
    for shape in [(1,), (3,), (1, 8), (2, 3, 1, 7), (1, 33)]:
        x, a, b, *others = NORM.inputs((*shape, 256), device)
        NORM.check(x, a, b, *others)
        NORM.check(x, a, None, *others)


def test_modulation_may_be_cut_from_one_projection(device):
    *inputs, _, _, eps = NORM.inputs((3, 5, 256), device)
    scale, _, shift = normal(3, 1, 3 * 256, device=device).chunk(3, dim=-1)
    NORM.check(*inputs, scale, shift, eps)


def test_add3(device):
    for shape in [(), (1,), (7,), (8,), (9,), (2048,), (2049,), (3, 5, 7), (2, 9, 264)]:
        ADD3.check(*ADD3.inputs(shape, device))


def test_add3_on_views_of_any_width(device):
    for shape in [(9,), (16,), (3, 7), (17, 8), (2, 5, 520)]:
        x, a, b, c = ADD3.inputs(shape, device)
        ADD3.check(x, from_fused_buffer(a), with_strided_channels(b), c[:1].expand(shape))


def test_swiglu(device, warned):
    tile = _swiglu.TILE
    for shape in [(3,), (1, 1), (2, 3, 7), (1, tile), (1, tile + 1), (2, 2, tile + 5)]:
        SWIGLU.check(*SWIGLU.inputs((*shape, 256), device))
    SWIGLU.check(*SWIGLU.inputs((1, tile + 3, 257), device))
    assert warned() == []


def test_silu_of_every_bf16_value(device):
    bits = torch.arange(-(2**15), 2**15, device=device).short()
    gate = bits.view(torch.bfloat16)
    for up in (torch.ones_like(gate), torch.randn_like(gate)):
        out, variant = gate.clone(), kernels.SILU_MULTIPLY.variant()
        variant.launch(-(-(2**16) // variant.constants["BLOCK"]), out, up, 2**16)
        assert_same(out, F.silu(gate) * up)


@each_fusion
def test_extreme_values_come_out_as_in_eager(device, fusion):
    args = fusion.inputs(fusion.small, device)
    rows = args[0].view(-1, args[0].shape[-1])
    rows[0, 5], rows[1, 0], rows[2, -1] = torch.inf, -torch.inf, torch.nan
    for row, factor in enumerate([0, 1e-39, 1e-21, 1e19, 1e38], start=3):
        rows[row] *= factor
    fusion.check(*args)
    assert 0 < outputs(fusion.fused(*args))[0].isnan().float().mean() < 0.5


@each_fusion
def test_views_are_taken_and_left_unchanged(device, fusion):
    x, *others = fusion.inputs(fusion.small, device)
    layouts = from_fused_buffer, with_strided_channels, with_outer_axes_swapped
    for view in [misaligned(x, 4), *(layout(x) for layout in layouts)]:
        fusion.check(view, *others)
        assert torch.equal(view, x)
        assert all(out.is_contiguous() for out in outputs(fusion.fused(view, *others)))


@pytest.mark.parametrize("fusion", [QK, NORM, ADD3], ids=["qk", "norm", "add3"])
def test_a_slice_of_a_fused_buffer_is_read_in_place(interpreted, monkeypatch, fusion):
    x, *others = fusion.inputs(fusion.small, "cpu")
    view, first_arguments = from_fused_buffer(x), []
    fusion.fused(view, *others)
    monkeypatch.setattr(Variant, "launch", lambda _, grid, x, *rest: first_arguments.append(x))
    fusion.fused(view, *others)
    assert [x.data_ptr() for x in first_arguments] == [view.data_ptr()]


@pytest.mark.parametrize("width", [64, 256])
def test_squares_are_summed_in_the_order_of_torch(interpreted, project, width):
    """In fp32, where another order shows in many rows rather than in a few per million."""
    (project.folder / "squares.py").write_text(SQUARES)
    kernel = Kernel(
        "squares",
        source=project.folder / "squares.py",
        args={"x": "*f32", "out": "*f32"},
        constants={"WIDTH": [width]},
        include_dirs=[SOURCES / "ltx2"],
    )
    x, out = normal(64, width, device="cpu").float(), torch.empty(64)
    kernel.variant().launch(1, x, out)
    assert torch.equal(out, torch.from_numpy(cuda_arithmetic.sum_of_squares(x)))
    assert not torch.equal(out, x.square().sum(dim=1))


SQUARES = """
import triton
import triton.language as tl
from ltx2_rounding import sum_of_squares

@triton.jit
def squares(x, out, WIDTH: tl.constexpr):
    rows = tl.arange(0, 64)
    tl.store(out + rows, sum_of_squares(tl.load(x + rows[:, None] * WIDTH + tl.arange(0, WIDTH))))
"""


def test_the_compiled_passes_move_16_bytes_and_contract_only_squares(shared_entry, tmp_path):
    for kernel in (kernels.QK_NORM_ROPE, kernels.RESIDUAL_NORM):
        sass = disassemble(shared_entry(kernel.variant(), 90).cubin, tmp_path)
        assert sass.count("LDG.E.128") == sass.count("LDG") > 0
        assert sass.count("STG.E.128") == sass.count("STG") > 0
        assert "STS" not in sass
        assert sass.count("FFMA") == 6 * sass.count("STG")  # three for each four elements
