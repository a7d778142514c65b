"""How the autotuner runs the portable kernel: with a key's window, on a grid of its size."""

import math
from typing import Any

from torch import Tensor

from jitkern._builtin import neighborhood as kernels
from jitkern._declare.tuning.autotuner import Autotuner
from jitkern._declare.variant import Variant
from jitkern.ops._neighborhood.attention import KEY_TILE
from jitkern.ops._neighborhood.axis import Axes, Axis
from jitkern.ops._neighborhood.columns import QUERY_TILE, total_tiles
from jitkern.ops._neighborhood.launch import attend, default_box, tuning_key
from jitkern.ops._shared.checks import Triple
from jitkern.ops._shared.plan import Plan, planned
from jitkern.ops._shared.tuning import FULL_ROWS, example_generator, normal

_EXAMPLE_HEADS = 4
_DENSE = (1, 1, 1)
# Each window and stride, with its head sizes.
_LTX2 = [((11, 11, 11), _DENSE, [64]), ((3, 5, 5), _DENSE, [64]), ((3, 7, 7), _DENSE, [64])]
_TYPICAL = [
    *_LTX2,
    ((11, 11, 11), _DENSE, [128]),
    ((15, 15, 15), _DENSE, [64]),
    ((18, 24, 24), _DENSE, [128]),  # HunyuanVideo
    ((18, 24, 24), (16, 8, 8), [128]),
    ((1, 80, 80), _DENSE, [128]),  # FLUX
    ((1, 80, 80), (1, 16, 16), [128]),
    ((1, 7, 7), _DENSE, [32, 64]),
    ((1, 1, 2048), _DENSE, [128]),
]


@planned
def _run(plan: Plan, candidate: Variant, q: Tensor, k: Tensor, v: Tensor, *axes: Triple) -> Tensor:
    plan.force(candidate)
    attend(plan, (q, k, v), _axes(*axes), None, out=(out := plan.empty(q.shape, q.dtype)))
    return out


def _axes(grid: Triple, window: Triple, stride: Triple) -> Axes:
    t, h, w = map(Axis, grid, window, stride)
    return t, h, w


def _example(default: Variant, key: tuple[Any, ...]) -> list[object]:
    window, stride, rows = key[1::2]
    grid = [2 * size if size > 1 else 1 for size in window]
    long_axes = [axis for axis in range(3) if window[axis] > 1] or [2]
    while math.prod(grid) * _EXAMPLE_HEADS < rows:
        grid[min(reversed(long_axes), key=grid.__getitem__)] *= 2
    heads, shapes = max(round(2 * rows / math.prod(grid)), 1), [grid] * 3
    if default.constants["TILED"]:
        tiles = QUERY_TILE, KEY_TILE, KEY_TILE
        shapes = [[total_tiles(grid, tile) * math.prod(tile)] for tile in tiles]
    generator = example_generator()
    tensors = [normal(default, generator, 1, *shape, heads) for shape in shapes]
    return [*tensors, tuple(grid), window, stride]


def _typical(values: dict[str, Any]) -> list[tuple[object, ...]]:
    box, is_tiled = (values["BOX_T"], values["BOX_H"], values["BOX_W"]), values["TILED"]
    problems = _LTX2 if is_tiled else _TYPICAL
    each = [_axes(size, size, stride) for size, stride, dims in problems if values["DIM"] in dims]
    return [tuning_key(axes, FULL_ROWS) for axes in each if default_box(axes, is_tiled) == box]


Autotuner(kernels.PORTABLE_RASTER, _run, _example, _typical)
Autotuner(kernels.PORTABLE_TILED, _run, _example, _typical)
