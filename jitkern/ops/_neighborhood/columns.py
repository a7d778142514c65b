"""Chooses how the Hopper column kernel walks a grid. It takes a few numbers, at any size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jitkern._builtin.common import ceil_div
from jitkern._builtin.neighborhood import COLUMN_KV_TILES, Block, KvTile, column_block
from jitkern.ops._neighborhood.axis import Axes, Axis
from jitkern.ops._shared.checks import Triple, tile_counts

QUERY_TILE = (4, 4, 4)

_MOST_RUNS_PER_COLUMN = 32
_MOST_PADDED = 1.4  # of a grid's size, in whole tiles
_FEWEST_TAKEN = 8  # multiprocessors, by which Hopper's green contexts differ
_MOST_SLOWDOWN = 1.2  # on a shared GPU, against the time that its share explains


class Schedule(NamedTuple):
    kv_tile: KvTile
    runs: int
    tiles_per_run: int


def total_tiles(lengths: Sequence[int], sides: Sequence[int]) -> int:
    return math.prod(tile_counts(lengths, sides))


def suits_columns(axes: Axes, dim: int) -> bool:
    """Whether the column kernel is the faster one for this window, on a large grid."""
    t, h, w = (a.window if (a.stride, a.dilation, a.causal) == (1, 1, False) else 0 for a in axes)
    is_small = min(t, h, w) >= 3 and max(t, h, w) <= 7
    return dim == 64 and (is_small or (t >= 7 and {h, w} <= {10, 11}))


def fills_columns(axes: Axes, sequences: int, multiprocessors: int) -> bool:
    """Whether it is the faster one on this grid too, though its tiles and patches never shrink."""
    t, h, w = axes
    tiles = total_tiles((t.length, h.length, w.length), QUERY_TILE)
    if sequences * tiles <= multiprocessors:  # the host's time counts most, and it has less to do
        return True
    is_wide = h.length >= 2 * h.window and w.length >= 2 * w.window
    return is_wide and 64 * tiles <= _MOST_PADDED * t.length * h.length * w.length


def column_schedule(
    batch: int, grid: Triple, heads: int, dim: int, window: Triple, multiprocessors: int
) -> Schedule:
    patch = min(window[1] + 3, grid[1]), min(window[2] + 3, grid[2])
    per_frame = {
        kv: kv.width // kv.height if kv.square else total_tiles(patch, kv[:2])
        for kv in COLUMN_KV_TILES[dim]
        if not kv.square or kv.width >= max(patch)
    }
    kv_tile = min(per_frame, key=lambda kv: per_frame[kv] * column_block(kv, dim).kv_rows)
    block = column_block(kv_tile, dim)

    tiles = ceil_div(grid[0], 4)
    columns = batch * heads * total_tiles(grid[1:], (4, 4))
    fits = _frames_kept(grid[0], window[0], block) * per_frame[kv_tile] <= block.stages
    lengths = [min(tiles, block.consumers)]  # in so short a run no consumer has a second tile
    if fits:
        counts = range(1, min(tiles, _MOST_RUNS_PER_COLUMN) + 1)
        lengths += (ceil_div(tiles, count) for count in counts)

    def runs(length: int) -> int:
        return columns * ceil_div(tiles, length)

    def frames_streamed_by_a_block(length: int) -> int:
        return ceil_div(runs(length), multiprocessors) * min(4 * length + window[0] - 1, grid[0])

    # A few long runs leave a shared GPU idle at the end. Below a tile for each consumer, shorter
    # ones would cost too much on a free one.
    best = min(lengths, key=frames_streamed_by_a_block)
    shorter = (n for n in lengths if block.consumers <= n <= best)
    fair = (n for n in shorter if _shares_well(runs(n), multiprocessors))
    length = min(fair, key=frames_streamed_by_a_block, default=best)
    return Schedule(kv_tile, runs(length), length)


def _shares_well(runs: int, multiprocessors: int) -> bool:
    """Whether the one more wave that fewer multiprocessors may need adds little to their time."""
    waves = ceil_div(runs, multiprocessors)
    fewer = min(ceil_div(runs, waves) - 1, multiprocessors - _FEWEST_TAKEN)
    return (waves + 1) * fewer <= _MOST_SLOWDOWN * waves * multiprocessors


def _frames_kept(frames: int, window: int, block: Block) -> int:
    """The most frames that a consumer's tile shares with its next one, which the ring must hold.

    Windows slide inward at the borders, so the first or the last such pair shares the most.
    """
    last = (frames - 1) // 4 - block.consumers
    if last < 0:
        return 0
    seen = Axis(frames, window).seen
    return max(seen(4 * i + 3)[1] - seen(4 * (i + block.consumers))[0] for i in (0, last))
