"""Each portable variant as an older arch gets it, and each candidate, against the references."""

import itertools

import pytest
import torch

import jitkern
from jitkern import Variant, ops
from jitkern._builtin import block_sparse, neighborhood
from jitkern._declare.registry import known_kernels
from jitkern._declare.tuning.autotuner import Autotuner, autotuners
from jitkern._declare.tuning.candidates import candidates_of
from jitkern._declare.tuning.problem import Problem
from jitkern.ops._shared import plan
from jitkern.ops.ltx2 import _guards
from tests.support import attention as dense
from tests.support import block_sparse as blocks
from tests.support import gradients, routed, wan
from tests.support import neighborhood as windows
from tests.support.devices import AS_OLDER_ARCHS, ON_GPU, half

HALVES = torch.bfloat16, torch.float16
PRECISIONS = "16bit", "8bit"
WINDOWS = {(1, 8, 8): (3, 5, 5), (2, 2, 16): (3, 7, 7), (1, 1, 64): (1, 1, 9)}


def check_blocks(device, dtype, dim, block, precision):
    sizes = [block, 0, block - 23, 7, block, block]
    problem = blocks.make(device, sizes, dim=dim, block=block, density=0.8, dtype=dtype)
    blocks.check(*problem, precision=precision)
    return problem


def check_windows(device, dtype, dim, window, is_tiled=False):
    grid = [size + 1 if device == "cpu" else 2 * size + 5 for size in window]
    q, k, v = windows.inputs(1, grid, 1 if device == "cpu" else 3, dim, half(device, dtype), device)
    if is_tiled:
        tiled = ops.fna3d(*windows.tile_inputs(q, k, v), shape=grid, window=window)
        reference = windows.masked_attention(q, k, v, window, 1)
        return windows.assert_accurate(windows.from_tiles(tiled, grid), reference)
    more = {"additional_keys": k[:, 0, 0].clone(), "additional_values": v[:, 0, 0].clone()}
    out = ops.na3d(q, k, v, window, **more)
    windows.assert_accurate(out, windows.reference(q, k, v, window, **more)[0])


def block_sparse_attn(device):
    routing(device)  # which pools in ways of its own, some only for the tuned kernels
    for is_portable, dtype, dim, block, precision in itertools.product(
        (False, True), HALVES, (64, 128), (64, 128), PRECISIONS
    ):
        jitkern.configure(portable=is_portable)
        q, k, v, block_map, sizes = check_blocks(device, dtype, dim, block, precision)
        lists = ops.map_to_index(block_map)
        out = ops.block_sparse_attn_from_indices(q, k, v, *lists, sizes, precision=precision)[0]
        blocks.assert_accurate(
            out, blocks.masked_attention(q, k, v, block_map, sizes)[0], precision
        )
        out = ops.video_sparse_attn(q, k, v, sizes, sizes[4:], 3, block, precision=precision)
        blocks.assert_accurate(out, blocks.video_attention(q, k, v, sizes, sizes[4:], 3), precision)
        means = ops.mean_pool_tiles(k.transpose(1, 2), sizes, block)
        torch.testing.assert_close(means, blocks.block_means(k.float(), sizes))
    # On these archs only the backward pass turns maps and lists into bits.
    gradients.check_blocks(q, k, v, block_map, sizes)
    gradients.check_video(device, [64], [64], 1, dtype=dtype)


def attention(device):
    for dtype, dim, precision in itertools.product(HALVES, (64, 128), PRECISIONS):
        problem = dense.make(device, 4100, 4100, dim, dtype=dtype)
        bias = torch.randn(4100, device=device)
        for mask in (bias > 0, bias, bias.to(dtype)):
            dense.check(*problem, mask, precision=precision)


def routing(device):
    for dtype, dim, precision in itertools.product(HALVES, (64, 128), ("16bit", "8bit")):
        problem = routed.smooth(device, 700, dim=dim, dtype=dtype)
        out = ops.routed_attention(*problem, precision=precision)
        blocks.assert_accurate(out, routed.reference(*problem)[0], precision)


