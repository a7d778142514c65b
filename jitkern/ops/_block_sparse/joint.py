"""Video sparse attention over one sequence of a video and other tokens, such as text and audio."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from jitkern.ops._block_sparse.keys import check_precision, parse_precision
from jitkern.ops._block_sparse.launch import check_qkv, check_rows
from jitkern.ops._block_sparse.stages import Video, register_video
from jitkern.ops._block_sparse.tiles import VSA_TILE_SIZE, Layout, tile_volume
from jitkern.ops._block_sparse.video import check_gate, kept_tiles, sparsity_or_topk
from jitkern.ops._shared import checks
from jitkern.ops._shared.checks import BSHD, MAX_COUNT, Triple

MAX_SEGMENTS = 1024

_OP = "joint_video_sparse_attn"


def joint_video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Sequence[int],
    before: Sequence[int] | int = (),
    after: Sequence[int] | int = (),
    sparsity: float | None = None,
    topk: int | None = None,
    tile_size: Sequence[int] = VSA_TILE_SIZE,
    gate: Tensor | None = None,
    precision: str = "16bit",
) -> Tensor:
    """`video_sparse_attn_3d` on `[B, tokens, heads, D]`, with other tokens around the video's.

    `before` and `after` are the lengths of their segments. They see every token, and every token
    sees them. With no `gate`, the coarse term is left out.
    """
    sides = checks.triple("grid", grid), checks.triple("tile_size", tile_size)
    segments = _lengths("before", before), _lengths("after", after)
    kept = sparsity_or_topk(_OP, sparsity, topk)
    return _joint(q, k, v, gate, *sides, *segments, *kept, parse_precision(precision))


def gated_coarse_term(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, layout: Layout) -> Tensor:
    return _coarse(q, k, v, gate, *layout, 0.0, None, "16bit")


def _lengths(name: str, lengths: Any) -> tuple[int, ...]:
    lengths = lengths if isinstance(lengths, Sequence) else [lengths]
    if len(lengths) > MAX_SEGMENTS:
        raise ValueError(f"{_OP}: {name} may have at most {MAX_SEGMENTS} segments")
    return tuple([checks.whole_number(f"each length in {name}", n, 0, MAX_COUNT) for n in lengths])


class _Joint(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor | None
    grid: Triple
    tile_size: Triple
    before: tuple[int, ...]
    after: tuple[int, ...]
    sparsity: float
    topk: int | None
    precision: str


def _layout(args: _Joint) -> Layout:
    return Layout(args.grid, args.tile_size, args.before, args.after)


def _check(args: _Joint) -> None:
    q, k, v, gate = args.q, args.k, args.v, args.gate
    check_qkv(_OP, BSHD, q, k, v)
    checks.check_gpu_inputs(_OP, q, k, v)
    check_gate(_OP, "gate", gate, q, BSHD)
    (t, h, w), tile, before, after = layout = _layout(args)
    if not q.shape[1] == k.shape[1] == (tokens := sum(before) + t * h * w + sum(after)):
        raise ValueError(
            f"{_OP}: the grid {(t, h, w)} with {list(before)} before and {list(after)} after has "
            f"{tokens} tokens, but q has {q.shape[1]} and k has {k.shape[1]}"
        )
    rows = (layout.tiles + layout.other_blocks) * tile_volume(tile)
    check_rows(_OP, q.shape[0] * q.shape[2], rows)
    check_precision(_OP, args.precision, q, k, v, gate)


def _describe(args: _Joint) -> Video:
    layout, has_coarse = _layout(args), args.gate is not None
    kept = partial(kept_tiles, layout, args.sparsity, args.topk)
    return Video(*args[:4], layout, kept, args.precision, has_coarse, layout.other_blocks)


def _describe_coarse(args: _Joint) -> Video:
    return Video(*args[:4], _layout(args), lambda: 0, args.precision)


_joint = register_video(_OP, _Joint, _check, _describe)
_coarse = register_video("gated_coarse_term", _Joint, _check, _describe_coarse)
