"""Plans neighbourhood attention's gradients: of Q, of K and V, and of the additional keys."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitkern._builtin.common import ceil_div
from jitkern._builtin.neighborhood import PORTABLE_ROWS, TILED_AXES
from jitkern._builtin.neighborhood_backward import BOX_TOKENS, FP32_ROWS, PORTABLE
from jitkern.ops._neighborhood.axis import Axis
from jitkern.ops._neighborhood.launch import axis_arguments, on_three_axes, reciprocals
from jitkern.ops._neighborhood.shapes import portable_shapes
from jitkern.ops._shared.gradients import for_each_head, sum_groups
from jitkern.ops._shared.plan import Plan, strides

_SIDES = [1 << log for log in range(BOX_TOKENS.bit_length())]
_BOXES = tuple(box for box in itertools.product(_SIDES, repeat=3) if math.prod(box) == BOX_TOKENS)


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
    q, k, v, d_out = (
        plan.aligned(plan.reshape(x, len(x), -1, *x.shape[-2:])) for x in (*qkv, d_out)
    )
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
    _launch(plan, (q, d_out, k, v), gradients[:1], axes, common)
    _launch(plan, (k, v, q, d_out), gradients[1:3], axes, common)
    if more:
        whole = Axis(q.shape[1], q.shape[1])
        _launch(plan, (*more, q, d_out), gradients[3:], [whole], common)
    return [sum_groups(plan, d, x, -2) for d, x in zip(gradients, inputs, strict=True)]


def _launch(
    plan: Plan,
    tensors: Sequence[Tensor],
    gradients: Sequence[Tensor],
    grid: Sequence[Axis],
    common: dict[str, Any],
) -> None:
    """Fill the gradients of the first two tensors' side."""
    views = dict(zip(("own_qk", "own_ov", "qk", "ov"), tensors, strict=True))
    (batch, tokens, _, dim), axes = tensors[0].shape, on_three_axes([], grid)[1]
    own_length = tokens // (axes[0].length * axes[1].length)
    rows = FP32_ROWS if tensors[0].dtype == torch.float32 else PORTABLE_ROWS
    variant = PORTABLE.variant(tensors[0].dtype, rows, DIM=dim, FOR_KEYS=len(gradients) == 2)
    own = axes[0], axes[1], axes[2]._replace(length=own_length)
    line = (1, 1, rows), (1, 1, BOX_TOKENS)  # for additional keys
    tile, box = portable_shapes(axes, _BOXES, rows) if own == axes else line
    tiles_w = ceil_div(own[2].line, tile[2])
    plan.launch(
        variant,
        batch * common["heads"] * math.prod(map(Axis.tiles, own, tile)),
        d_qk=gradients[0],
        d_v=gradients[-1],
        own_length=own_length,
        row_starts=sum(1 << slot for slot in range(0, BOX_TOKENS, box[2])),
        frame_starts=sum(1 << slot for slot in range(0, BOX_TOKENS, box[1] * box[2])),
        **{f"log_{name}": side.bit_length() - 1 for name, side in zip("thw", box, strict=True)},
        **axis_arguments(axes, tile) | {"tiles_w": tiles_w},
        **reciprocals(tile),
        **views,
        **strides(TILED_AXES, **views),
        **common,
    )
