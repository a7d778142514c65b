"""Plans the backward pass of neighbourhood attention: for Q, for K and V, and for additional ones."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitkern._builtin.common import RASTER_AXES, ceil_div
from jitkern._builtin.neighborhood import PORTABLE_ROWS, TILED_AXES
from jitkern._builtin.neighborhood_backward import PORTABLE
from jitkern.ops._neighborhood.axis import Axes, Axis
from jitkern.ops._neighborhood.launch import axis_arguments, on_three_axes, reciprocals
from jitkern.ops._neighborhood.shapes import Shapes, portable_shapes
from jitkern.ops._shared.checks import Triple
from jitkern.ops._shared.gradients import for_each_head, sum_groups
from jitkern.ops._shared.plan import Plan, strides


def attend_backward(
    plan: Plan,
    given: Sequence[Tensor],
    qkv: Sequence[Tensor],
    more: Sequence[Tensor],  # the additional keys and values, or nothing
    axes: Sequence[Axis],
    scale: float | None,
) -> list[Tensor]:
    """The gradients of `qkv` and `more`, from those of the output and the lse, and those two."""
    d_out, d_lse, out, lse = given
    heads, dim = d_out.shape[-2:]
    inputs = [*qkv, *more]
    gradients = [for_each_head(plan, x, heads, -2) for x in inputs]
    (q, k, v, d_out), three = on_three_axes([*map(plan.aligned, (*qkv, d_out))], axes)
    more = [plan.aligned(x) for x in more if x.numel()]
    common = {
        "out": plan.aligned(plan.contiguous(out)),
        "lse": plan.contiguous(lse),
        "d_lse": plan.contiguous(d_lse),
        "delta": plan.empty(lse.shape, torch.float32),
        "heads": heads,
        "heads_per_key": heads // k.shape[-2],
        "scale": dim**-0.5 if scale is None else scale,
        "additional": more[0].shape[1] if more else 0,
        **dict(zip(("more_k", "more_v"), more or (None, None), strict=True)),
        **strides(TILED_AXES, **dict(zip(("more_k", "more_v"), more or (k, v), strict=True))),
    }
    _launch(plan, (q, d_out, k, v), gradients[:1], three, common)
    _launch(plan, (k, v, q, d_out), gradients[1:3], three, common)
    if more:
        lines = [*more, *(plan.reshape(x, len(x), -1, heads, dim) for x in (q, d_out))]
        whole = Axis(length := lines[-1].shape[1], length)
        tensors, three = on_three_axes(lines, [whole])
        _launch(plan, tensors, gradients[3:], three, common)
    return [sum_groups(plan, d, x, -2) for d, x in zip(gradients, inputs, strict=True)]


def _launch(
    plan: Plan,
    tensors: Sequence[Tensor],
    gradients: Sequence[Tensor],
    axes: Axes,
    common: dict[str, Any],
) -> None:
    """Fill the gradients of the first two tensors' side."""
    views = dict(zip(("own_qk", "own_ov", "qk", "ov"), tensors, strict=True))
    batch, _, _, own_length, _, dim = tensors[0].shape
    variant = PORTABLE.variant(tensors[0].dtype, DIM=dim, FOR_KEYS=len(gradients) == 2)
    step = int(variant.constants["STEP"])
    shapes = portable_shapes(axes, _boxes(step), PORTABLE_ROWS)
    own = axes[0], axes[1], axes[2]._replace(length=own_length)
    if own != axes:
        shapes = Shapes((1, 1, PORTABLE_ROWS), (1, 1, step))
    (tile, box), tiles_w = shapes, ceil_div(own[2].line, shapes.tile[2])
    plan.launch(
        variant,
        batch * common["heads"] * math.prod(map(Axis.tiles, own, tile)),
        d_qk=gradients[0],
        d_v=gradients[-1],
        own_length=own_length,
        row_starts=sum(1 << slot for slot in range(0, step, box[2])),
        frame_starts=sum(1 << slot for slot in range(0, step, box[1] * box[2])),
        **{f"log_{name}": side.bit_length() - 1 for name, side in zip("thw", box, strict=True)},
        **axis_arguments(axes, tile) | {"tiles_w": tiles_w},
        **reciprocals(tile),
        **views,
        **strides(RASTER_AXES, **views),
        **common,
    )


def _boxes(tokens: int) -> tuple[Triple, ...]:
    sides = [1 << log for log in range(tokens.bit_length())]
    return tuple((t, h, w) for t, h, w in itertools.product(sides, repeat=3) if t * h * w == tokens)