def neighborhood_attention_3d(device):
    for dtype, dim, window in itertools.product(HALVES, (32, 64, 128), WINDOWS.values()):
        check_windows(device, dtype, dim, window)
    for dim in (64, 128):
        check_windows(device, torch.float32, dim, (3, 5, 5))


def fna3d(device):
    for dtype, dim, box in itertools.product(HALVES, (64, 128), neighborhood.TILED_BOXES):
        check_windows(device, dtype, dim, WINDOWS[box], is_tiled=True)


def merge_attentions(device):
    for dtype in (*HALVES, torch.float32):
        outputs, lse = (
            torch.randn(5, 2, 45, 3, 64, device=device).to(dtype),
            torch.randn(5, 2, 45, 3),
        )
        lse = lse.to(device)
        expected = (outputs * lse.softmax(0)[..., None]).sum(0).to(dtype), lse.logsumexp(0)
        torch.testing.assert_close(ops.merge_attentions(list(outputs), list(lse)), expected)


def block_sparse_attn_backward(device):
    for dtype, dim in itertools.product(HALVES, (64, 128)):
        gradients.check_video(device, [64, 0, 41, 7], [64, 9], 2, dim=dim, dtype=dtype)


def neighborhood_attention_backward(device):
    for dtype, dim in itertools.product((*HALVES, torch.float32), (32, 64, 128)):
        gradients.check_windows(device, (7, 9, 11), (3, 4, 5), dim=dim, more=5, dtype=dtype)


def merge_attentions_backward(device):
    for dtype in (*HALVES, torch.float32):
        outputs, lse = torch.randn(2, 1, 45, 3, 64, device=device), torch.randn(2, 1, 45, 3)
        gradients.check(
            lambda outputs, lse: ops.merge_attentions(list(outputs), list(lse))[0],
            lambda outputs, lse: (outputs * lse.softmax(0)[..., None]).sum(0),
            (outputs.to(dtype), lse.to(device)),
        )


def varlen_backward(device):
    for dtype, dim in itertools.product((*HALVES, torch.float32), (3, 64)):
        rows, x = torch.tensor([3, 0, 3], device=device), torch.randn(5, 3, dim, device=device)
        gradients.check(
            lambda x, rows=rows: ops.fused_scatter_to_padded(x, rows, 1, 3)[0],
            lambda x, rows=rows: x[rows],
            [x.to(dtype)],
        )


def fused_(device):
    choices = (*HALVES, torch.float32), (3, 64), (torch.int32, torch.int64)
    for dtype, dim, index in itertools.product(*choices):
        x = torch.randn(2, 17, 3, dim, dtype=dtype, device=device)
        kept = torch.randperm(34, device=device)[:20].to(index)
        packed, inverse = ops.fused_pack_qkv(x, x, x, kept)[0], ops.build_inv_indices(kept, 34)
        assert torch.equal(packed, x.flatten(0, 1)[kept])
        padded = ops.fused_scatter_to_padded(packed, inverse.to(index), 2, 17)
        assert torch.equal(padded, x * (inverse >= 0).view(2, 17, 1, 1))


@torch.no_grad()
def wan_(device):
    for dtype, dim, width in itertools.product(HALVES, (64, 128), (1536, 3072, 5120)):
        wan.check_residual_norm(device, dtype, width)
        wan.check_norm_rope(device, dtype, width, dim)
    for dtype, channels in itertools.product((*HALVES, torch.float32), (96, 192, 384, 640)):
        wan.check_conv_input(device, dtype, channels)


@torch.no_grad()
def ltx2_(device):
    from tests.support.ltx2 import FUSIONS  # only this sweep needs diffusers

    for fusion in FUSIONS.values():
        fusion.check(*fusion.inputs(fusion.small, device))


SWEEPS = [
    attention,
    block_sparse_attn,
    neighborhood_attention_3d,
    routing,
    fna3d,
    merge_attentions,
    fused_,
    ltx2_,
    wan_,
]
SWEEPS += block_sparse_attn_backward, neighborhood_attention_backward
SWEEPS += merge_attentions_backward, varlen_backward


