"""The coarse stage of video sparse attention: attention between block means, and its top-k."""

import math

import torch
from torch import Tensor

from jitkern._builtin import block_sparse as kernels
from jitkern._builtin.common import ceil_div
from jitkern.ops._block_sparse.choices import Choices, from_lists
from jitkern.ops._shared.plan import Plan


def attend_means(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, has_ranks: bool, rounds_ranks: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The coarse output, its lse in base 2, and the scores' ranks."""
    batch, heads, query_blocks, dim = q.shape
    key_blocks, tile = k.shape[2], kernels.COARSE_TILE
    coarse, lse = (plan.empty(q.shape[:n], torch.float32) for n in (4, 3))
    stride = ceil_div(key_blocks, tile) * tile if has_ranks else 0
    ranks = plan.empty((*lse.shape, stride), torch.int32)
    plan.launch(
        kernels.COARSE.variant(q.dtype, DIM=dim),
        batch * heads * ceil_div(query_blocks, tile),
        q=q,
        k=k,
        v=v,
        coarse=coarse,
        lse=lse,
        scale=math.log2(math.e) / dim**0.5,
        rank_scale=dim**-0.5 if rounds_ranks else 0.0,
        heads_per_key=heads // k.shape[1],
        query_blocks=query_blocks,
        key_blocks=key_blocks,
        rank_stride=stride,
        ranks=ranks,
    )
    return coarse, lse, ranks


def most_chosen(key_blocks: int, topk: int, prefix: int) -> int:
    return key_blocks if prefix else min(topk, key_blocks)


def choose_blocks(plan: Plan, ranks: Tensor, key_blocks: int, topk: int, prefix: int) -> Choices:
    """Each query block's `topk` best key blocks.

    The first `prefix` blocks take no part in that. They see all, and all see them.
    """
    rows, length = ranks.shape[:3], most_chosen(key_blocks, topk, prefix)
    lists, counts = plan.empty((*rows, length), torch.int32), plan.empty(rows, torch.int32)
    plan.launch(
        kernels.TOP_BLOCKS.variant(),
        rows.numel(),
        ranks=ranks,
        lists=lists,
        counts=counts,
        query_blocks=rows[2],
        key_blocks=key_blocks,
        rank_stride=ranks.shape[3],
        list_length=length,
        prefix=prefix,
        topk=min(topk, key_blocks - prefix),
    )
    return from_lists(lists, counts, key_blocks)
