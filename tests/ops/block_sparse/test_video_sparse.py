import math

import pytest
import torch
from torch._subclasses import FakeTensorMode

from jitkern.ops import (
    build_vsa_metadata,
    mean_pool_tiles,
    video_sparse_attn,
    video_sparse_attn_3d,
)
from jitkern.ops._block_sparse.coarse import attend_means, choose_blocks
from jitkern.ops._shared.plan import planned
from tests.support.block_sparse import assert_accurate, inputs, top_map, video_attention
from tests.support.devices import every_kernel, fake, half


@planned
def selection(plan, q, k, v, topk):
    coarse, _, ranks = attend_means(plan, q, k, v, has_ranks=True)
    choices = choose_blocks(plan, ranks, k.shape[2], topk, prefix=0)
    return coarse, choices.arguments["lists"], choices.arguments["counts"]


def check_means(device, dtype, dim, block):
    sizes = torch.tensor([block, 0, 1, block // 2 + 1, block - 1], device=device)
    x = torch.randint(-99, 99, (2, 5 * block, 3, 2, dim), device=device).to(dtype)[:, :, 1]
    wanted = torch.zeros(2, 2, 5, dim)
    for i, size in enumerate(sizes.tolist()):
        x[:, i * block + size : (i + 1) * block] = torch.nan
        if size:
            wanted[:, :, i] = x[:, i * block : i * block + size].cpu().float().mean(1)
    means = mean_pool_tiles(x, sizes, block)
    assert (means.dtype, means.is_contiguous()) == (torch.float32, True)
    assert torch.equal(means.cpu(), wanted)


@pytest.mark.parametrize(("dim", "block"), [(64, 64), (128, 150), (64, 3)])
def test_the_pooling_kernel_is_exact_on_integers(device, dim, block):
    check_means(device, half(device), dim, block)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_pooling_on_any_device_and_head_size(any_device, dtype):
    check_means(any_device, dtype, 5, 7)


@pytest.mark.parametrize(("key_blocks", "topk"), [(1, 1), (9, 0), (9, 4), (9, 99), (600, 77)])
@pytest.mark.parametrize("ties", [False, True])
def test_selection_is_exact_and_ties_go_to_the_lowest_index(device, key_blocks, topk, ties):
    """Integer means, so that every order of summation gives the same scores."""
    most = 1 if ties else 100
    q = torch.randint(-most, most + 1, (1, 2, 3, 64), device=device).to(half(device)) / 64
    k, v = torch.randint(-most, most + 1, (2, 1, 1, key_blocks, 64), device=device).to(q)
    q[0, 0, 0] = 0
    scores = q.double() @ k.double().mT / 8
    coarse, lists, counts = selection(q, k, v, topk)
    assert (counts == min(topk, key_blocks)).all()
    assert torch.equal(lists.flatten().long(), top_map(scores, topk).nonzero()[:, -1])
    assert_accurate(coarse, (scores.softmax(-1) @ v.double()).float())


def test_selection_gives_topk_distinct_blocks_whatever_the_scores(device):
    q, k, v = torch.randn(3, 1, 1, 8, 64, device=device).to(half(device))
    k[0, 0, 1], k[0, 0, 2, 0], q[0, 0, 3] = torch.nan, torch.inf, torch.nan
    lists = selection(q, k, v, 5)[1]
    assert (lists.diff() > 0).all()
    assert 0 <= lists.min() <= lists.max() < 8


def with_block_structure(x, sizes):
    """A common part in each block's rows keeps the scores of the means well apart."""
    common = torch.randn_like(x[:, :, : len(sizes)])
    return x + common.repeat_interleave(x.shape[2] // len(sizes), 2)


@every_kernel
@pytest.mark.parametrize(
    ("block_size", "dim", "gated", "topk"),
    [(64, 128, True, 2), ((4, 4, 8), 64, False, 1), ([4, 8, 8], 128, True, 1), (64, 64, True, 0)],
)
def test_against_the_definition(device, block_size, dim, gated, topk):
    block = block_size if isinstance(block_size, int) else math.prod(block_size)
    sizes = torch.tensor([block, 5, 0, block - 20], device=device)
    q_sizes = torch.tensor([9, block, block][: 3 if block < 256 else 1], device=device)
    q, k, v = inputs(device, half(device), 1, 2, len(q_sizes), dim, sizes, block, key_heads=1)
    q, k, v = map(with_block_structure, (q, k, v), (q_sizes, sizes, sizes))
    gate = torch.randn_like(q.transpose(1, 2).contiguous()).transpose(1, 2) if gated else None
    out = video_sparse_attn(q, k, v, sizes, q_sizes, topk, block_size, gate)
    assert (out.dtype, out.is_contiguous()) == (q.dtype, True)
    assert_accurate(out, video_attention(q, k, v, sizes, q_sizes, topk, gate))


def raster_inputs(device, batch, grid, heads=2, dim=64):
    fused = torch.randn(batch, *grid, 4, heads, dim, device=device).to(half(device))
    return fused.unbind(4)


@every_kernel
@pytest.mark.parametrize(
    ("batch", "grid", "tile", "sparsity", "topk"),
    [
        (1, (5, 3, 9), (4, 4, 4), 0.6, 3),
        (2, (1, 1, 1), (4, 4, 4), 1, 1),
        (1, (2, 9, 5), (4, 8, 8), 0, 2),
    ],
)
def test_plain_grids_are_tiled_and_untiled(device, batch, grid, tile, sparsity, topk):
    *tensors, gate = raster_inputs(device, batch, grid)
    metadata = build_vsa_metadata(grid, tile, device)
    sizes, rows = metadata["variable_block_sizes"], metadata["non_pad_index"]

    def to_tiles(x):
        tiled = x.new_zeros(batch, len(sizes) * math.prod(tile), *x.shape[4:])
        tiled[:, rows] = x.flatten(1, 3)[:, metadata["tile_partition_indices"]]
        return tiled.transpose(1, 2)

    out = video_sparse_attn_3d(*tensors, sparsity=sparsity, tile_size=tile, gate=gate)
    assert (out.shape, out.is_contiguous()) == (gate.shape, True)
    reference = video_attention(*map(to_tiles, tensors), sizes, sizes, topk, to_tiles(gate))
    assert_accurate(to_tiles(out)[:, :, rows], reference[:, :, rows])


def test_topk_stands_for_a_sparsity(device):
    q, k, v, _ = raster_inputs(device, 1, (5, 3, 9), heads=1)
    by_count, by_share = (
        video_sparse_attn_3d(q, k, v, **x) for x in ({"topk": 3}, {"sparsity": 0.6})
    )
    assert torch.equal(by_count, by_share)
    for both_or_neither in ({}, {"topk": 3, "sparsity": 0.6}):
        with pytest.raises(TypeError, match="either sparsity or topk"):
            video_sparse_attn_3d(q, k, v, **both_or_neither)


def test_an_empty_batch(device):
    q, k, v, _ = raster_inputs(device, 0, (2, 2, 2))
    assert video_sparse_attn_3d(q, k, v, sparsity=0.5).shape == q.shape


def test_torch_compile(device):
    def run(q, k, v, gate):
        flat = [x.flatten(1, 3).transpose(1, 2) for x in (q, k, v)]
        sizes = torch.full([q.shape[1]], 50, device=q.device)
        return (
            video_sparse_attn_3d(q, k, v, sparsity=0.5, tile_size=[1, 8, 8], gate=gate),
            video_sparse_attn(*flat, sizes, sizes, 1, (1, 8, 8)),
            mean_pool_tiles(q.flatten(1, 3), sizes, 64),
        )

    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    for frames in (2, 3):
        tensors = raster_inputs(device, 1, (frames, 8, 8), heads=1)
        assert all(map(torch.equal, compiled(*tensors), run(*tensors)))


def test_fake_tensors_and_bad_inputs(jitkern_cache):
    with FakeTensorMode():
        grid, x, sizes = fake(1, 5, 6, 7, 2, 64), fake(1, 2, 128, 64), fake(2, dtype=torch.int32)
        assert video_sparse_attn_3d(grid, grid, grid, sparsity=0.8).shape == grid.shape
        assert video_sparse_attn(x, x, x, sizes, sizes, 1).shape == x.shape
        assert mean_pool_tiles(x.transpose(1, 2), sizes, 64).shape == (1, 2, 2, 64)
        for options, message in (
            ({"sparsity": 80}, "between 0 and 1"),
            ({"sparsity": float("nan")}, "between 0 and 1"),
            ({"sparsity": 0.5, "tile_size": (3, 3, 3)}, "Unsupported VSA tile volume 27"),
            ({"sparsity": 0.5, "gate": fake(1, 5, 6, 7, 2, 1)}, "one shape"),
        ):
            with pytest.raises(ValueError, match=message):
                video_sparse_attn_3d(grid, grid, grid, **options)
        with pytest.raises(ValueError, match="one grid"):
            video_sparse_attn_3d(fake(1, 6, 5, 7, 2, 64), grid, grid, sparsity=0.5)
        with pytest.raises(ValueError, match="blocks of block_size 128"):
            video_sparse_attn(x, x, x, sizes, sizes, 1, 128)
        with pytest.raises(ValueError, match="topk"):
            video_sparse_attn(x, x, x, sizes, sizes, -1)
        with pytest.raises(ValueError, match="128 tokens are not 2 blocks of 32"):
            mean_pool_tiles(x.transpose(1, 2), sizes, 32)
    assert list(jitkern_cache.path.iterdir()) == []
