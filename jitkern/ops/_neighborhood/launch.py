"""The implementations of neighbourhood attention: two Hopper kernels, and a portable one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitkern._builtin import neighborhood as kernels
from jitkern._builtin.common import RASTER_AXES, ceil_div
from jitkern._cuda.arguments import Array
from jitkern._declare.variant import Variant
from jitkern.ops._neighborhood.axis import Axes, Axis
from jitkern.ops._neighborhood.columns import (
    QUERY_TILE,
    column_schedule,
    fills_columns,
    suits_columns,
)
from jitkern.ops._neighborhood.shapes import Shapes, hopper_shapes, portable_shapes
from jitkern.ops._shared.checks import MAX_COUNT, Triple, require_positive
from jitkern.ops._shared.implementations import first_applicable, require
from jitkern.ops._shared.plan import Plan, base2_scale, optional, outer_strides, strides
from jitkern.ops._shared.tile_scheduler import planned_counter
from jitkern.ops._shared.tuning import bucket

_ENDLESS = 2**40  # a length at which borders do not count
_MANY_TOKENS, _MANY_HEADS = 4**9, 16


class Call(NamedTuple):
    """Q, K and V are `[B, T, H, W, heads, D]`, or `[B, rows, heads, D]` in fna3d's tiles."""

    q: Tensor
    k: Tensor
    v: Tensor
    axes: Axes
    out: Tensor
    scale: float | None = None
    more_k: Tensor | None = None
    more_v: Tensor | None = None
    lse: Tensor | None = None  # to fill

    @property
    def log2_scale(self) -> float:
        return base2_scale(self.scale, self.q.shape[-1])

    @property
    def is_tiled(self) -> bool:
        return self.q.dim() == 4

    @property
    def additional(self) -> int:
        return 0 if self.more_k is None else self.more_k.shape[1]


def attend(plan: Plan, call: Call) -> Tensor:
    """Plan the launch that fills `call.out`, and return that."""
    if call.out.numel():
        q, k, v = map(plan.aligned, call[:3])
        more = (x if x is not None and x.numel() else None for x in (call.more_k, call.more_v))
        more_k, more_v = (None if x is None else plan.aligned(x) for x in more)
        ranked = {"hopper_column": _in_columns, "hopper_general": _in_boxes, "portable": _portable}
        first_applicable(ranked, plan, call._replace(q=q, k=k, v=v, more_k=more_k, more_v=more_v))
    return call.out


def _with_fewest_axes(call: Call) -> Call:
    """Drop axes of length 1 and join those that are seen whole, so that tiles fit them better."""
    axes = [axis for axis in call.axes if axis.length > 1]
    tensors = [x.squeeze((1, 2, 3)) for x in (call.q, call.k, call.v)]
    for i in range(len(axes) - 1, 0, -1):
        outer, inner = axes[i - 1 : i + 1]
        is_flat = all(x.stride(i) == x.stride(i + 1) * inner.length for x in tensors)
        if is_flat and outer.is_whole and inner.is_whole:
            axes[i - 1 : i + 1] = [Axis(length := outer.length * inner.length, length)]
            tensors = [x.flatten(i, i + 1) for x in tensors]
    (q, k, v), three = on_three_axes(tensors, axes)
    return call._replace(q=q, k=k, v=v, axes=three)


def on_three_axes(tensors: Sequence[Tensor], axes: Sequence[Axis]) -> tuple[list[Tensor], Axes]:
    """With as many leading axes of length 1 as it takes."""
    missing = 3 - len(axes)
    t, h, w = [Axis()] * missing + list(axes)
    return [x[(slice(None), *[None] * missing)] for x in tensors], (t, h, w)


def _require_hopper_to_take(call: Call) -> None:
    require(call.q.dtype != torch.float32, "it takes bfloat16 or float16")
    require_positive(call.scale)


