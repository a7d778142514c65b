"""A plan that asks the ring to hold too much would hang the GPU, so plans are checked here."""

import itertools

import pytest

from jitkern._builtin.neighborhood import HOPPER_RASTER, column_block
from jitkern.ops._neighborhood.axis import Axis
from jitkern.ops._neighborhood.columns import column_schedule, fills_columns, suits_columns


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("side", [1, 5, 7, 9, 11, 13, 15, 21])
def test_what_a_group_keeps_between_its_tiles_fits_the_ring(dim, side):
    for window, extra in itertools.product(range(1, 24, 2), range(50)):
        frames = window + extra
        plan = column_schedule(1, (frames, 264, 64), 1, dim, (window, side, side), 132)
        block, (box_h, box_w, square) = column_block(plan.kv_tile, dim), plan.kv_tile
        assert not square or box_w >= side + 3
        kv_tiles = box_w // box_h if square else (-(-(side + 3) // 8)) ** 2
        starts = [max(0, min(t - window // 2, frames - window)) for t in range(frames)]
        halos = [range(starts[t], starts[t : t + 4][-1] + window) for t in range(0, frames, 4)]
        runs = [halos[i : i + plan.tiles_per_run] for i in range(0, len(halos), plan.tiles_per_run)]
        assert plan.runs == 66 * 16 * len(runs)
        for run in runs:
            for halo, following in zip(run, run[block.consumers :], strict=False):
                assert (halo.stop - following.start) * kv_tiles <= block.stages


@pytest.mark.parametrize(
    ("window", "box"), [((11, 11, 11), (7, 14)), ((3, 7, 7), (10, 10)), ((3, 5, 5), (8, 8))]
)
def test_the_ltx2_windows_get_their_own_boxes_and_whole_columns(window, box):
    plan = column_schedule(1, (31, 136, 192), 4, 64, window, 132)
    assert (plan.kv_tile, plan.tiles_per_run) == ((*box, True), 8)


def test_a_raster_has_a_variant_for_every_window_that_suits_columns():
    for window, extra in itertools.product(itertools.product(range(1, 14), repeat=3), (0, 1, 9)):
        grid = [size + extra for size in window]
        if suits_columns(tuple(map(Axis, grid, window)), 64):
            kv_tile = column_schedule(1, grid, 1, 64, window, 132).kv_tile
            assert HOPPER_RASTER.variant("bf16", kv_tile[:2], SQUARE_PATCH=kv_tile.square)


def test_the_grid_decides_between_the_kernels():
    def takes_columns(grid, window):
        return fills_columns(tuple(map(Axis, grid, window)), 16, 132)

    assert takes_columns((31, 136, 192), (11, 11, 11)) and takes_columns((18, 32, 48), (3, 7, 7))
    assert not takes_columns((13, 33, 33), (5, 5, 5)), "mostly padding"
    assert not takes_columns((32, 12, 12), (11, 11, 11)), "patches larger than the frames"


@pytest.mark.parametrize(
    ("grid", "heads", "side"),
    [((121, 32, 32), 4, 11), ((200, 16, 16), 8, 5), ((31, 48, 44), 2, 11)],
)
def test_long_runs_are_cut_until_fewer_multiprocessors_can_share_them(grid, heads, side):
    runs = column_schedule(1, grid, heads, 64, (side,) * 3, 132).runs
    assert max(-(-runs // n) * n for n in range(8, 125)) <= 1.2 * -(-runs // 132) * 132


def test_few_columns_are_cut_into_runs_to_fill_the_device():
    assert column_schedule(1, (400, 8, 8), 1, 64, (3, 3, 3), 132).runs >= 100
