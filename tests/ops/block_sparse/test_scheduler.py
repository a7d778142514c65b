"""How the Hopper kernels pair query blocks, and pace or split work tiles, scaled down."""

import pytest
import torch

from jitkern import ops
from jitkern.ops._block_sparse import scheduler
from jitkern.ops._block_sparse.choices import from_map
from jitkern.ops._shared.plan import Plan, planned
from tests.support.block_sparse import check, make
from tests.support.devices import hopper
from tests.support.gradients import check_blocks


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(scheduler, "SPLIT_BYTES", 64 << 10)
    monkeypatch.setattr(scheduler, "WHOLE_BYTES", 64 << 10)
    monkeypatch.setattr(scheduler, "LEAST_SPLIT_KEYS", 64)
    monkeypatch.setattr(scheduler, "MOST_PARTIALS", 3)
    monkeypatch.setattr(scheduler, "LEAST_PAIRED", 2)
    monkeypatch.setattr(Plan, "multiprocessors", 2)


@planned
def survey(plan, block_map, k, sizes):
    args = scheduler.schedule(
        plan, from_map(plan, block_map), k, sizes, 64, block_map.shape[1], sums=4, reuse=1
    )
    return args["order"], plan.copy(args["split_votes"]), plan.copy(args["pace_votes"])


@hopper
@pytest.mark.parametrize("precision", ["16bit", "8bit"])
def test_work_in_splits_and_bands_beside_a_head_that_needs_none(device, precision):
    """Five work tiles a head, in bands of three. Some rows have nothing in a split, or at all."""
    sizes = [64, 64, 9, 64] * 24
    q, k, v, block_map, sizes = make(device, sizes, rows=9, heads=3, dim=64, density=0.06)
    block_map[0, 1, :, 3:], block_map[0, 0, 2], block_map[0, 2, 4, 8:] = False, False, False
    out, _ = check(q, k, v, block_map, sizes, precision=precision)
    alone = [x[:, 2:] for x in (q, k, v, block_map)]
    assert torch.equal(ops.block_sparse_attn(*alone, sizes, precision=precision)[0], out[:, 2:])


@hopper
def test_the_survey_pairs_rows_that_share_keys_and_cuts_only_scattered_heads(device):
    _, k, _, block_map, sizes = make(device, [64] * 64, rows=11, heads=2, dim=64, density=0)
    twins = [0, 1, 2, 3, 4, 5, 4, 2, 0, 3, 1]
    for row, twin in enumerate(twins):
        block_map[0, 0, row, twin::8] = block_map[0, 1, row, twin % 3] = True
    order, votes, _ = survey(block_map, k, sizes.int())
    for head in order[0]:
        assert sorted(head.tolist()) == list(range(12))
    pairs = sorted(order[0, 0].view(-1, 2).tolist())
    assert pairs == [[0, 8], [1, 10], [2, 7], [3, 9], [4, 6], [5, 11]]
    assert votes.tolist() == [8 * 11, 11]


@hopper
def test_even_rows_are_paced_unless_they_span_too_much(device, monkeypatch):
    """Heads 0 and 3 are paced. Between them, an uneven one and a wide one have splits."""
    monkeypatch.setattr(scheduler, "PACED_BYTES", 16 * 64 * 256)
    q, k, v, block_map, sizes = make(device, [64] * 32, rows=8, heads=4, dim=64, density=0)
    for row in range(8):
        block_map[0, :, row, row % 4 : 16 : 4] = True
        block_map[0, 2, row] = torch.arange(32) % 8 == row
    block_map[0, 1, 0, :8] = True
    _, split_votes, pace_votes = survey(block_map, k, sizes.int())
    assert pace_votes.tolist() == [5, 0, 0, 5]  # 4 of the 8 win
    assert split_votes.min() > 8
    check(q, k, v, block_map, sizes)


@hopper
def test_a_head_is_not_paced_if_a_quarter_of_it_is_uneven(device):
    _, k, _, block_map, sizes = make(device, [64] * 32, rows=170, heads=2, dim=64, density=1)
    block_map[0, 1, 129:, 16:] = False
    _, _, pace_votes = survey(block_map, k, sizes.int())
    assert pace_votes.tolist() == [98, 74]  # 85 of the 170 win


@hopper
def test_gradients_in_splits_and_bands(device):
    sizes = [64, 64, 9, 64] * 9
    q, k, v, block_map, sizes = make(device, sizes, rows=35, dim=64, density=0.03)
    block_map[0, 0, 2], block_map[0, 0, :, 5] = False, True
    check_blocks(q, k, v, block_map, sizes)
