"""Which slices of 64 queries and of 64 keys meet in the backward pass: see block_links.py."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitkern._builtin import block_sparse_backward as kernels
from jitkern._builtin.common import ceil_div
from jitkern.ops._block_sparse.choices import Bits
from jitkern.ops._block_sparse.jobs import SLICE
from jitkern.ops._shared.plan import Plan, strides


class Walk(NamedTuple):
    """One side's way through the other, whose tensors and slices' sizes these are."""

    qk: Tensor
    ov: Tensor
    sizes: Tensor
    links: Bits
    arguments: dict[str, Any]  # about the own side, for either kernel


def sizes_step(sizes: Tensor) -> int:
    """From one head's sizes to the next's."""
    return sizes.shape[-1] if sizes.dim() > 1 else 0


def link_slices(
    plan: Plan, chosen: Bits, query_sizes: Tensor, sizes: Tensor, block: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Bits by slice of queries and by slice of keys, and the sizes of the latter."""
    (batch, heads, queries), keys = query_sizes.shape, len(sizes) * block // SLICE
    query_words, key_words = ceil_div(queries, 32), ceil_div(keys, 32)
    by_query = plan.empty((batch, heads, queries, key_words), torch.int32)
    by_key = plan.empty((batch, heads, keys, query_words), torch.int32)
    key_sizes = plan.empty([keys], torch.int32)
    plan.launch(
        kernels.LINK.variant(),
        batch * heads * query_words * ceil_div(key_words, kernels.LINK_WORDS),
        by_query=by_query,
        by_key=by_key,
        key_sizes=key_sizes,
        chosen=chosen.words,
        query_sizes=query_sizes,
        sizes=sizes,
        heads=heads,
        query_slices=queries,
        key_slices=keys,
        block_size=block,
        **strides(("batch", "head"), chosen=chosen.words),
    )
    return by_query, by_key, key_sizes


def list_links(plan: Plan, walk: Walk, most: int) -> tuple[dict[str, Tensor], Tensor]:
    """The arguments that list at most so many links, and the count ahead of each word."""
    links = walk.links.words
    rows, links_before = links.shape[:3].numel(), plan.empty(links.shape, torch.int32)
    lists = {
        "entries": plan.empty([most], torch.int32),
        "spans": plan.empty((rows, 2), torch.int64),
    }
    plan.launch(
        kernels.LIST_LINKS.variant(),
        rows,
        links_before=links_before,
        taken=plan.zero(plan.empty([1], torch.int64)),
        links=links,
        sizes=walk.sizes,
        own_slices=links.shape[2],
        other_slices=walk.sizes.shape[-1],
        sizes_step=sizes_step(walk.sizes),
        **lists,
    )
    return lists, links_before