def _in_columns(plan: Plan, call: Call) -> None:
    q, k, v, (t, h, w) = call[:4]
    _require_hopper_to_take(call)
    if not call.is_tiled:
        # Another grid may need that kernel, and one grid's recording is to serve all.
        plan.require(_general_variant(q))
        is_plain = call.lse is None and call.more_k is None and k.shape == q.shape
        require(is_plain, "it has no lse (gradients need one), additional keys or grouped heads")
        is_faster = suits_columns(call.axes, q.shape[-1])
        require(is_faster, "it is faster only with heads of 64, on some plain 3D windows")
    batch, *_, heads, dim = q.shape
    grid, window = (t.length, h.length, w.length), (t.window, h.window, w.window)
    kv_tile, runs, tiles_per_run = column_schedule(
        batch, grid, heads, dim, window, plan.multiprocessors
    )
    kernel = kernels.HOPPER_TILED if call.is_tiled else kernels.HOPPER_RASTER
    variant = kernel.variant(q.dtype, kv_tile[:2], DIM=dim, SQUARE_PATCH=kv_tile.square)
    plan.require(variant)
    is_faster = call.is_tiled or fills_columns(call.axes, batch * heads, plan.multiprocessors)
    require(is_faster, "it is slower on a grid that is narrow or fills its tiles badly")
    args: dict[str, Any] = dict(zip(kernels.SIZES, (*grid, *window, heads), strict=True))
    if call.is_tiled:
        args |= strides(kernels.TILED_AXES, q=q, k=k, v=v) | {"k": k, "v": v}
    else:
        args |= strides(RASTER_AXES, q=q)
        for name, x in (("k", k), ("v", v)):
            args[name], (*_, args[f"{name}_head"]) = _mapped(plan, x)
    args |= {"scale": call.log2_scale, "tiles_per_run": tiles_per_run, "q": q, "out": call.out}
    _launch_persistent(plan, variant, runs, 1, args)


def _general_variant(q: Tensor) -> Variant:
    tile = kernels.HOPPER_TILES[dim := q.shape[-1]], kernels.HOPPER_KEYS
    return kernels.HOPPER_GENERAL.variant(q.dtype, tile, DIM=dim)


def _in_boxes(plan: Plan, call: Call) -> None:
    require(not call.is_tiled, "it does not read tiled tensors")
    _require_hopper_to_take(call)
    plan.require(variant := _general_variant(call.q))
    call = _with_fewest_axes(call)
    (q, k, v, axes), queries = call[:4], kernels.HOPPER_TILES[call.q.shape[-1]]
    dilations = axes[0].dilation, axes[1].dilation, axes[2].dilation
    # If even a contiguous tensor's lines lie too far apart for a map, no copy would help.
    span = _channel_span(call.out.view(q.shape), dilations)
    require(span <= MAX_COUNT, "the dilation is too wide for a tensor map")
    shapes = hopper_shapes(axes, queries, call.additional)
    args = _general_arguments(call, shapes)
    args |= {f"box_{name}": side for name, side in zip("thw", shapes.box, strict=True)}
    for name, x, box in (("q", q, shapes.tile), ("k", k, shapes.box), ("v", v, shapes.box)):
        args[name], steps = _mapped(plan, x, dilations, box)
        args |= {f"{name}_{a}": step for a, step in zip(RASTER_AXES[1:], steps, strict=True)}
    for name, more in (("k", call.more_k), ("v", call.more_v)):
        args[f"more_{name}"], args[f"more_{name}_head"] = args[name], 0  # a map cannot be null
        if more is not None:
            line = _mapped(plan, more[:, None, None], (1, 1, 1), (1, 1, math.prod(shapes.box)))
            args[f"more_{name}"], (*_, args[f"more_{name}_head"]) = line
    pipelines = kernels.HOPPER_BLOCK_QUERIES // queries
    _launch_persistent(plan, variant, _count_work_tiles(call, shapes), pipelines, args)


def _launch_persistent(
    plan: Plan, variant: Variant, work_tiles: int, workers_per_block: int, args: dict[str, Any]
) -> None:
    blocks = min(ceil_div(work_tiles, workers_per_block), plan.multiprocessors)
    counter = planned_counter(plan, work_tiles, blocks * workers_per_block)
    plan.launch(variant, blocks, work_tiles=work_tiles, counter=counter, **args)


def _portable(plan: Plan, call: Call) -> None:
    call = call if call.is_tiled else _with_fewest_axes(call)
    views, axes, is_tiled = {"q": call.q, "k": call.k, "v": call.v}, call.axes, call.is_tiled
    if is_tiled:  # which passes as a raster whose rows all lie along W
        views = {name: x[:, None, None] for name, x in views.items()}
    variant = _portable_variant(plan, call)
    t, h, w, queries = (int(variant.constants[x]) for x in ("BOX_T", "BOX_H", "BOX_W", "QUERIES"))
    shapes = portable_shapes(axes, ((t, h, w),), QUERY_TILE if is_tiled else queries)
    args = _general_arguments(call, shapes) | views | strides(RASTER_AXES, **views)
    for name, more in (("more_k", call.more_k), ("more_v", call.more_v)):
        steps = (0, 0, 0) if more is None else outer_strides(more)
        args |= {f"{name}_{a}": step for a, step in zip(kernels.TILED_AXES, steps, strict=True)}
        args[name] = more
    plan.launch(variant, _count_work_tiles(call, shapes), **args, **reciprocals(shapes.tile))


