"""The host's side of block_sparse_scheduler_sm90.cuh and block_survey_sm90.py."""

import math
from typing import Any

import torch
from torch import Tensor

from jitkern._builtin import block_sparse as kernels
from jitkern._builtin.common import ceil_div
from jitkern.ops._block_sparse.choices import Bits, Choices
from jitkern.ops._shared.checks import MAX_COUNT
from jitkern.ops._shared.plan import Plan, strides

SLICE = 64  # the queries of one warpgroup
WORK_ROWS = 2 * SLICE

SPLIT_BYTES = 20 << 20  # of keys and values: what stays in L2 while every multiprocessor reads it
# Up to this, device memory keeps up with the misses. It grows with the work on each byte.
WHOLE_BYTES = 30 << 20
PACED_BYTES = 160 << 20  # past this, paced blocks drift too far apart to share what they load
LEAST_SPLIT_KEYS = 2048  # with fewer for each query, moving its sums costs more than a split saves
MOST_SPLITS = 64
MOST_PARTIALS = 1024
LEAST_PAIRED = 256  # query blocks; with fewer, pairing them costs more than it saves


def sizes_step(sizes: Tensor) -> int:
    """From one head's sizes to the next's."""
    return sizes.shape[-1] if sizes.dim() > 1 else 0


def schedule(
    plan: Plan,
    choices: Choices | Bits,
    k: Tensor,
    sizes: Tensor,  # of the blocks of keys, for all heads or for each
    block: int,
    sequences: int,  # Q's heads in all
    sums: int,  # the floats that a thread sets aside between a work tile's splits
    reuse: float,  # the work on each byte loaded, against a forward pass in blocks of 64
) -> dict[str, Any]:
    """The kernel's arguments that say who reads what."""
    key_blocks = sizes.shape[-1]
    *heads, query_blocks, most_blocks = choices.shape
    batch, _, _, dim = k.shape
    keys, key_bytes = key_blocks * block, 2 * dim * k.element_size()
    whole_keys, split_keys = int(WHOLE_BYTES * reuse) // key_bytes, SPLIT_BYTES // key_bytes
    work_tiles = ceil_div(query_blocks * block, WORK_ROWS)
    # Only a head's own shape counts, so that its result does not depend on the other heads.
    most_splits = min(
        ceil_div(keys, split_keys), most_blocks * block // LEAST_SPLIT_KEYS, MOST_SPLITS
    )
    # With few work tiles, a split would wait for the one before it.
    has_splits = (
        keys > whole_keys
        and most_splits > 1
        and 2 * plan.multiprocessors <= work_tiles <= MAX_COUNT // (sequences * most_splits)
    )
    band = ceil_div(work_tiles, ceil_div(work_tiles, MOST_PARTIALS)) if has_splits else 0
    is_paired = block == SLICE and query_blocks >= LEAST_PAIRED

    words = query_blocks * ceil_div(key_blocks, 32) if isinstance(choices, Choices) else 0
    lengths = [math.prod(heads) * words, math.prod(heads), math.prod(heads), band, 2]
    bits, votes, pace_votes, semaphores, counters = plan.full([sum(lengths)], 0).split(lengths)
    if isinstance(choices, Choices):
        choices.convert(plan, choices.to_bits, bits=bits)
    else:
        bits = choices.words
    order = plan.empty((*heads, 2 * work_tiles), torch.int32) if is_paired else None
    common = {
        "chosen": bits,
        "order": order,
        "has_order": int(is_paired),
        "split_votes": votes,
        "pace_votes": pace_votes,
        "sizes": sizes,
        "key_blocks": key_blocks,
    }
    if is_paired or has_splits:
        plan.launch(
            kernels.SURVEY.variant(),
            len(votes) * ceil_div(query_blocks, kernels.SURVEY_ROWS),
            sizes_step=sizes_step(sizes),
            query_blocks=query_blocks,
            block_size=block,
            whole_keys=whole_keys,
            paced_keys=PACED_BYTES // key_bytes,
            split_keys=split_keys,
            least_keys=LEAST_SPLIT_KEYS,
            most_splits=max(most_splits, 1),
            **common,
        )
    partials = plan.empty((band, 2 * WORK_ROWS, sums), torch.float32) if has_splits else None
    return {
        **common,
        **strides(("batch", "head"), choices=votes.view(*heads, 1)),
        "batch_size": batch,
        "counters": counters,  # of the work tiles drawn, and of the blocks that have started
        "semaphores": semaphores if has_splits else None,
        "partials": partials,
        "band": band,
    }
