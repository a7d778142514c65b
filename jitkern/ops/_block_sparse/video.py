"""Video sparse attention: attention between block means picks the blocks to attend to in full."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from jitkern._builtin import block_sparse as kernels
from jitkern.ops._block_sparse.choices import Choices, from_lists
from jitkern.ops._block_sparse.launch import (
    BHSD,
    Extras,
    attend,
    check_blocks,
    check_qkv,
    check_rows,
    check_sizes,
)
from jitkern.ops._block_sparse.pooling import pool
from jitkern.ops._block_sparse.tiles import VSA_TILE_SIZE, count_tiles, tile_volume, tiled_tokens
from jitkern.ops._shared.checks import (
    MAX_COUNT,
    RASTER,
    Triple,
    check_alike,
    check_gpu_inputs,
    check_tensor,
    triple,
    whole_number,
)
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
) -> Tensor:
    """Attention over each query block's `topk` best key blocks, plus the gated coarse attention.

    Tensors are BHSD, in padded tile order. `block_size` is a count of tokens or a tile's sides.
    """
    if isinstance(block_size, Sequence):
        t, h, w = triple("block_size", block_size)
        block_size = t * h * w
    block = whole_number("block_size", block_size, 1, MAX_COUNT)
    topk = whole_number("topk", topk, 0, 2**63 - 1)
    sizes = variable_block_sizes, q_variable_block_sizes
    return _tiled(q, k, v, *sizes, topk, block, compress_attn_weight)


def video_sparse_attn_3d(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    sparsity: float,
    tile_size: Sequence[int] = VSA_TILE_SIZE,
    gate: Tensor | None = None,
) -> Tensor:
    """`video_sparse_attn` on plain `[B, T, H, W, heads, D]` tensors.

    Of N tiles, each attends in full to ceil((1 - sparsity) * N), and to at least one.
    """
    return _raster(q, k, v, float(sparsity), triple("tile_size", tile_size), gate)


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
    q: Tensor, k: Tensor, v: Tensor, sparsity: float, tile: Triple, gate: Tensor | None
) -> None:
    op = "video_sparse_attn_3d"
    check_qkv(op, RASTER, q, k, v)
    check_gpu_inputs(op, q, k, v)
    grid = triple("the grid", q.shape[1:4])
    if k.shape[1:4] != q.shape[1:4]:
        raise ValueError(f"{op}: q and k must have one grid, not {grid} and {tuple(k.shape[1:4])}")
    if not 0 <= sparsity <= 1:
        raise ValueError(f"{op}: sparsity must be between 0 and 1, not {sparsity}")
    t, h, w = count_tiles(grid, tile)
    check_rows(op, q.shape[0] * q.shape[4], t * h * w * tile_volume(tile))
    _check_gate(op, "gate", gate, q, RASTER)


def select_blocks(q: Tensor, k: Tensor, v: Tensor, topk: int) -> tuple[Tensor, Choices]:
    """From the block means: the coarse output, and each query block's `topk` best key blocks."""
    batch, heads, query_blocks, dim = q.shape
    key_blocks, tile = k.shape[2], kernels.COARSE_TILE
    topk, stride = min(topk, key_blocks), -(-key_blocks // tile) * tile
    coarse = q.new_empty(q.shape, dtype=torch.float32)
    ranks = q.new_empty((batch * heads * query_blocks, stride), dtype=torch.int32)
    kernels.COARSE.variant(q.dtype, DIM=dim).launch(
        batch * heads * -(-query_blocks // tile),
        *(q, k, v, coarse, ranks),
        *(heads // k.shape[1], query_blocks, key_blocks, stride, math.log2(math.e) / dim**0.5),
    )
    lists = ranks.new_empty((batch, heads, query_blocks, topk))
    kernels.TOP_BLOCKS.variant().launch(
        len(ranks) if topk else 0, ranks, lists, key_blocks, stride, topk
    )
    return coarse, from_lists(lists, lists.new_full(lists.shape[:3], topk), key_blocks)


def _run_tiled(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sizes: Tensor,
    q_sizes: Tensor,
    topk: int,
    block: int,
    gate: Tensor | None,
) -> Tensor:
    if q.numel() == 0:
        return like_first(q)
    coarse, choices = select_blocks(
        pool(q, q_sizes, block, q.dtype),
        pool(k, sizes, block, q.dtype),
        pool(v, sizes, block, q.dtype),
        topk,
    )
    out = like_first(q)  # only now, so that it can take the memory that the scores had
    attend(q, k, v, out, choices, sizes, None, Extras(coarse=coarse, gate=gate))
    return out


def _heads_first(x: Tensor) -> Tensor:
    return x.flatten(1, 3).transpose(1, 2)


def _run_raster(
    q: Tensor, k: Tensor, v: Tensor, sparsity: float, tile: Triple, gate: Tensor | None
) -> Tensor:
    if q.numel() == 0:
        return like_first(q)
    tile = triple("tile_size", tile)
    tokens, sizes = tiled_tokens(q.device, triple("the grid", q.shape[1:4]), tile)
    block, topk = tile_volume(tile), max(math.ceil((1 - sparsity) * len(sizes)), 1)
    queries, k, v = _heads_first(q), _heads_first(k), _heads_first(v)
    # Each key is read many times, so pooling leaves copies in tile order. Queries stay in place.
    tiled_k, tiled_v = k.new_empty((2, *k.shape[:2], len(tokens), k.shape[3]))
    coarse, choices = select_blocks(
        pool(queries, sizes, block, q.dtype, tokens),
        pool(k, sizes, block, q.dtype, tokens, tiled_k),
        pool(v, sizes, block, q.dtype, tokens, tiled_v),
        topk,
    )
    out = like_first(q)
    extras = Extras(None, coarse, None if gate is None else _heads_first(gate), tokens)
    attend(queries, tiled_k, tiled_v, _heads_first(out), choices, sizes, None, extras)
    return out


_tiled = register(
    "video_sparse_attn(Tensor q, Tensor k, Tensor v, Tensor variable_block_sizes, "
    "Tensor q_variable_block_sizes, SymInt topk, SymInt block_size, Tensor? gate) -> Tensor",
    check=_check_tiled,
    allocate=like_first,
    run=_run_tiled,
)
_raster = register(
    "video_sparse_attn_3d(Tensor q, Tensor k, Tensor v, float sparsity, SymInt[] tile_size, "
    "Tensor? gate) -> Tensor",
    check=_check_raster,
    allocate=like_first,
    run=_run_raster,
)
