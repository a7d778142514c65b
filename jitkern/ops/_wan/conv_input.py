"""Makes a convolution's input in Wan's VAE, from the last one's output. Channels come last."""

import math
from typing import NamedTuple

from torch import Tensor

from jitkern._builtin import wan_vae as kernels
from jitkern._builtin.common import ceil_div
from jitkern.ops._shared.checks import MAX_COUNT, check_gpu_inputs
from jitkern.ops._shared.plan import Plan, optional
from jitkern.ops._shared.registration import register

_OP = "wan_vae_conv_input"

Results = tuple[Tensor, Tensor, Tensor]  # the sum, the input, and the next call's `earlier`


class Steps(NamedTuple):
    """In the order in which they apply."""

    x: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    has_total: bool = False  # whether the sum of those three is a result too
    gamma: Tensor | None = None  # of an RMS norm
    has_silu: bool = False
    split: int = 1  # the frames that lie side by side in the channels of one
    zoom: int = 0  # how often each pixel is doubled, both across and down
    border: int = 0  # zeros to the right and below
    history: int = 0  # the frames that are put in front
    earlier: Tensor | None = None  # those frames, or else zeros


def _shapes(steps: Steps) -> list[tuple[int, ...]]:
    batch, frames, *sides, channels = steps.x.shape
    frame = *(n * 2**steps.zoom + steps.border for n in sides), channels // steps.split
    total = tuple(steps.x.shape) if steps.has_total else (0,)
    lengths = steps.history + frames * steps.split, steps.history
    return [total, *((batch, length, *frame) for length in lengths)]


def _check(steps: Steps) -> None:
    x = steps.x
    check_gpu_inputs(_OP, *(one for one in steps if isinstance(one, Tensor)))
    if (
        x.dim() != 5
        or x.shape[4] % (8 * steps.split)
        or x.shape[4] > steps.split * kernels.WIDTHS[-1]
    ):
        raise ValueError(f"{_OP} takes up to 1024 channels, in multiples of 8, not {list(x.shape)}")
    kept = _shapes(steps)[2]
    if math.prod(kept[2:]) * steps.split > MAX_COUNT:
        raise ValueError(f"{_OP} takes frames of under 2**31 elements; call enable_tiling()")
    wanted = {"bias": x.shape[4:], "residual": x.shape, "gamma": kept[4:], "earlier": kept}
    for name, shape in wanted.items():
        if (one := getattr(steps, name)) is not None and (one.shape, one.dtype) != (shape, x.dtype):
            found = f"{list(one.shape)} {one.dtype}"
            raise ValueError(f"{_OP}: {name} must be {list(shape)} {x.dtype}, not {found}")


def _allocate(steps: Steps) -> Results:
    total, out, latest = map(steps.x.new_empty, _shapes(steps))
    return total, out, latest


def _plan(plan: Plan, steps: Steps) -> Results:
    dtype, (_, frames, height, width, _) = steps.x.dtype, steps.x.shape
    total, out, latest = (plan.empty(shape, dtype) for shape in _shapes(steps))
    batch, out_frames, out_height, out_width, channels = out.shape
    tile = next(one for one in kernels.CONV_INPUT.tiles.values() if one["WIDTH"] >= channels)

    def dense(x: Tensor | None) -> Tensor | None:
        return None if x is None else plan.aligned(plan.contiguous(x))

    names = "bias", "residual", "gamma", "earlier"
    plan.launch(
        kernels.CONV_INPUT.variant(dtype, tile),
        batch * out_frames * ceil_div(out_height * out_width, tile["PIXELS"]),
        x=dense(steps.x),
        **optional(**{name: dense(getattr(steps, name)) for name in names}),
        **optional(total=total if steps.has_total else None),
        out=out,
        latest=latest,
        has_silu=int(steps.has_silu),
        frames=frames,
        height=height,
        width=width,
        channels=channels,
        history=steps.history,
        split=steps.split,
        zoom=steps.zoom,
        out_pixels=out_height * out_width,
        out_width=out_width,
    )
    return total, out, latest


conv_input = register(_OP, Steps, _check, _allocate, _plan)
