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
_FEW_CHANNELS = 32
_OVERHEAD = 0.2  # of a work tile, in the time of one consumer's share


class _Conv(NamedTuple):
    x: Tensor
    weight: Tensor  # [outputs, depth, height, width, inputs]
    stride: Sequence[int]
    padding: int  # of height and width. Earlier frames are part of `x`.
    allows_tf32: bool  # as cuDNN is told, which reads its own setting


def _out_shape(call: _Conv) -> tuple[int, ...]:
    pads = 0, call.padding, call.padding
    axes = zip(call.x.shape[1:4], call.weight.shape[1:4], call.stride, pads, strict=True)
    sizes = ((n + 2 * pad - taps) // step + 1 for n, taps, step, pad in axes)
    return len(call.x), *sizes, len(call.weight)


def _check(call: _Conv) -> None:
    x, weight = call[:2]
    check_gpu_inputs(_OP, x, weight)
    check_tensor(_OP, "x", x, ("batch", "T", "H", "W", "inputs"), (*HALF_DTYPES, torch.float32))
    check_tensor(_OP, "the weight", weight, ("outputs", "T", "H", "W", "inputs"), [x.dtype])
    if x.shape[4] != weight.shape[4] or min(_out_shape(call)) < 1:
        shapes = f"{list(weight.shape)} does not fit an input of {list(x.shape)}"
        raise ValueError(f"{_OP}: with channels last, a weight of {shapes}")


def _allocate(call: _Conv) -> Tensor:
    return call.x.new_empty(_out_shape(call))


def _plan(plan: Plan, call: _Conv) -> Tensor:
    # Another size of video may take another variant, and must not be a miss.
    plan.record({"op": kernels.OP, "dtype": _name(call.x.dtype)})
    return first_applicable({"hopper": _hopper, "torch": _torch}, plan, call, op=_OP)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _tiles(variant: Variant, shape: Sequence[int]) -> int:
    batch, frames, height, width, channels = shape
    columns, halo = (int(variant.constants[name]) for name in ("COLUMNS", "HALO_ROWS"))
    patches = ceil_div(height, halo - 2) * ceil_div(width, kernels.PATCH_WIDTH)
    return batch * frames * patches * ceil_div(channels, columns)


def _fastest(plan: Plan, dtype: torch.dtype, shape: Sequence[int]) -> Variant:
    """Of those that waste no channels. The narrowest is only for the last layer's few."""

    def fits(variant: Variant) -> bool:
        columns, channels = int(variant.constants["COLUMNS"]), shape[4]
        return channels <= columns if columns == _FEW_CHANNELS else channels % columns == 0

    def cost(variant: Variant) -> float:
        columns, consumers = (int(variant.constants[name]) for name in ("COLUMNS", "CONSUMERS"))
        waves = ceil_div(_tiles(variant, shape), plan.multiprocessors)
        return waves * columns * (consumers + _OVERHEAD)

    found = [x for x in kernels.HOPPER_CONV.variants() if x.dtype == _name(dtype) and fits(x)]
    require(found, "cuDNN is as fast with this many channels")
    return min(found, key=cost)


def _as_tf32(weight: Tensor) -> Tensor:
    """Rounded to 11 bits by Veltkamp's splitting. The tensor cores would cut the rest off."""
    scaled = weight * (2**13 + 1)
    return scaled.sub_(scaled - weight).contiguous()


def _hopper(plan: Plan, call: _Conv) -> Tensor:
    x, weight, stride, padding, allows_tf32 = call
    channels, depth, *taps, inputs = weight.shape
    require(x.dtype in HALF_DTYPES or allows_tf32, "TF32 is turned off")
    is_plain = (*taps, *stride, padding) == (3, 3, 1, 1, 1, 1)
    require(is_plain, "it takes 3 x 3 pixels with no stride")
    require(channels % 8 == inputs % 8 == 0, "it takes channels in multiples of 8")
    _, frames, height, width, _ = shape = _out_shape(call)
    variant = _fastest(plan, x.dtype, shape)
    require((tiles := _tiles(variant, shape)) <= MAX_COUNT, "it takes under 2**31 work tiles")
    plan.require(variant)
    if x.dtype == torch.float32:
        weight = plan.made_by(_as_tf32, weight.shape, x.dtype, weight)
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
