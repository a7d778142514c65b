"""Routed attention: the strong blocks exactly, and every other block as one pooled key."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitkern._builtin.routed import BLOCK
from jitkern.ops._block_sparse.keys import parse_precision
from jitkern.ops._block_sparse.launch import check_qkv, check_rows
from jitkern.ops._block_sparse.tiles import Layout
from jitkern.ops._routed.blocks import Order
from jitkern.ops._routed.stages import Routed, attend_routed
from jitkern.ops._shared import checks
from jitkern.ops._shared.checks import BSHD, MAX_COUNT
from jitkern.ops._shared.plan import Plan
from jitkern.ops._shared.registration import like_first, register

MAX_RANGES = 1024

_OP = "routed_attention"


def routed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    threshold: float = 1.0,
    exact: Iterable[Sequence[int] | range] = (),
    scale: float | None = None,
    precision: str = "16bit",
    return_density: bool = False,
) -> Any:
    """Sol-Attn on `[B, tokens, heads, D]`, for checkpoints that were trained with dense attention.

    A block of 64 queries sees a block of keys exactly if their means score over `threshold`
    standard deviations, if they are neighbours, or if either touches an `exact` range of tokens,
    given as `(start, end)`. With `return_density`, the result is `(out, density)`: the share of
    the pairs of blocks that were exact, as a tensor.
    """
    scale, precision = None if scale is None else float(scale), parse_precision(precision)
    options = parse_threshold(threshold), _bounds(exact), (), scale, precision
    results = _routed(q, k, v, *options, bool(return_density))
    return tuple(results) if return_density else results[0]


def routed_video_attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, threshold: float, precision: str
) -> Tensor:
    """With the video's tokens in the order of its tiles, and all other tokens exact."""
    video = (sum(layout.before), *layout.grid, *layout.tile)
    others = math.prod(layout.grid), q.shape[1]
    return _routed(q, k, v, threshold, others, video, None, precision, False)[0]


def parse_threshold(threshold: float) -> float:
    if (value := float(threshold)) != value:
        raise ValueError(f"{_OP}: threshold must be a number of standard deviations, not nan")
    return math.copysign(math.inf, value) if abs(value) > 1e38 else value  # as fp32 holds it


def _bounds(exact: Any) -> tuple[int, ...]:
    """Each range's start and end, in turn."""
    bounds: list[int] = []
    for one in exact:
        pair = (one.start, one.stop) if isinstance(one, range) and one.step == 1 else one
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(
                f"{_OP}: exact is a list of (start, end) ranges, but holds {one!r:.80}"
            )
        if len(bounds) == 2 * MAX_RANGES:
            raise ValueError(f"{_OP}: exact may have at most {MAX_RANGES} ranges")
        start = checks.whole_number("the start of an exact range", pair[0], 0, MAX_COUNT)
        bounds += start, checks.whole_number("the end of an exact range", pair[1], start, MAX_COUNT)
    return tuple(bounds)


class _Arguments(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    threshold: float
    exact: tuple[int, ...]
    video: tuple[int, ...]  # as `Order` has it
    scale: float | None
    precision: str
    has_density: bool


def _check(args: _Arguments) -> None:
    q, k, v = args[:3]
    check_qkv(_OP, BSHD, q, k, v)
    checks.check_gpu_inputs(_OP, q, k, v)
    checks.check_scale(_OP, args.scale)
    for x in (q, k):
        check_rows(_OP, x.shape[0] * x.shape[2], x.shape[1] + BLOCK - 1)
    if args.exact and (end := max(args.exact)) > max(q.shape[1], k.shape[1]):
        raise ValueError(
            f"{_OP}: an exact range ends at {end}, past the last of {k.shape[1]} tokens"
        )
    if args.video and not args.video[0] + math.prod(args.video[1:4]) <= q.shape[1] == k.shape[1]:
        raise ValueError(f"{_OP}: the grid {args.video[1:4]} is larger than {q.shape[1]} tokens")


def _allocate(args: _Arguments) -> list[Tensor]:
    out = like_first(args.q)
    return [out, out.new_empty([], dtype=torch.float32)] if args.has_density else [out]


def _plan(plan: Plan, args: _Arguments) -> list[Tensor]:
    q, k, v = (plan.aligned(x.transpose(1, 2)) for x in args[:3])
    out = plan.empty(args.q.shape, q.dtype)
    if not (q.numel() and k.numel()):
        density = [plan.zero(plan.empty([], torch.float32))] if args.has_density else []
        return [plan.zero(out), *density]
    order = Order(q.shape[2], k.shape[2], args.exact, args.video)
    call = Routed(q, k, v, out.transpose(1, 2), args.threshold, args.scale, args.precision)
    counts = attend_routed(plan, call, order)
    if not args.has_density:
        return [out]
    pairs = counts.numel() * order.key_blocks
    return [
        out,
        plan.made_by(lambda x: (x.sum().double() / pairs).float(), [], torch.float32, counts),
    ]


_routed = register(_OP, _Arguments, _check, _allocate, _plan, autocasts=True)
