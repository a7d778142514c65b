"""Shapes the general kernels' tiles of queries and boxes of keys, for the least work.

A tile's halo is the keys that its queries see between them, and a kernel walks it a box at a time.
The number of boxes is a product over the axes, so each axis is surveyed on its own.
"""

import heapq
import itertools
import math
from collections import Counter
from functools import cache, lru_cache
from typing import NamedTuple

from jitkern._builtin.common import ceil_div
from jitkern._builtin.neighborhood import HOPPER_FEWER_KEYS, HOPPER_KEYS
from jitkern.ops._neighborhood.axis import Axes, Axis
from jitkern.ops._shared.checks import Triple

# Costs, as shares of the arithmetic on one full box.
_START_TILE, _START_BOX, _LOAD_BOX, _MASK_BOX = 1.5, 0.25, 0.15, 0.15

_TILES_SURVEYED = 12  # of each side, along each axis
_FINALISTS = 6  # the tiles with the smallest halos, to which boxes are fitted


class Shapes(NamedTuple):
    tile: Triple
    box: Triple


class _Survey(NamedTuple):
    """Tiles of one side along one axis."""

    side: int
    tiles: int
    # Shares of those tiles, by the length of the halo and the part of it that all queries see.
    halos: tuple[tuple[tuple[int, int, int], float], ...]
    mean_halo: float


_Tile = tuple[_Survey, ...]


class _Fit(NamedTuple):
    """Boxes of one side on those tiles' halos."""

    boxes: float  # for each tile
    unmasked: float
    least_side: int  # that needs no more boxes


@lru_cache(maxsize=256)
def hopper_shapes(axes: Axes, queries: int, additional: int) -> Shapes:
    """A tile of at most `queries`, and a box, each of any shape."""
    sizes = HOPPER_KEYS, HOPPER_FEWER_KEYS
    finalists = heapq.nsmallest(_FINALISTS, _tiles(axes, queries), key=_least_cost)
    return min(_with_box(axes, tile, rows, additional) for tile in finalists for rows in sizes)[1]


@lru_cache(maxsize=256)
def portable_shapes(axes: Axes, boxes: tuple[Triple, ...], queries: Triple | int) -> Shapes:
    """One of these boxes, and a tile with these sides, or of any shape with so many queries."""
    tiles = (
        _tiles(axes, queries) if isinstance(queries, int) else {tuple(map(_survey, axes, queries))}
    )
    choices = []
    for tile, box in itertools.product(tiles, boxes):
        count = math.prod(_fit(survey, side).boxes for survey, side in zip(tile, box, strict=True))
        choices.append(_priced(tile, box, count))
    return min(choices)[1]


def _tiles(axes: Axes, rows: int) -> set[_Tile]:
    return {tuple(map(_best_survey, axes, sides)) for sides in _fullest(axes, rows)}


def _priced(tile: _Tile, box: Triple, cost: float) -> tuple[float, Shapes]:
    """The cost of all tiles, given that of one's boxes, and the shapes."""
    t, h, w = tile
    shapes = Shapes((t.side, h.side, w.side), box)
    return t.tiles * h.tiles * w.tiles * (_START_TILE + cost), shapes


def _least_cost(tile: _Tile) -> tuple[float, Shapes]:
    return _priced(tile, (1, 1, 1), math.prod(survey.mean_halo for survey in tile) / HOPPER_KEYS)


def _with_box(axes: Axes, tile: _Tile, rows: int, additional: int) -> tuple[float, Shapes]:
    """The box that costs this tile least, in KV tiles of `rows`."""
    shapes = _fullest(axes, rows)
    t, h, w = (
        {side: _fit(survey, side) for side in set(sides)}
        for survey, sides in zip(tile, zip(*shapes, strict=True), strict=True)
    )

    def cost(boxes: float, keys: int) -> float:
        each = _START_BOX + _MASK_BOX + (rows + _LOAD_BOX * keys) / HOPPER_KEYS
        return each * (boxes + ceil_div(additional, keys))

    costs = []
    for a, b, c in shapes:
        boxes = t[a].boxes * h[b].boxes * w[c].boxes
        least = t[a].least_side, h[b].least_side, w[c].least_side
        costs.append((cost(boxes, math.prod(least)), least))
        if a * b * c == rows:  # only a full box can go without a mask
            unmasked = t[a].unmasked * h[b].unmasked * w[c].unmasked
            costs.append((cost(boxes, rows) - unmasked * _MASK_BOX, (a, b, c)))
    least_cost, box = min(costs)
    return _priced(tile, box, least_cost)


def _fullest(axes: Axes, rows: int) -> list[Triple]:
    return _fullest_shapes(rows, *(axis.line > 1 for axis in axes))


@cache
def _fullest_shapes(rows: int, *is_long: bool) -> list[Triple]:
    """The shapes of at most `rows` tokens that cannot grow along any of the long axes."""
    sides = sorted({rows // n for n in range(1, rows + 1)})
    return [
        (t, h, w)
        for t, h, w in itertools.product(*(sides if long else [1] for long in is_long))
        if (size := t * h * w) <= rows
        if all(size + size // n > rows for n in itertools.compress((t, h, w), is_long))
    ]


@lru_cache(maxsize=1024)
def _best_survey(axis: Axis, most: int) -> _Survey:
    """Of `most`, or of a shorter side that splits the line evenly or keeps step with the stride."""
    most = min(most, axis.line)
    in_step = max(n for n in range(1, most + 1) if n % axis.stride == 0 or axis.stride % n == 0)
    sides = {most, ceil_div(axis.line, ceil_div(axis.line, most)), in_step}
    return min((_survey(axis, side) for side in sides), key=lambda s: s.tiles * (s.mean_halo + 1))


def _survey(axis: Axis, side: int) -> _Survey:
    tiles = ceil_div(axis.line, side)
    count = min(tiles, _TILES_SURVEYED)
    halos: Counter[tuple[int, int, int]] = Counter()
    for i in range(count):
        # The second term keeps the samples from falling into step with the stride.
        first = (i * tiles // count + (i + tiles // count // 2) % (tiles // count)) * side
        low, high = axis.seen(first), axis.seen(min(first + side, axis.line) - 1)
        halos[high[1] - low[0], high[0] - low[0], low[1] - low[0]] += 1
    shares = tuple((halo, n / count) for halo, n in halos.items())
    return _Survey(side, axis.tiles(side), shares, sum(h[0] * n for h, n in shares))


def _fit(survey: _Survey, side: int) -> _Fit:
    boxes, unmasked, least_side = 0.0, 0.0, 1
    for (halo, common_first, common_end), share in survey.halos:
        count = ceil_div(halo, side)
        boxes += share * count
        unmasked += share * max(common_end // side - ceil_div(common_first, side), 0)
        least_side = max(least_side, ceil_div(halo, count))
    return _Fit(boxes, unmasked, least_side)
