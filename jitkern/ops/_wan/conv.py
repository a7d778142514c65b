"""The convolutions of Wan's VAE, on `[B, frames, height, width, channels]` and with no bias."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkern._builtin import wan_vae as kernels
from jitkern._builtin.common import ceil_div
from jitkern._declare.variant import Variant
from jitkern.ops._shared.checks import HALF_DTYPES, MAX_COUNT, check_gpu_inputs, check_tensor
from jitkern.ops._shared.implementations import first_applicable, require
from jitkern.ops._shared.plan import Plan
from jitkern.ops._shared.registration import register
from jitkern.ops._shared.tile_scheduler import planned_counter

_OP = "wan_vae_conv"


class _Conv(NamedTuple):
    x: Tensor
    weight: Tensor  # [outputs, depth, height, width, inputs]
    stride: Sequence[int]
    padding: int  # of height and width. Earlier frames are part of `x`.


def _out_shape(call: _Conv) -> tuple[int, ...]:
    pads = 0, call.padding, call.padding
    axes = zip(call.x.shape[1:4], call.weight.shape[1:4], call.stride, pads, strict=True)
    sizes = ((n + 2 * pad - taps) // step + 1 for n, taps, step, pad in axes)
    return len(call.x), *sizes, len(call.weight)


def _check(call: _Conv) -> None:
    x, weight = call[:2]
    check_gpu_inputs(_OP, x, weight)
    check_tensor(_OP, "the weight", weight, ("outputs", "T", "H", "W", "inputs"), [x.dtype])
    if x.dim() != 5 or x.shape[4] != weight.shape[4] or min(_out_shape(call)) < 1:
        shapes = f"{list(weight.shape)} does not fit an input of {list(x.shape)}"
        raise ValueError(f"{_OP}: with channels last, a weight of {shapes}")


def _allocate(call: _Conv) -> Tensor:
    return call.x.new_empty(_out_shape(call))


def _plan(plan: Plan, call: _Conv) -> Tensor:
    return first_applicable({"hopper": _hopper, "torch": _torch}, plan, call, op=_OP)


def _variant(dtype: torch.dtype, channels: int) -> Variant:
    """The widest of those that waste the fewest channels."""

    def cost(tile: dict[str, int]) -> tuple[int, int]:
        return -channels % tile["COLUMNS"], -tile["COLUMNS"]

    return kernels.HOPPER_CONV.variant(dtype, min(kernels.HOPPER_CONV.tiles.values(), key=cost))


def _hopper(plan: Plan, call: _Conv) -> Tensor:
    x, weight, stride, padding = call
    channels, depth, *taps, inputs = weight.shape
    require(x.dtype in HALF_DTYPES, "it takes bfloat16 or float16")
    is_plain = (*taps, *stride, padding) == (3, 3, 1, 1, 1, 1)
    require(is_plain, "it takes 3 x 3 pixels with no stride")
    require(channels % 8 == inputs % 8 == 0, "it takes channels in multiples of 8")
    variant = _variant(x.dtype, channels)
    batch, frames, height, width, _ = shape = _out_shape(call)
    columns, rows = (int(variant.constants[name]) for name in ("COLUMNS", "HALO_ROWS"))
    patches = ceil_div(height, rows - 2) * ceil_div(width, kernels.PATCH_WIDTH)
    tiles = batch * frames * patches * ceil_div(channels, columns)
    require(tiles <= MAX_COUNT, "it takes fewer than 2**31 work tiles")
    plan.require(variant)
    plan.launch(
        variant,
        workers := min(tiles, plan.multiprocessors),
        x=plan.aligned(x),
        weight=plan.aligned(weight).permute(1, 3, 2, 0, 4),
        out=(out := plan.empty(shape, x.dtype)),
        frames=frames,
        height=height,
        width=width,
        channels=channels,
        depth=depth,
        inputs=inputs,
        tiles=tiles,
        counter=planned_counter(plan, tiles, workers),
    )
    return out


def _torch(plan: Plan, call: _Conv) -> Tensor:
    work = partial(_in_torch, tuple(call.stride), call.padding)
    return plan.made_by(work, _out_shape(call), call.x.dtype, *map(plan.contiguous, call[:2]))


def _in_torch(stride: tuple[int, ...], padding: int, x: Tensor, weight: Tensor) -> Tensor:
    """cuDNN keeps the layout, so nothing is copied."""
    with torch.autocast("cuda", enabled=False):
        if weight.shape[1] == stride[0] == 1:
            images, filters = x.flatten(0, 1).movedim(-1, 1), weight[:, 0].movedim(-1, 1)
            out = F.conv2d(images, filters, None, stride[1:], padding).movedim(1, -1)
            return out.contiguous().view(*x.shape[:2], *out.shape[1:])
        out = F.conv3d(x.movedim(-1, 1), weight.movedim(-1, 1), None, stride, (0, padding, padding))
    return out.movedim(1, -1).contiguous()


conv = register(_OP, _Conv, _check, _allocate, _plan)
