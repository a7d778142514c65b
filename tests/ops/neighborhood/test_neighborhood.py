import random

import pytest
import torch
from torch._subclasses import FakeTensorMode

from jitkern.ops import fna3d, neighborhood_attention_3d
from tests.support.devices import both_kernels, fake, half
from tests.support.neighborhood import (
    KEY_TILE,
    QUERY_TILE,
    assert_accurate,
    from_tiles,
    inputs,
    masked_attention,
    tile_inputs,
    to_tiles,
)
from tests.support.views import STRIDED


def make(device, batch, grid, heads, dim=64, dtype=torch.bfloat16):
    return inputs(batch, grid, heads, dim, half(device, dtype), device)


def check_both_layouts(q, k, v, window):
    grid, reference = q.shape[1:4], masked_attention(q, k, v, window, 1)
    out = neighborhood_attention_3d(q, k, v, window, scale=1)
    assert (out.dtype, out.is_contiguous()) == (q.dtype, True)
    assert_accurate(out, reference)
    tiled = fna3d(*tile_inputs(q, k, v), shape=grid, window=window)
    assert_accurate(from_tiles(tiled, grid), reference)
    assert torch.equal(tiled, to_tiles(from_tiles(tiled, grid), QUERY_TILE)), "padding must be zero"


@pytest.mark.parametrize(
    ("batch", "grid", "window"),
    [
        (1, (11, 11, 11), (11, 11, 11)),
        (2, (13, 12, 17), (11, 11, 11)),
        (1, (6, 9, 10), (3, 7, 7)),
        (1, (6, 9, 10), (3, 5, 5)),
        (2, (5, 9, 13), (1, 3, 3)),
        (2, (1, 1, 1), (1, 1, 1)),
        (1, (1, 19, 18), (1, 15, 15)),
        (1, (37, 1, 2), (15, 1, 1)),
    ],
)
def test_against_an_explicit_mask(device, batch, grid, window):
    if device == "cpu" and window == (11, 11, 11):
        # Slow to interpret, and small windows test the batch and longer axes as well.
        batch, grid, window = 1, (11, 5, min(grid[2], 13)), (11, 5, 11)
    check_both_layouts(*make(device, batch, grid, heads=1 if device == "cpu" else 4), window)


@pytest.mark.parametrize("device", ["emulator"], indirect=True)
def test_the_hopper_kernels_logic(device):
    """Enough frames for the ring to wrap, and more runs than blocks."""
    check_both_layouts(*make(device, 1, (23, 11, 12), heads=1), (3, 5, 5))


@pytest.mark.exhaustive
def test_random_grids_and_windows(device):
    rng = random.Random(0)
    cases, most_tokens = (5, 300) if device == "cpu" else (150, 6000)
    while cases:
        window = [rng.randrange(1, 18, 2) for _ in range(3)]
        grid = [size + rng.choice([0, 1, 2, 3, 6, 13, 30]) for size in window]
        if torch.Size(grid).numel() <= most_tokens:
            batch, heads, dim = rng.randint(1, 2), rng.randint(1, 3), rng.choice([64, 64, 128])
            dtype = rng.choice([torch.bfloat16, torch.float16])
            check_both_layouts(*make(device, batch, grid, heads, dim, dtype), window)
            cases -= 1


