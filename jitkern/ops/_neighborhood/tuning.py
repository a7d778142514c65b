"""How the autotuner runs the portable kernel: with a key's window, on a grid of its size."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from jitkern._builtin import neighborhood as kernels
from jitkern._declare.tuning.autotuner import Autotuner
from jitkern._declare.variant import Variant
from jitkern.ops._neighborhood.attention import KEY_TILE
from jitkern.ops._neighborhood.axis import Axes, Axis
from jitkern.ops._neighborhood.columns import QUERY_TILE, total_tiles
from jitkern.ops._neighborhood.launch import Call, attend, default_box, tuning_key
from jitkern.ops._shared.checks import Triple
from jitkern.ops._shared.plan import Plan, planned
from jitkern.ops._shared.tuning import example_generator, normal


class _Layer(NamedTuple):
    grid: Triple
    heads: int
    dim: int
    window: Triple
    stride: Triple = (1, 1, 1)


_LTX2 = [
    _Layer((31, 136, 192), 4, 64, (11, 11, 11)),
    _Layer((69, 64, 96), 8, 64, (3, 5, 5)),
    _Layer((18, 32, 48), 16, 64, (3, 7, 7)),
]
_HUNYUAN_VIDEO = _Layer((30, 48, 80), 24, 128, (18, 24, 24))
_FLUX = _Layer((1, 256, 256), 24, 128, (1, 80, 80))
_TYPICAL = [
    *_LTX2,
    *(_HUNYUAN_VIDEO, _HUNYUAN_VIDEO._replace(stride=(16, 8, 8))),
    *(_FLUX, _FLUX._replace(stride=(1, 16, 16))),
    _Layer((31, 68, 96), 4, 128, (11, 11, 11)),
    _Layer((31, 68, 96), 4, 64, (15, 15, 15)),
    *(_Layer((1, 256, 256), 8, dim, (1, 7, 7)) for dim in (32, 64)),
    _Layer((1, 1, 65536), 16, 128, (1, 1, 2048)),
]


@planned
def _run(plan: Plan, candidate: Variant, q: Tensor, k: Tensor, v: Tensor, *axes: Triple) -> Tensor:
    plan.force(candidate)
    return attend(plan, Call(q, k, v, _axes(*axes), plan.empty(q.shape, q.dtype)))


def _axes(grid: Triple, window: Triple, stride: Triple) -> Axes:
    t, h, w = map(Axis, grid, window, stride)
    return t, h, w


def _example(default: Variant, key: tuple[Any, ...]) -> list[object]:
    """A grid near the middle of the key's bucket, with fewer frames than rows, as videos have."""
    window, stride, tokens, heads = key[1::2]
    grid, long_axes = list(window), [axis for axis in (2, 1, 0) if window[axis] > 1] or [2]
    while math.prod(grid) < math.sqrt(2) * tokens:
        grid[min(long_axes, key=lambda axis: grid[axis] * (1 if axis else 2))] *= 2
    shapes = [grid] * 3
    if default.constants["TILED"]:
        tiles = QUERY_TILE, KEY_TILE, KEY_TILE
        shapes = [[total_tiles(grid, tile) * math.prod(tile)] for tile in tiles]
    generator = example_generator()
    tensors = [normal(default, generator, 1, *shape, heads) for shape in shapes]
    return [*tensors, tuple(grid), window, stride]


def _typical(values: dict[str, Any]) -> list[tuple[object, ...]]:
    box, is_tiled = (values["BOX_T"], values["BOX_H"], values["BOX_W"]), values["TILED"]
    layers = [one for one in (_LTX2 if is_tiled else _TYPICAL) if one.dim == values["DIM"]]
    each = [(_axes(one.grid, one.window, one.stride), one.heads) for one in layers]
    return [tuning_key(axes, heads) for axes, heads in each if default_box(axes, is_tiled) == box]


Autotuner(kernels.PORTABLE_RASTER, _run, _example, _typical)
Autotuner(kernels.PORTABLE_TILED, _run, _example, _typical)
