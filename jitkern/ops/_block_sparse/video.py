"""Video sparse attention: attention between block means picks the blocks to attend to in full."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitkern._builtin import block_sparse as kernels
from jitkern._builtin.common import ceil_div
from jitkern.ops._block_sparse.choices import Choices, from_lists
from jitkern.ops._block_sparse.keys import parse_precision, pool_keys
from jitkern.ops._block_sparse.launch import (
    attend,
    check_blocks,
    check_qkv,
    check_rows,
    check_sizes,
)
from jitkern.ops._block_sparse.pooling import pool
from jitkern.ops._block_sparse.tiles import VSA_TILE_SIZE, Layout, tile_volume, tiled_tokens
from jitkern.ops._shared.checks import (
    BHSD,
    MAX_COUNT,
    RASTER,
    Triple,
    check_alike,
    check_gpu_inputs,
    check_tensor,
    tile_counts,
    triple,
    whole_number,
)
from jitkern.ops._shared.plan import Plan
from jitkern.ops._shared.registration import like_first, register


def video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | None = None,
    *,
    precision: str = "16bit",
) -> Tensor:
    """Attention over each query block's `topk` best key blocks, plus the gated coarse attention.

    Tensors are BHSD, in padded tile order. `block_size` is a count of tokens or a tile's sides.
    `precision` is that of `block_sparse_attn`, and does not change which blocks are chosen.
    """
    if isinstance(block_size, Sequence):
        t, h, w = triple("block_size", block_size)
        block_size = t * h * w
    block = whole_number("block_size", block_size, 1, MAX_COUNT)
    topk = whole_number("topk", topk, 0, 2**63 - 1)
    sizes = variable_block_sizes, q_variable_block_sizes
    return _tiled(q, k, v, *sizes, topk, block, compress_attn_weight, parse_precision(precision))


def video_sparse_attn_3d(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    sparsity: float | None = None,
    topk: int | None = None,
    tile_size: Sequence[int] = VSA_TILE_SIZE,
    gate: Tensor | None = None,
    precision: str = "16bit",
) -> Tensor:
    """`video_sparse_attn` on plain `[B, T, H, W, heads, D]` tensors.

    Of N tiles, each attends in full to ceil((1 - sparsity) * N), and to at least one. Or give
    `topk`, the number itself.
    """
    sparsity, topk = sparsity_or_topk("video_sparse_attn_3d", sparsity, topk)
    tile = triple("tile_size", tile_size)
    return _raster(q, k, v, sparsity, tile, gate, parse_precision(precision), topk)


def sparsity_or_topk(op: str, sparsity: float | None, topk: int | None) -> tuple[float, int | None]:
    if (sparsity is None) == (topk is None):
        raise TypeError(f"{op} takes either sparsity or topk")
    if sparsity is None:
        return 0.0, whole_number("topk", topk, 0, 2**63 - 1)
    if not 0 <= (share := float(sparsity)) <= 1:
        raise ValueError(f"{op}: sparsity must be between 0 and 1, not {share}")
    return share, None


def kept_tiles(tiles: int, sparsity: float, topk: int | None) -> int:
    return max(math.ceil((1 - sparsity) * tiles), 1) if topk is None else topk


def check_gate(op: str, name: str, gate: Tensor | None, q: Tensor, layout: Sequence[str]) -> None:
    if gate is not None:
        check_tensor(op, name, gate, layout, [q.dtype])
        check_alike(op, f"q and {name}", q, gate)
        check_gpu_inputs(op, q, gate)


def _check_tiled(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sizes: Tensor,
    q_sizes: Tensor,
    topk: int,
    block: int,
    gate: Tensor | None,
    _: str,
) -> None:
    op = "video_sparse_attn"
    check_qkv(op, BHSD, q, k, v)
    check_sizes(op, "q_variable_block_sizes", q_sizes)
    if check_blocks(op, q, k, sizes) != block or q.shape[2] != q_sizes.shape[0] * block:
        raise ValueError(
            f"{op}: {q.shape[2]} queries and {k.shape[2]} keys are not {q_sizes.shape[0]} and "
            f"{sizes.shape[0]} blocks of block_size {block}"
        )
    check_gpu_inputs(op, q, k, v, sizes, q_sizes)
    check_gate(op, "compress_attn_weight", gate, q, BHSD)


def _check_raster(
    q: Tensor, k: Tensor, v: Tensor, sparsity: float, tile: Triple, gate: Tensor | None, *_: Any
) -> None:
    op = "video_sparse_attn_3d"
    check_qkv(op, RASTER, q, k, v)
    check_gpu_inputs(op, q, k, v)
    grid = triple("the grid", q.shape[1:4])
    if k.shape[1:4] != q.shape[1:4]:
        raise ValueError(f"{op}: q and k must have one grid, not {grid} and {tuple(k.shape[1:4])}")
    sparsity_or_topk(op, sparsity, None)
    t, h, w = tile_counts(grid, tile)
    check_rows(op, q.shape[0] * q.shape[4], t * h * w * tile_volume(tile))
    check_gate(op, "gate", gate, q, RASTER)


def select_blocks(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, topk: int, prefix: int = 0
) -> tuple[Tensor, Choices]:
    """From the block means: the coarse output, and each query block's `topk` best key blocks.

    The first `prefix` blocks take no part in that. They see all, and all see them.
    """
    batch, heads, query_blocks, dim = q.shape
    key_blocks, tile = k.shape[2], kernels.COARSE_TILE
    topk, stride = min(topk, key_blocks - prefix), ceil_div(key_blocks, tile) * tile
    coarse = plan.empty(q.shape, torch.float32)
    ranks = plan.empty((batch * heads * query_blocks, stride), torch.int32)
    blocks = {"query_blocks": query_blocks, "key_blocks": key_blocks}
    ranking = {"ranks": ranks, "rank_stride": stride, **blocks}
    plan.launch(
        kernels.COARSE.variant(q.dtype, DIM=dim),
        batch * heads * ceil_div(query_blocks, tile),
        q=q,
        k=k,
        v=v,
        coarse=coarse,
        scale=math.log2(math.e) / dim**0.5,
        heads_per_key=heads // k.shape[1],
        **ranking,
    )
    length = key_blocks if prefix else topk
    lists, counts = (plan.empty((*q.shape[:3], *rest), torch.int32) for rest in ([length], []))
    listing = {"lists": lists, "counts": counts, "list_length": length, "prefix": prefix}
    plan.launch(kernels.TOP_BLOCKS.variant(), len(ranks), topk=topk, **listing, **ranking)
    return coarse, from_lists(lists, counts, key_blocks)


def _plan_tiled(plan: Plan, *args: Any) -> Tensor:
    q, k, v, sizes, q_sizes, topk, block, gate, precision = args
    if q.numel() == 0:
        return plan.empty(q.shape, q.dtype)
    q = plan.aligned(q)
    keys, *means = pool_keys(plan, k, v, sizes, precision)
    coarse, choices = select_blocks(
        plan, pool(plan, q, q_sizes, block, q.dtype), means[0], means[1], topk
    )
    out = plan.empty(q.shape, q.dtype)  # only now, so that it can take the scores' memory
    attend(plan, q, keys, out, choices, coarse=coarse, gate=gate)
    return out


def _plan_raster(plan: Plan, *args: Any) -> Tensor:
    q, k, v, sparsity, tile, gate, precision, topk = args
    if q.numel() == 0:
        return plan.empty(q.shape, q.dtype)
    layout = Layout(triple("the grid", q.shape[1:4]), tile)
    flat = [
        None if x is None else plan.reshape(x, len(x), -1, *x.shape[4:]) for x in (q, k, v, gate)
    ]
    topk = kept_tiles(layout.tiles, sparsity, topk)
    return plan_tokens(plan, flat, layout, precision, topk, 0, True, q.shape)


def plan_tokens(
    plan: Plan,
    tensors: Sequence[Any],  # Q, K, V and the gate or None
    layout: Layout,
    precision: str,
    topk: int,
    prefix: int,
    has_coarse: bool,
    shape: Sequence[int],  # of the result
) -> Tensor:
    """Video sparse attention on BSHD tensors, whose tokens a table sorts into blocks."""
    q, k, v, gate = (None if x is None else plan.aligned(x.transpose(1, 2)) for x in tensors)
    assert q is not None and k is not None and v is not None
    block, blocks = tile_volume(layout.tile), layout.tiles + layout.other_blocks
    look_up = partial(tiled_tokens, plan.device, layout)
    table = plan.made_by(look_up, [blocks * (block + 1)], torch.int32)
    tokens, sizes = table[:-blocks], table[-blocks:]
    keys, key_means, value_means = pool_keys(plan, k, v, sizes, precision, tokens)
    query_means = pool(plan, q, sizes, block, q.dtype, tokens)
    coarse, choices = select_blocks(plan, query_means, key_means, value_means, topk, prefix)
    out, term = plan.empty(shape, q.dtype), coarse if has_coarse else None
    rows = out.view(tensors[0].shape).transpose(1, 2)
    attend(plan, q, keys, rows, choices, coarse=term, gate=gate, tokens=tokens)
    return out


_tiled = register(
    "video_sparse_attn(Tensor q, Tensor k, Tensor v, Tensor variable_block_sizes, "
    "Tensor q_variable_block_sizes, SymInt topk, SymInt block_size, Tensor? gate, "
    "str precision='16bit') -> Tensor",
    check=_check_tiled,
    allocate=like_first,
    plan=_plan_tiled,
)
_raster = register(
    "video_sparse_attn_3d(Tensor q, Tensor k, Tensor v, float sparsity, SymInt[] tile_size, "
    "Tensor? gate, str precision='16bit', SymInt? topk=None) -> Tensor",
    check=_check_raster,
    allocate=like_first,
    plan=_plan_raster,
)
