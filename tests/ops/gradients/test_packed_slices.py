"""Thin slices share a warpgroup in the Hopper backward kernel."""

import pytest
import torch

from jitkern.ops._block_sparse.choices import Bits
from jitkern.ops._block_sparse.links import pack_slices
from jitkern.ops._shared.plan import planned
from tests.support.block_sparse import make, real_rows
from tests.support.devices import hopper
from tests.support.gradients import check_blocks


@planned
def pack(plan, links, sizes, block):
    quarters, joint = pack_slices(plan, Bits(links, 0), sizes, block)
    return quarters, joint.words


def expected_quarters(sizes, per_block):
    def kind(quarter):
        size = sizes[quarter // 4]
        if max(size, sizes[quarter // 4 // per_block * per_block]) > 32:
            return 3
        return 2 if quarter % 4 * 16 >= size else int(size <= 16)

    return sorted(range(4 * len(sizes)), key=kind)


@hopper
@pytest.mark.parametrize(("slices", "block"), [(3, 64), (530, 128)])
def test_every_quarter_is_in_one_packed_slice_with_the_links_of_all_four(device, slices, block):
    sizes = torch.tensor([0, 1, 16, 17, 32, 33, 64])[torch.randint(7, (1, 2, slices))].int()
    links = torch.randint(-(2**31), 2**31, (1, 2, slices, 17), dtype=torch.int32)
    packed, joint = (x[0].cpu() for x in pack(links.to(device), sizes.to(device), block))
    for head, quarters in enumerate(packed):
        assert quarters.flatten().tolist() == expected_quarters(sizes[0, head], block // 64)
        has_rows = quarters % 4 * 16 < sizes[0, head, quarters // 4]
        a, b, c, d = (links[0, head, quarters // 4] * has_rows[..., None]).unbind(1)
        assert torch.equal(joint[head], a | b | c | d)


@hopper
@pytest.mark.parametrize("dim", [64, 128])
def test_slices_packed_together_keep_their_own_links(device, dim):
    """Each side packs two, three and four slices. An unlinked weight would overflow."""
    sizes = [16, 64, 30, 4, 17, 9, 32, 1, 64, 16, 12]
    q, k, v, block_map, sizes = make(device, sizes, rows=len(sizes), dim=dim, density=0.4)
    real, side = real_rows(sizes, 64), torch.arange(len(sizes), device=device) % 2 * 2 - 1
    block_map &= side[:, None] == side
    q[..., 0], k[..., 0] = side.repeat_interleave(64) * 512, -side.repeat_interleave(64)
    d_results = [torch.randn_like(q) * real[:, None], torch.zeros_like(q[..., 0]).float()]
    check_blocks(q, k, v, block_map, sizes, d_results=d_results)
