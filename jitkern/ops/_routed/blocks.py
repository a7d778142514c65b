"""Routed attention's blocks: runs of 64 tokens, in their own order or in that of tiles."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from jitkern._builtin.common import ceil_div
from jitkern._builtin.routed import BLOCK
from jitkern._cuda.device_cache import device_cache
from jitkern.ops._block_sparse.tiles import build_vsa_metadata
from jitkern.ops._shared.plan import Plan


class Order(NamedTuple):
    queries: int
    keys: int
    exact: tuple[int, ...]  # each range's start and end, as places in this order
    video: tuple[int, ...]  # its first token, its grid and its tile; or nothing

    @property
    def query_blocks(self) -> int:
        return ceil_div(self.queries, BLOCK)

    @property
    def key_blocks(self) -> int:
        return ceil_div(self.keys, BLOCK)


class Blocks(NamedTuple):
    """int32 tables."""

    tokens: Tensor  # for each row of the query blocks, or -1
    query_sizes: Tensor
    key_sizes: Tensor
    exact_bits: Tensor  # one for each block of the longer of the two


def planned_blocks(plan: Plan, order: Order) -> Blocks:
    counts = order.query_blocks, order.key_blocks
    lengths = [counts[0] * BLOCK, *counts, ceil_div(max(counts), 32)]
    table = plan.made_by(partial(_table, plan.device, order), [sum(lengths)], torch.int32)
    return Blocks(*table.split(lengths))


@device_cache()
def _table(device: torch.device, order: Order) -> Tensor:
    starts = torch.arange(max(order.query_blocks, order.key_blocks), device=device) * BLOCK
    is_exact = starts.new_zeros([ceil_div(len(starts), 32) * 32])
    for start, end in zip(order.exact[::2], order.exact[1::2], strict=True):
        if start < end:
            is_exact[start // BLOCK : ceil_div(end, BLOCK)].fill_(1)
    tokens = torch.arange(order.queries, device=device)
    tokens = tile_order(tokens, order.video) if order.video else tokens
    padding = tokens.new_full([-order.queries % BLOCK], -1)
    sizes = [(n - starts[: ceil_div(n, BLOCK)]).clamp(max=BLOCK) for n in order[:2]]
    words = (is_exact.view(-1, 32) << torch.arange(32, device=device)).sum(1)
    return torch.cat([tokens, padding, *sizes, words]).int()


def tile_order(tokens: Tensor, video: tuple[int, ...]) -> Tensor:
    """A video's tokens tile by tile, and then the others.

    The closer a block's tokens lie, the better its mean stands for them. Whole tiles come first, so
    that each fills whole blocks. Those at the grid's edges follow by size, and share blocks with
    their neighbours, so that none is padded.
    """
    first, grid, tile = video[0], video[1:4], video[4:]
    tiles = build_vsa_metadata(grid, tile, tokens.device)
    sizes = tiles["variable_block_sizes"][tiles["non_pad_index"] // tiles["max_block_size"]]
    places = tiles["tile_partition_indices"][sizes.argsort(descending=True, stable=True)]
    return torch.cat([tokens[first + places], tokens[:first], tokens[first + len(places) :]])
