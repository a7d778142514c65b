"""Routed attention's passes: pooling, routing, and block-sparse attention with a tail."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from jitkern._builtin import routed as kernels
from jitkern._builtin.common import ceil_div
from jitkern._builtin.routed import BLOCK
from jitkern.ops._block_sparse.choices import Bits
from jitkern.ops._block_sparse.keys import pool_keys
from jitkern.ops._block_sparse.launch import Call, attend
from jitkern.ops._block_sparse.pooling import pool
from jitkern.ops._routed.blocks import Blocks, Order, planned_blocks
from jitkern.ops._shared.plan import Plan, base2_scale

# Of blocks, in one pass. The workspace grows with them, so a long call takes a few heads at a time.
MOST_PAIRS = 1 << 26


class Routed(NamedTuple):
    """Checked, aligned BHSD tensors that are not empty."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    threshold: float
    scale: float | None
    precision: str


def attend_routed(plan: Plan, call: Routed, order: Order) -> Tensor:
    """Fills the output, and gives each query block's count of exact key blocks."""
    (batch, heads), key_heads = call.q.shape[:2], call.k.shape[1]
    blocks, group = planned_blocks(plan, order), heads // key_heads
    counts = plan.empty((batch, heads, order.query_blocks), torch.int32)
    most = max(MOST_PAIRS // (group * order.query_blocks * order.key_blocks), 1)
    for samples, of_keys in _passes(batch, key_heads, most):
        of_queries = samples, slice(of_keys.start * group, of_keys.stop * group)
        k, v = call.k[samples, of_keys], call.v[samples, of_keys]
        part = call._replace(q=call.q[of_queries], k=k, v=v, out=call.out[of_queries])
        _attend(plan, part, blocks, bool(order.video), counts[of_queries])
    return counts


def _passes(batch: int, heads: int, most: int) -> Iterator[tuple[slice, slice]]:
    """Whole samples or runs of one's heads, with at most `most` heads in all."""
    samples = max(most // heads, 1)
    for sample in range(0, batch, samples):
        for head in range(0, heads, most):
            yield slice(sample, sample + samples), slice(head, head + most)


def _attend(plan: Plan, call: Routed, blocks: Blocks, is_reordered: bool, counts: Tensor) -> None:
    q, (batch, heads, _, dim), key_heads = call.q, call.q.shape, call.k.shape[1]
    query_blocks, key_blocks = len(blocks.query_sizes), len(blocks.key_sizes)
    moved, queries = blocks.tokens if is_reordered else None, (q, blocks.query_sizes)
    # The keys' means stay in fp32 until they are centred, so that an offset rounds nothing.
    keys, key_means, value_means = pool_keys(
        plan, call.k, call.v, blocks.key_sizes, call.precision, moved, queries, BLOCK, torch.float32
    )
    parts = plan.empty((batch, key_heads, key_blocks, 2, dim), q.dtype)
    moments = plan.empty((batch, key_heads, 2, dim), torch.float32)
    plan.launch(
        kernels.CENTRE.variant(q.dtype, DIM=dim),
        batch * key_heads * dim // kernels.CENTRE_CHANNELS,
        means=key_means,
        parts=parts,
        moments=moments,
        blocks=key_blocks,
    )
    tail_logits = plan.empty((batch, heads, query_blocks * BLOCK), torch.float32)
    query_means = pool(
        plan, q, blocks.query_sizes, BLOCK, torch.float32, moved, tail_logits, moments
    )
    bits = plan.empty((batch, heads, query_blocks, ceil_div(key_blocks, 32)), torch.int32)
    tail = plan.empty(query_means.shape, torch.float32)
    plan.launch(
        kernels.ROUTE.variant(q.dtype, DIM=dim),
        batch * heads * ceil_div(query_blocks, kernels.ROUTE_QUERIES),
        query_means=query_means,
        key_parts=parts,
        value_means=value_means,
        moments=moments,
        exact_bits=blocks.exact_bits,
        bits=bits,
        counts=counts,
        tail=tail,
        tail_logits=tail_logits,
        heads_per_key=heads // key_heads,
        query_blocks=query_blocks,
        keys=call.k.shape[2],
        scale=base2_scale(call.scale, dim),
        threshold=call.threshold,
    )
    more = {"coarse": tail, "tail_logits": tail_logits, "tokens": blocks.tokens}
    attend(plan, Call(q, keys, call.out, Bits(bits, key_blocks), call.scale, **more))
