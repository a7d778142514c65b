"""Which slices of 64 queries and of 64 keys meet in the backward pass: see block_links.py."""

import torch
from torch import Tensor

from jitkern._builtin import block_sparse_backward as kernels
from jitkern._builtin.common import ceil_div
from jitkern.ops._block_sparse.choices import Bits
from jitkern.ops._block_sparse.scheduler import SLICE, sizes_step
from jitkern.ops._shared.plan import Plan, strides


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


def list_links(plan: Plan, links: Tensor, sizes: Tensor, most: int) -> dict[str, Tensor]:
    """The portable kernel's arguments that list at most so many links."""
    rows = links.shape[:3].numel()
    lists = {
        "entries": plan.empty([most], torch.int32),
        "spans": plan.empty((rows, 2), torch.int64),
    }
    plan.launch(
        kernels.LIST_LINKS.variant(),
        rows,
        taken=plan.zero(plan.empty([1], torch.int64)),
        links=links,
        sizes=sizes,
        own_slices=links.shape[2],
        other_slices=sizes.shape[-1],
        sizes_step=sizes_step(sizes),
        **lists,
    )
    return lists


def pack_slices(plan: Plan, links: Bits, sizes: Tensor, block: int) -> tuple[Tensor, Bits]:
    """Each packed slice's quarters and its links: see block_packing_sm90.py."""
    batch, heads, slices, words = links.words.shape
    quarters = plan.empty((batch, heads, slices, 4), torch.int32)
    joint_links = plan.empty(links.words.shape, torch.int32)
    plan.launch(
        kernels.PACK_SLICES.variant(),
        batch * heads * ceil_div(slices, kernels.PACK_ROWS),
        quarters=quarters,
        joint_links=joint_links,
        links=links.words,
        sizes=sizes,
        sizes_step=sizes_step(sizes),
        slices=slices,
        words=words,
        per_block=block // SLICE,
    )
    return quarters, links._replace(words=joint_links)
