import math
import random

import pytest
import torch

from jitkern._builtin.neighborhood import PORTABLE_BOXES
from jitkern.ops._neighborhood.axis import Axis
from jitkern.ops._neighborhood.launch import default_box
from jitkern.ops._neighborhood.shapes import hopper_shapes, portable_shapes
from tests.support.neighborhood import axis_mask, random_axis


def test_the_planner_knows_the_rule():
    rng = random.Random(0)
    for _ in range(300):
        axis = Axis(*random_axis(rng, 30))
        mask = axis_mask(*axis)[:: axis.dilation, :: axis.dilation]
        for query, row in enumerate(mask):
            assert torch.equal(row.nonzero()[:, 0], torch.arange(*axis.seen(query)))


def test_tiles_and_boxes_fit_their_buffers():
    rng = random.Random(0)
    for _ in range(100):
        axes = tuple(Axis(*random_axis(rng, rng.choice([1, 9, 300, 2**30]))) for _ in range(3))
        queries = rng.choice([64, 128])
        tile, box = hopper_shapes(axes, queries, rng.choice([0, 77]))
        assert 0 < math.prod(tile) <= queries and 0 < math.prod(box) <= 128
        assert 0 < math.prod(portable_shapes(axes, PORTABLE_BOXES, 64).tile) <= 64


@pytest.mark.parametrize(
    "axes",
    [
        (Axis(), Axis(), Axis(65536, 2048, 128)),
        (Axis(), Axis(256, 80, 16), Axis(256, 80, 16)),
        (Axis(30, 18, 16), Axis(48, 24, 8), Axis(80, 24, 8)),
    ],
)
def test_a_stride_that_suits_the_tiles_wastes_no_key(axes):
    tile, box = hopper_shapes(axes, 128, 0)
    assert math.prod(tile) == math.prod(box) == 128
    for axis, tile_side, box_side in zip(axes, tile, box, strict=True):
        assert axis.stride % tile_side == axis.window % box_side == 0


@pytest.mark.parametrize("window", [(1, 1, 40), (1, 7, 7), (3, 5, 5), (11, 11, 11), (5, 9, 20)])
def test_the_portable_variant_is_the_same_at_every_size(window):
    grids = [[size + extra for size in window] for extra in (1, 2, 5, 30, 1000)]
    axes = [tuple(map(Axis, grid, window)) for grid in grids]
    assert len({default_box(one, is_tiled=False) for one in axes}) == 1
