"""Video sparse attention: attention between block means picks the blocks to attend to in full."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from jitkern.ops._block_sparse.keys import check_precision, parse_precision
from jitkern.ops._block_sparse.launch import check_blocks, check_qkv, check_rows, check_sizes
from jitkern.ops._block_sparse.stages import Video, register_video
from jitkern.ops._block_sparse.tiles import VSA_TILE_SIZE, Layout, tile_volume
from jitkern.ops._shared import checks
from jitkern.ops._shared.checks import BHSD, BSHD, MAX_COUNT, RASTER, Triple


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
        t, h, w = checks.triple("block_size", block_size)
        block_size = t * h * w
    block = checks.whole_number("block_size", block_size, 1, MAX_COUNT)
    topk = checks.whole_number("topk", topk, 0, 2**63 - 1)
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
    tile = checks.triple("tile_size", tile_size)
    return _raster(q, k, v, sparsity, tile, gate, parse_precision(precision), topk)


def sparsity_or_topk(op: str, sparsity: float | None, topk: int | None) -> tuple[float, int | None]:
    if (sparsity is None) == (topk is None):
        raise TypeError(f"{op} takes either sparsity or topk")
    if sparsity is None:
        return 0.0, checks.whole_number("topk", topk, 0, 2**63 - 1)
    if not 0 <= (share := float(sparsity)) <= 1:
        raise ValueError(f"{op}: sparsity must be between 0 and 1, not {share}")
    return share, None


def topk_for(sparsity: float, tiles: float) -> int:
    return max(math.ceil((1 - sparsity) * tiles), 1)


def kept_tiles(layout: Layout, sparsity: float, topk: int | None) -> int:
    return topk_for(sparsity, layout.tiles) if topk is None else topk


def check_gate(op: str, name: str, gate: Tensor | None, q: Tensor, layout: Sequence[str]) -> None:
    if gate is not None:
        checks.check_tensor(op, name, gate, layout, [q.dtype])
        checks.check_alike(op, f"q and {name}", q, gate)
        checks.check_gpu_inputs(op, q, gate)


class _Tiled(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    variable_block_sizes: Tensor
    q_variable_block_sizes: Tensor
    topk: int
    block_size: int
    gate: Tensor | None
    precision: str = "16bit"


class _AsFastVideo(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    variable_block_sizes: Tensor
    q_variable_block_sizes: Tensor
    topk: int
    block_size: int
    gate: Tensor | None
    is_bshd: bool


def _check_tiled(args: _Tiled) -> None:
    _check_padded(args, BHSD)
    check_precision("video_sparse_attn", args.precision, *args[:3], args.gate)


def _check_as_fastvideo(args: _AsFastVideo) -> None:
    _check_padded(args, BSHD if args.is_bshd else BHSD)


def _check_padded(args: _Tiled | _AsFastVideo, layout: tuple[str, ...]) -> None:
    op, (q, k, v, sizes, q_sizes, _, block, gate, _) = "video_sparse_attn", args
    check_qkv(op, layout, q, k, v)
    check_gate(op, "compress_attn_weight", gate, q, layout)
    check_sizes(op, "q_variable_block_sizes", q_sizes)
    if layout == BSHD:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    if check_blocks(op, q, k, sizes) != block or q.shape[2] != q_sizes.shape[0] * block:
        raise ValueError(
            f"{op}: {q.shape[2]} queries and {k.shape[2]} keys are not {q_sizes.shape[0]} and "
            f"{sizes.shape[0]} blocks of block_size {block}"
        )
    checks.check_gpu_inputs(op, q, k, v, sizes, q_sizes)


class _Raster(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sparsity: float
    tile_size: Triple
    gate: Tensor | None
    precision: str = "16bit"
    topk: int | None = None


def _check_raster(args: _Raster) -> None:
    op, (q, k, v, sparsity, tile, gate, precision, _) = "video_sparse_attn_3d", args
    check_qkv(op, RASTER, q, k, v)
    checks.check_gpu_inputs(op, q, k, v)
    grid = checks.triple("the grid", q.shape[1:4])
    if k.shape[1:4] != q.shape[1:4]:
        raise ValueError(f"{op}: q and k must have one grid, not {grid} and {tuple(k.shape[1:4])}")
    sparsity_or_topk(op, sparsity, None)
    t, h, w = checks.tile_counts(grid, tile)
    check_rows(op, q.shape[0] * q.shape[4], t * h * w * tile_volume(tile))
    check_gate(op, "gate", gate, q, RASTER)
    check_precision(op, precision, q, k, v, gate)


def _describe_tiled(args: _Tiled) -> Video:
    q, k, v, sizes, q_sizes, topk, _, gate, precision = args
    return Video(q, k, v, gate, (q_sizes, sizes), lambda: topk, precision)


def _describe_as_fastvideo(args: _AsFastVideo) -> Video:
    return _describe_tiled(_Tiled(*args[:8]))._replace(is_bshd=args.is_bshd, as_fastvideo=True)


def _describe_raster(args: _Raster) -> Video:
    q, k, v, sparsity, tile, gate, precision, topk = args
    layout = Layout((q.shape[1], q.shape[2], q.shape[3]), tile)
    return Video(q, k, v, gate, layout, partial(kept_tiles, layout, sparsity, topk), precision)


_tiled = register_video("video_sparse_attn", _Tiled, _check_tiled, _describe_tiled)
as_fastvideo = register_video(
    "video_sparse_attn_as_fastvideo", _AsFastVideo, _check_as_fastvideo, _describe_as_fastvideo
)
_raster = register_video("video_sparse_attn_3d", _Raster, _check_raster, _describe_raster)