def _portable_variant(plan: Plan, call: Call) -> Variant:
    q, axes = call.q, call.axes
    if q.dtype == torch.float32:
        return kernels.PORTABLE_FP32.variant(q.dtype, DIM=q.shape[-1])
    kernel = kernels.PORTABLE_TILED if call.is_tiled else kernels.PORTABLE_RASTER
    default = kernel.variant(q.dtype, default_box(axes, call.is_tiled), DIM=q.shape[-1])
    return plan.choose(default, tuning_key(axes, len(q) * q.shape[-2]))


def reciprocals(tile: Triple) -> dict[str, int]:
    """By which the portable kernels divide."""
    return {
        "per_row": ceil_div(1 << 16, tile[2]),
        "per_frame": ceil_div(1 << 16, tile[1] * tile[2]),
    }


def default_box(axes: Axes, is_tiled: bool) -> Triple:
    """A box is a variant of the kernel. The grid has no say, so a recording serves every size."""
    t, h, w = (a._replace(length=_ENDLESS if a.window > 1 else 1, dilation=1) for a in axes)
    if is_tiled:
        return portable_shapes((t, h, w), kernels.TILED_BOXES, QUERY_TILE).box
    return portable_shapes((t, h, w), kernels.PORTABLE_BOXES, kernels.PORTABLE_ROWS).box


def tuning_key(axes: Axes, heads: int) -> tuple[object, ...]:
    """Tokens and heads count apart, since the grid alone decides whether halos stay in L2."""
    tokens = bucket(math.prod(axis.length for axis in axes), _MANY_TOKENS)
    window, stride = zip(*((_rounded(a.window), _rounded(a.stride)) for a in axes), strict=True)
    return "window", window, "stride", stride, "tokens", tokens, "heads", bucket(heads, _MANY_HEADS)


def _rounded(size: int) -> int:
    """Exact up to 32, where one key more changes how boxes fit, and then to three bits."""
    dropped = size.bit_length() - 3 if size > 32 else 0
    return size >> dropped << dropped


def _general_arguments(call: Call, shapes: Shapes) -> dict[str, Any]:
    heads = call.q.shape[-2]
    args = {"out": call.out, **optional(lse=call.lse)}
    args |= {"heads": heads, "heads_per_key": heads // call.k.shape[-2]}
    args |= {"additional": call.additional, "scale": call.log2_scale}
    return args | axis_arguments(call.axes, shapes.tile)


def axis_arguments(axes: Axes, tile: Triple) -> dict[str, int]:
    args: dict[str, int] = {}
    for name, axis, side in zip("thw", axes, tile, strict=True):
        values = zip(kernels.AXIS_FIELDS, (*axis, side, ceil_div(axis.line, side)), strict=True)
        args |= {f"{field}_{name}": int(value) for field, value in values}
    return args


def _count_work_tiles(call: Call, shapes: Shapes) -> int:
    tiles = math.prod(axis.tiles(side) for axis, side in zip(call.axes, shapes.tile, strict=True))
    return call.q.shape[0] * call.q.shape[-2] * tiles


def _channel_span(x: Tensor, dilations: Triple) -> int:
    _, t, h, w, head = outer_strides(x)
    lines = (dilations[0] - 1) * t + (dilations[1] - 1) * h + (dilations[2] - 1) * w
    return lines + (x.shape[-2] - 1) * head + x.shape[-1]


def _mapped(
    plan: Plan, x: Tensor, dilations: Triple = (1, 1, 1), box: Triple | None = None
) -> tuple[Array, list[int]]:
    """`x` for a tensor map of `[B, T, H, W, channels]` whose steps span the dilations.

    TMA takes only five axes, so the head and the line on each axis are offsets along the channels.
    The second result is their steps, for T, H, W and heads.
    """
    if (span := _channel_span(x, dilations)) > MAX_COUNT:
        return _mapped(plan, plan.copy(x), dilations, box)
    batch, *steps, head = outer_strides(x)
    lines = [ceil_div(n, d) for n, d in zip(x.shape[1:4], dilations, strict=True)]
    along = [step * d for step, d in zip(steps, dilations, strict=True)]
    own_box = (1, *box, min(x.shape[-1], 64)) if box else ()
    array = plan.array(x, (x.shape[0], *lines, span), (batch, *along, 1), own_box)
    return array, [*(step * (d > 1) for step, d in zip(steps, dilations, strict=True)), head]
