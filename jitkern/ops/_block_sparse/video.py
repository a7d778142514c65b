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
from jitkern.ops._block_sparse.tiles import VSA_TILE_SIZE, tile_volume, tiled_tokens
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
    sparsity: float,
    tile_size: Sequence[int] = VSA_TILE_SIZE,
    gate: Tensor | None = None,
    precision: str = "16bit",
) -> Tensor:
    """`video_sparse_attn` on plain `[B, T, H, W, heads, D]` tensors.

    Of N tiles, each attends in full to ceil((1 - sparsity) * N), and to at least one.
    """
    tile = triple("tile_size", tile_size)
    return _raster(q, k, v, float(sparsity), tile, gate, parse_precision(precision))


def _check_gate(op: str, name: str, gate: Tensor | None, q: Tensor, layout: Sequence[str]) -> None:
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
    _check_gate(op, "compress_attn_weight", gate, q, BHSD)


def _check_raster(
    q: Tensor, k: Tensor, v: Tensor, sparsity: float, tile: Triple, gate: Tensor | None, _: str
) -> None:
    op = "video_sparse_attn_3d"
    check_qkv(op, RASTER, q, k, v)
    check_gpu_inputs(op, q, k, v)
    grid = triple("the grid", q.shape[1:4])
    if k.shape[1:4] != q.shape[1:4]:
        raise ValueError(f"{op}: q and k must have one grid, not {grid} and {tuple(k.shape[1:4])}")
    if not 0 <= sparsity <= 1:
        raise ValueError(f"{op}: sparsity must be between 0 and 1, not {sparsity}")
    t, h, w = tile_counts(grid, tile)
    check_rows(op, q.shape[0] * q.shape[4], t * h * w * tile_volume(tile))
    _check_gate(op, "gate", gate, q, RASTER)


def select_blocks(plan: Plan, q: Tensor, k: Tensor, v: Tensor, topk: int) -> tuple[Tensor, Choices]:
    """From the block means: the coarse output, and each query block's `topk` best key blocks."""
    batch, heads, query_blocks, dim = q.shape
    key_blocks, tile = k.shape[2], kernels.COARSE_TILE
    topk, stride = min(topk, key_blocks), ceil_div(key_blocks, tile) * tile
    coarse = plan.empty(q.shape, torch.float32)
    ranks = plan.empty((batch * heads * query_blocks, stride), torch.int32)
    ranking = {"ranks": ranks, "key_blocks": key_blocks, "rank_stride": stride}
    plan.launch(
        kernels.COARSE.variant(q.dtype, DIM=dim),
        batch * heads * ceil_div(query_blocks, tile),
        q=q,
        k=k,
        v=v,
        coarse=coarse,
        scale=math.log2(math.e) / dim**0.5,
        heads_per_key=heads // k.shape[1],
        query_blocks=query_blocks,
        **ranking,
    )
    lists, top = plan.empty((*q.shape[:3], topk), torch.int32), kernels.TOP_BLOCKS.variant()
    plan.launch(top, len(ranks) if topk else 0, lists=lists, topk=topk, **ranking)
    return coarse, from_lists(lists, plan.full(q.shape[:3], topk), key_blocks)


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
    q, k, v, sparsity, tile, gate, precision = args

    def heads_first(x: Tensor) -> Tensor:
        return plan.aligned(plan.reshape(x, len(x), -1, *x.shape[4:]).transpose(1, 2))

    if q.numel() == 0:
        return plan.empty(q.shape, q.dtype)
    grid, block = triple("the grid", q.shape[1:4]), tile_volume(tile)
    blocks = math.prod(tile_counts(grid, tile))
    look_up = partial(tiled_tokens, plan.device, grid, tile)
    table = plan.made_by(look_up, [blocks * (block + 1)], torch.int32)
    tokens, sizes = table[:-blocks], table[-blocks:]
    queries, k, v = map(heads_first, (q, k, v))
    keys, key_means, value_means = pool_keys(plan, k, v, sizes, precision, tokens)
    query_means = pool(plan, queries, sizes, block, q.dtype, tokens)
    topk = max(math.ceil((1 - sparsity) * blocks), 1)
    coarse, choices = select_blocks(plan, query_means, key_means, value_means, topk)
    out, gate = plan.empty(q.shape, q.dtype), None if gate is None else heads_first(gate)
    attend(plan, queries, keys, heads_first(out), choices, coarse=coarse, gate=gate, tokens=tokens)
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
    "Tensor? gate, str precision='16bit') -> Tensor",
    check=_check_raster,
    allocate=like_first,
    plan=_plan_raster,
)
