"""Looks over the chosen blocks, as bits, for ways to spare the Hopper kernel's L2 cache.

A program takes ROWS neighbouring query blocks of one head. It pairs those that chose the most keys
in common, since a pair loads such keys once. It also votes on whether the head's work tiles are
paced, and on how many KV splits they have otherwise (block_sparse_scheduler_sm90.cuh). Each 64
queries have one vote.
"""

import triton
import triton.language as tl

EVEN = tl.constexpr(1.25)  # the most that a paced row's keys may be, against the mean


@triton.jit
def pair_rows(overlap, count, ROWS: tl.constexpr):
    """The first `count` rows' partners. Rows that are each other's best pair off, in rounds."""
    rows = tl.arange(0, ROWS)
    # Both rows of a pair rank it alike, and no row ranks two alike, so each round makes a pair.
    rank = tl.minimum(overlap, 2**22) * ROWS + (ROWS - 1 - (rows[:, None] ^ rows[None, :]))
    rank = tl.where(rows[:, None] == rows[None, :], -1, rank)
    partner = tl.where(rows < count, -1, 0)
    while tl.min(partner, 0) < 0:
        free = partner < 0
        best = tl.max(tl.where(free[None, :], rank, -1), 1)
        wanted = tl.where(free, rows ^ (ROWS - 1 - (best & ROWS - 1)), rows)
        partner = tl.where(free & (tl.gather(wanted, wanted, 0) == rows), wanted, partner)
    return partner


@triton.jit
def survey_choices(
    chosen, order, split_votes, pace_votes, sizes, sizes_step, has_order, query_blocks, key_blocks,
    block_size, whole_keys, paced_keys, split_keys, least_keys, most_splits,
    ROWS: tl.constexpr,
):  # fmt: skip
    """Rows that span more than `whole_keys` keys ask for splits that span at most `split_keys`.

    A row is to keep at least `least_keys` in each split. Even rows that span at most `paced_keys`
    ask for pacing instead.
    """
    groups, words = tl.cdiv(query_blocks, ROWS), tl.cdiv(key_blocks, 32)
    head, first_row = (tl.program_id(0) // groups).to(tl.int64), tl.program_id(0) % groups * ROWS
    rows, count = tl.arange(0, ROWS), tl.minimum(query_blocks - first_row, ROWS)
    chosen += (head * query_blocks + first_row + rows[:, None]) * words
    sizes += head * sizes_step

    # Keys are counted in sixteens, which fit INT8.
    overlap = tl.zeros([ROWS, ROWS], tl.int32)
    reached, read = tl.zeros([128], tl.float32), tl.zeros([128], tl.float32)
    for first in range(0, words, 4):
        four, blocks = first + tl.arange(0, 4)[None, :], 32 * first + tl.arange(0, 128)
        packed = tl.load(chosen + four, (rows[:, None] < count) & (four < words), 0)
        bits = tl.reshape(packed[:, :, None] >> tl.arange(0, 32)[None, None, :] & 1, [ROWS, 128])
        size = tl.minimum(
            tl.maximum(tl.load(sizes + blocks, blocks < key_blocks, 0), 0), block_size
        )
        weighted = bits * tl.cdiv(size, 16)[None, :]
        overlap += tl.dot(weighted.to(tl.int8), tl.trans(bits.to(tl.int8)))
        readers = tl.sum(bits, 0)
        reached += tl.where(readers > 0, size, 0)
        read += readers * size

    span = tl.sum(reached, 0)
    splits = tl.where(span > whole_keys, tl.ceil(span / split_keys), 1)
    splits = tl.minimum(splits, tl.sum(read, 0) / count / least_keys)
    splits = tl.minimum(tl.maximum(splits, 1), most_splits).to(tl.int32)
    lengths = tl.max(overlap, 1).to(tl.float32)  # a row overlaps most with itself
    is_even = tl.max(lengths, 0) * count <= EVEN * tl.sum(lengths, 0)
    is_paced = (splits > 1) & (span <= paced_keys) & is_even
    votes = count * (block_size // 64)
    tl.atomic_add(split_votes + head, splits * votes, sem="relaxed")
    # Half the votes win. A few rows of another length put all out of step, so 7 in 8 must agree.
    tl.atomic_add(pace_votes + head, is_paced.to(tl.int32) * tl.cdiv(4 * votes, 7), sem="relaxed")

    if has_order:
        even = count + count % 2
        partner = pair_rows(overlap, even, ROWS)
        leads = (rows < partner) & (rows < even)
        order += head * (query_blocks + query_blocks % 2) + first_row
        places = order + 2 * (tl.cumsum(leads.to(tl.int32), 0) - 1)
        tl.store(places, first_row + rows, leads)
        tl.store(places + 1, first_row + partner, leads)