def test_the_tiled_layout_is_the_documented_one():
    ids = torch.arange(13 * 12 * 17.0).view(1, 13, 12, 17, 1, 1)
    t, h, w = torch.unravel_index(ids.long().flatten(), (13, 12, 17))
    for (a, b, c), rows in ((QUERY_TILE, 3840), (KEY_TILE, 4608)):
        row = ((w // c * 3 + h // b) * 4 + t // a) * a * b * c + (w % c * b + h % b) * a + t % a
        tiled = to_tiles(ids, (a, b, c)).flatten()
        assert len(tiled) == rows
        assert torch.equal(tiled[row], ids.flatten())


@pytest.mark.parametrize("scale", [None, 0.0, -0.5, 1e-35])
def test_scales(device, scale):
    q, k, v = make(device, 1, (3, 6, 7), 1, dim=128)
    out = neighborhood_attention_3d(q, k, v, [3, 3, 5], scale=scale)
    assert_accurate(
        out, masked_attention(q, k, v, (3, 3, 5), 128**-0.5 if scale is None else scale)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("window", [(3, 3, 3), (3, 7, 7), (1, 11, 11)])
def test_large_logits(device, dtype, window):
    """Logits in the hundreds, of either sign, where a hidden key often outscores all seen ones."""
    q, k, v = make(device, 1, (3, 11, 13), 1, dtype=dtype)
    q *= 100
    q[..., 0], k[..., 0] = q[..., 1].sign() * 30, 30
    check_both_layouts(q, k, v * 0.5, window)


@both_kernels
@pytest.mark.parametrize("scale", [3e4, 1e7, 1e9, 1e20])
def test_huge_logits(device, scale):
    """Whole numbers, whose products are exact. Many rows have several best keys."""
    (q, k, v), window = make(device, 1, (3, 7, 9), 1), (3, 5, 5)
    q, k, v = (q * 8).round(), (k * 0.4).round(), v * 0.5
    q[..., 0], k[..., 0] = q[..., 1].sign() * 20, 20
    out = neighborhood_attention_3d(q, k, v, window, scale=scale)
    assert_accurate(out, masked_attention(q, k, v, window, scale))


def test_a_view_with_the_negative_bit_keeps_its_sign(device):
    (q, k, v), window = make(device, 1, (3, 4, 4), 1), (3, 3, 3)
    out = neighborhood_attention_3d(q, k._neg_view(), v._neg_view(), window)
    assert torch.equal(out, neighborhood_attention_3d(q, -k, -v, window))


def test_a_tangent_is_refused_rather_than_lost(device):
    (q, k, v), window = make(device, 1, (3, 4, 4), 1), (3, 3, 3)
    with torch.autograd.forward_ad.dual_level():
        neighborhood_attention_3d(q, k, v, window)
        dual = torch.autograd.forward_ad.make_dual(v, k)
        for op in (neighborhood_attention_3d, torch.ops.jitkern.neighborhood_attention_3d):
            with pytest.raises(RuntimeError, match="no forward-mode derivative"):
                op(q, k, dual, window, scale=None)


@pytest.mark.parametrize("view", STRIDED)
def test_strided_inputs_give_the_same_bits_and_are_left_alone(device, view):
    grid, window = (3, 5, 6), (3, 3, 5)
    raster = make(device, 2, grid, 2)
    for op, tensors in (
        (lambda *x: neighborhood_attention_3d(*x, window), raster),
        (lambda *x: fna3d(*x, shape=grid, window=window), tile_inputs(*raster)),
    ):
        views = [STRIDED[view](x.nan_to_num()) for x in tensors]
        copies = [x.clone(memory_format=torch.contiguous_format) for x in views]
        out = op(*views)
        assert out.is_contiguous()
        assert torch.equal(out, op(*copies))
        assert all(map(torch.equal, views, copies))


def test_an_empty_batch(device):
    q, k, v = make(device, 0, (3, 3, 3), 2)
    assert neighborhood_attention_3d(q, k, v, (3, 3, 3)).shape == q.shape


def test_torch_compile(device):
    def both(q, k, v):
        tiled = fna3d(*tile_inputs(q, k, v), shape=q.shape[1:4], window=(1, 3, 3))
        return neighborhood_attention_3d(q, k, v, (1, 3, 3), scale=0.5), tiled

    torch.compiler.reset()
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    for grid in ((2, 4, 5), (3, 6, 3)):
        tensors = make(device, 1, grid, 1)
        assert all(map(torch.equal, compiled(*tensors), both(*tensors)))


def test_fake_tensors_need_no_compiler_or_driver(jitkern_cache):
    with FakeTensorMode():
        x, q, k = fake(1, 13, 12, 17, 2, 64), fake(2, 3840, 3, 64), fake(2, 4608, 3, 64)
        assert neighborhood_attention_3d(x, x, x, (11, 11, 11)).stride() == x.stride()
        assert fna3d(q, k, k, shape=(13, 12, 17), window=(11, 11, 11)).shape == q.shape
    assert list(jitkern_cache.path.iterdir()) == []


@pytest.mark.parametrize(
    ("shape", "options", "window", "message"),
    [
        ((1, 9, 9, 9, 2, 64), {"device": "cpu"}, (3, 3, 3), "CUDA device"),
        ((1, 9, 9, 9, 2, 64), {"dtype": torch.float32}, (3, 3, 3), "bfloat16 or float16"),
        ((1, 9, 9, 9, 2, 32), {}, (3, 3, 3), "64 or 128"),
        ((1, 729, 2, 64), {}, (3, 3, 3), r"\[batch, T, H, W, heads, dim\]"),
        ((1, 9, 9, 9, 2, 64), {}, (3, 4, 3), "odd"),
        ((1, 9, 9, 9, 2, 64), {}, (3, -1, 3), "between 1 and"),
        ((1, 9, 9, 9, 2, 64), {}, (3, 3), "three positive"),
        ((1, 9, 9, 9, 2, 64), {}, (3, 11, 3), "axis H .* shorter than its window of 11"),
        ((1, 2048, 1024, 1024, 1, 64), {}, (3, 3, 3), "at most 2147483647"),
    ],
)
def test_bad_inputs_say_what_is_accepted(shape, options, window, message):
    with FakeTensorMode(), pytest.raises(ValueError, match=message):
        neighborhood_attention_3d(*[fake(*shape, **options)] * 3, window)


def test_mismatched_inputs_and_bad_scales():
    with FakeTensorMode():
        x = fake(1, 3, 3, 3, 2, 64)
        with pytest.raises(ValueError, match="one shape and dtype"):
            neighborhood_attention_3d(x, x, fake(1, 3, 3, 4, 2, 64), (3, 3, 3))
        with pytest.raises(ValueError, match="scale"):
            neighborhood_attention_3d(x, x, x, (3, 3, 3), scale=float("nan"))


def test_fna3d_checks_device_and_dtype_first():
    x = torch.empty(1, 1, 1, 1, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="CUDA BF16"):
        fna3d(x, x, x, shape=(0, 0), window=None)
    with FakeTensorMode():
        q, k = fake(1, 3840, 2, 64), fake(1, 4608, 2, 64)
        with pytest.raises(ValueError, match="CUDA BF16"):
            fna3d(q, k, k.float(), shape=(0, 0), window=None)
        with pytest.raises(ValueError, match=r"key must be \[1, 4608, 2, 64\]"):
            fna3d(q, q, k, shape=(13, 12, 17), window=(11, 11, 11))
        with pytest.raises(ValueError, match="shorter than its window"):
            fna3d(q, k, k, shape=(13, 12, 17), window=(13, 13, 13))


def test_a_gradient_is_never_cut_in_silence(device):
    q, k, v = make(device, 1, (1, 1, 1), 1)
    assert neighborhood_attention_3d(q, k, v.requires_grad_(), (1, 1, 1)).requires_grad
