"""How the Hopper kernel's work is dealt out: see block_sparse_jobs.cuh and block_survey.py."""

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
JOB_ROWS = 2 * SLICE

PART_BYTES = 20 << 20  # of keys and values: what stays in L2 while every multiprocessor reads it
# Up to this, device memory keeps up with the misses. It grows with the work on each byte.
WHOLE_BYTES = 30 << 20
PACED_BYTES = 160 << 20  # past this, paced blocks drift too far apart to share what they load
LEAST_PART_KEYS = 2048  # with fewer for each query, moving its sums costs more than a part saves
MOST_PARTS = 64
MOST_BERTHS = 1024
LEAST_PAIRED = 256  # query blocks; with fewer, pairing them costs more than it saves


def sizes_step(sizes: Tensor) -> int:
    """From one head's sizes to the next's."""
    return sizes.shape[-1] if sizes.dim() > 1 else 0


def deal_jobs(
    plan: Plan,
    choices: Choices | Bits,
    k: Tensor,
    sizes: Tensor,  # of the blocks of keys, for all heads or for each
    sequences: int,  # Q's heads in all
    sums: int,  # the floats that a thread sets aside between a job's parts
    reuse: float,  # the work on each byte loaded, against a forward pass in blocks of 64
) -> dict[str, Any]:
    """The kernel's arguments that say who reads what."""
    key_blocks = sizes.shape[-1]
    *heads, query_blocks, most_blocks = choices.shape
    batch, _, keys, dim = k.shape
    block, key_bytes = keys // key_blocks, 2 * dim * k.element_size()
    whole_keys, part_keys = int(WHOLE_BYTES * reuse) // key_bytes, PART_BYTES // key_bytes
    jobs = ceil_div(query_blocks * block, JOB_ROWS)
    # Only a head's own shape counts, so that its result does not depend on the other heads.
    most_parts = min(ceil_div(keys, part_keys), most_blocks * block // LEAST_PART_KEYS, MOST_PARTS)
    # With few jobs, a part would wait for the one before it.
    has_parts = (
        keys > whole_keys
        and most_parts > 1
        and 2 * plan.multiprocessors <= jobs <= MAX_COUNT // (sequences * most_parts)
    )
    band = ceil_div(jobs, ceil_div(jobs, MOST_BERTHS)) if has_parts else 0
    is_paired = block == SLICE and query_blocks >= LEAST_PAIRED

    words = query_blocks * ceil_div(key_blocks, 32) if isinstance(choices, Choices) else 0
    lengths = [math.prod(heads) * words, math.prod(heads), math.prod(heads), band, 2]
    bits, votes, pace_votes, visits, counters = plan.full([sum(lengths)], 0).split(lengths)
    if isinstance(choices, Choices):
        choices.convert(plan, choices.to_bits, bits=bits)
    else:
        bits = choices.words
    order = plan.empty((*heads, 2 * jobs), torch.int32) if is_paired else None
    common = {
        "chosen": bits,
        "order": order,
        "has_order": int(is_paired),
        "part_votes": votes,
        "pace_votes": pace_votes,
        "sizes": sizes,
        "key_blocks": key_blocks,
    }
    if is_paired or has_parts:
        plan.launch(
            kernels.SURVEY.variant(),
            len(votes) * ceil_div(query_blocks, kernels.SURVEY_ROWS),
            sizes_step=sizes_step(sizes),
            query_blocks=query_blocks,
            block_size=block,
            whole_keys=whole_keys,
            paced_keys=PACED_BYTES // key_bytes,
            part_keys=part_keys,
            least_keys=LEAST_PART_KEYS,
            most_parts=max(most_parts, 1),
            **common,
        )
    berths = plan.empty((band, 2 * JOB_ROWS, sums), torch.float32) if has_parts else None
    return {
        **common,
        **strides(("batch", "head"), choices=votes.view(*heads, 1)),
        "batch_size": batch,
        "counters": counters,  # of the jobs drawn, and of the blocks that have started
        "visits": visits if has_parts else None,
        "berths": berths,
        "band": band,
    }