def swept_by(sweep):
    """A sweep is named as its op is, or with a last underscore as its ops begin."""
    name, ours = sweep.__name__, [k for k in known_kernels() if k.is_built_in]
    return [k for k in ours if k.op == name or (name.endswith("_") and k.op.startswith(name))]


@pytest.mark.parametrize("device", AS_OLDER_ARCHS, indirect=True)
@pytest.mark.parametrize("sweep", SWEEPS)
def test_every_variant_of_an_older_arch(device, monkeypatch, request, sweep):
    arch, loaded, load = int(request.node.callspec.params["device"][3:]), set(), Variant._launcher
    monkeypatch.setattr(Variant, "_launcher", lambda v, i: (loaded.add(v), load(v, i))[1])
    monkeypatch.setattr(_guards, "FUSION_ARCHS", [arch])
    dense.at_any_length(monkeypatch)
    sweep(device)
    assert loaded >= {variant for kernel in swept_by(sweep) for variant in kernel.variants(arch)}


def test_the_sweeps_cover_every_op():
    swept = {kernel for sweep in SWEEPS for kernel in swept_by(sweep)}
    assert swept == {kernel for kernel in known_kernels() if kernel.is_built_in}


CALLS = {
    "blocks": lambda device: check_blocks(device, torch.bfloat16, 128, 128, "16bit"),
    "blocks in 8 bits": lambda device: check_blocks(device, torch.bfloat16, 128, 128, "8bit"),
    "windows": lambda device: check_windows(device, torch.bfloat16, 128, (1, 7, 7)),
    "tiles": lambda device: check_windows(device, torch.float16, 64, (3, 7, 7), is_tiled=True),
}


@pytest.mark.parametrize("device", ["interpreter", ON_GPU[1], *AS_OLDER_ARCHS], indirect=True)
@pytest.mark.parametrize("call", CALLS)
def test_every_candidate_fits_and_is_accurate(device, monkeypatch, call):
    jitkern.configure(portable=True)
    defaults, arch = [], plan.device_info(0).arch
    monkeypatch.setattr(Autotuner, "choose", lambda _, one, *rest: defaults.append(one) or one)
    CALLS[call](device)
    candidates = candidates_of(defaults[0], arch)[1:]
    assert len(candidates) >= 5
    if device == "cpu":  # where warps and stages mean nothing
        candidates = {str(one.constants): one for one in candidates}.values()
    for candidate in candidates:
        monkeypatch.setattr(Autotuner, "choose", lambda *_, candidate=candidate: candidate)
        CALLS[call](device)


@pytest.mark.parametrize(
    "kernel",
    [
        block_sparse.PORTABLE,
        block_sparse.PORTABLE_8BIT,
        neighborhood.PORTABLE_RASTER,
        neighborhood.PORTABLE_TILED,
    ],
)
@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
def test_each_example_has_the_key_that_it_stands_for(device, monkeypatch, kernel):
    """Or `jitkern tune` would choose for one problem by measuring another."""
    tuner, asked = autotuners[kernel], []
    for module in ("_block_sparse", "_neighborhood"):
        generator = f"jitkern.ops.{module}.tuning.example_generator"
        monkeypatch.setattr(generator, torch.Generator)
    monkeypatch.setattr(torch, "randn", lambda *shape, dtype, **_: torch.empty(shape, dtype=dtype))
    monkeypatch.setattr(torch, "rand", lambda *shape, **_: torch.empty(shape))
    monkeypatch.setattr(Variant, "bind", lambda *_: lambda bases: None)
    monkeypatch.setattr(
        plan.Plan, "choose", lambda _, *problem: asked.append(problem) or problem[0]
    )
    typical = [(v, key) for v in kernel.variants()[:9] for key in tuner.typical_keys(v, 90)]
    small = [(v, (*key[:5], 16384, *key[6:])) for v, key in typical]
    assert typical and small
    for default, key in dict.fromkeys(typical + small):
        tuner.run(default, *tuner.example(default, Problem(default, key, "", 90).key))
        assert asked[-1] == (default, key)
