"""The coarse stage of video sparse attention: block means, attention between them, and top-k."""

import triton
import triton.language as tl
from block_choices import append
from block_quantise import (
    STATISTICS,
    has_raised_scales,
    store_int8_values,
    store_keys,
    store_values,
)
from block_sparse import max_logit, softmax_step


@triton.jit
def pool_blocks(
    x, means, sizes, tokens, tiled, key_scales, statistics, has_tokens, has_tiled, is_second_try,
    heads, heads_per_key, blocks, block_size, x_batch, x_head, x_token,
    ROWS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """A program averages one block of one head, into [batch, heads, blocks, DIM].

    With `has_tokens`, row i is token `tokens[i]`. With `has_tiled`, the rows are also written to
    [batch, heads, rows, DIM]: as they are, or as keys or values in 8 bits (block_quantise.py).
    If `tiled` is fp32, it gets only each row's dot with the centre in `statistics` (routing.py).
    """
    program = tl.program_id(0).to(tl.int64)
    block, sequence = (tl.program_id(0) % blocks).to(tl.int64), tl.program_id(0) // blocks
    channels = tl.arange(0, DIM)[None, :]
    if tiled.dtype.element_ty == tl.float32:
        statistics += (sequence // heads_per_key).to(tl.int64) * 2 * DIM + channels
    else:
        statistics += sequence.to(tl.int64) * STATISTICS * DIM + channels
    if tiled.dtype.element_ty == tl.float8e4nv:  # noqa: SIM102 (this one is settled when compiling)
        if is_second_try:  # noqa: SIM102 (so that a first try loads no scales)
            if not has_raised_scales(statistics, DIM):
                return
    x += (
        (sequence // heads).to(tl.int64) * x_batch
        + (sequence % heads).to(tl.int64) * x_head
        + channels
    )
    size = tl.minimum(tl.load(sizes + block), block_size)
    total = tl.zeros([DIM], tl.float32)
    # An empty block still has its first run written, which attention may load to fill a gap.
    for first in tl.range(0, tl.maximum(size, 1), ROWS, disable_licm=True):
        real = first + tl.arange(0, ROWS) < size
        rows = block * block_size + first + tl.arange(0, ROWS)
        token = tl.load(tokens + rows, real).to(tl.int64) if has_tokens else rows
        values = tl.load(x + token[:, None] * x_token, real[:, None], 0.0)
        start, wide = program * block_size + first, values.to(tl.float32)
        total += tl.sum(wide, 0)
        if tiled.dtype.element_ty == tl.int8:
            store_keys(wide, real, tiled + start * DIM, key_scales + start, statistics)
        elif tiled.dtype.element_ty == tl.float8e4nv:
            store_values(wide, real, tiled + start * DIM, statistics, is_second_try != 0)
        elif tiled.dtype.element_ty == tl.uint8:
            store_int8_values(wide, real, tiled + start * DIM, statistics, is_second_try != 0)
        elif tiled.dtype.element_ty == tl.float32:
            centre = tl.load(tl.broadcast_to(statistics, wide.shape))
            tl.store(tiled + start + tl.arange(0, ROWS), tl.sum(wide * centre, 1))
        elif has_tiled:
            places = tl.arange(0, ROWS)[:, None] * DIM + channels
            tl.store(tiled + start * DIM + places, values, real[:, None])
    count = tl.full([DIM], 1.0, tl.float32) * tl.maximum(size, 1)
    tl.store(means + program * DIM + tl.arange(0, DIM), tl.div_rn(total, count))


@triton.jit
def coarse_attention(
    q, k, v, coarse, lse, ranks, heads_per_key, query_blocks, key_blocks, rank_stride,
    scale,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Dense attention between the means. `ranks` gets each score as an integer of the same order.

    With a `rank_stride` of 0 it gets none. `lse` is in base 2.
    """
    slices = tl.cdiv(query_blocks, QUERIES)
    sequence = (tl.program_id(0) // slices).to(tl.int64)
    rows = tl.program_id(0) % slices * QUERIES + tl.arange(0, QUERIES)[:, None]
    real_rows = rows < query_blocks
    rows = sequence * query_blocks + rows
    channels = tl.arange(0, DIM)[None, :]
    queries = tl.load(q + rows * DIM + channels, real_rows, 0.0)

    row_max = tl.full([QUERIES], -1e38, tl.float32)
    row_sum = tl.zeros([QUERIES], tl.float32)
    acc = tl.zeros([QUERIES, DIM], tl.float32)
    for first in range(0, key_blocks, KEYS):
        blocks = first + tl.arange(0, KEYS)
        real = blocks < key_blocks
        at = (sequence // heads_per_key * key_blocks + blocks[:, None]) * DIM + channels
        scores = tl.dot(queries, tl.trans(tl.load(k + at, real[:, None], 0.0)))
        bits = scores.to(tl.int32, bitcast=True)
        rank = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        places = ranks + rows * rank_stride + blocks[None, :]
        tl.store(places, rank, real_rows & (blocks[None, :] < rank_stride))
        scores = tl.where(real[None, :], scores, float("-inf"))
        values = tl.load(v + at, real[:, None], 0.0)
        row_max, row_sum, acc = softmax_step(scores, values, scale, row_max, row_sum, acc)
        # Used at once, or Triton leaves the product running, and ptxas then serialises every one.
        acc = tl.where(real_rows, acc, 0.0)
    tl.store(coarse + rows * DIM + channels, acc / row_sum[:, None], real_rows)
    tl.store(lse + rows, (max_logit(row_max, scale) + tl.log2(row_sum))[:, None], real_rows)


@triton.jit
def top_blocks(
    ranks, lists, counts, query_blocks, key_blocks, rank_stride, list_length, prefix, topk,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """A program lists a row's first `prefix` blocks and the `topk` highest of the rest, ascending.

    Ties go to the lowest index. The first `prefix` rows of each head list every block.
    """
    row = tl.program_id(0).to(tl.int64)
    ranks += row * rank_stride
    if tl.program_id(0) % query_blocks < prefix:
        prefix, topk = key_blocks, 0
    # Bit by bit, the highest bar that `topk` blocks reach. It may stop once exactly that many do.
    bar = tl.full([], -(2**31), tl.int32)
    reaching, above, bit = key_blocks - prefix, 0, tl.full([], 31, tl.int32)
    while (bit >= 0) & (reaching != topk):
        trial = bar ^ (tl.full([], 1, tl.int32) << bit)
        passed = tl.zeros([WIDTH], tl.int32)
        for first in range(0, key_blocks, WIDTH):
            blocks = first + tl.arange(0, WIDTH)
            rank = tl.load(ranks + blocks, blocks < rank_stride)
            passed += ((blocks >= prefix) & (blocks < key_blocks) & (rank >= trial)).to(tl.int32)
        passing = tl.sum(passed, 0)
        bar = tl.where(passing >= topk, trial, bar)
        reaching = tl.where(passing >= topk, passing, reaching)
        above = tl.where(passing >= topk, above, passing)
        bit -= 1

    count, ties_left = 0, topk - above
    for first in range(0, key_blocks, WIDTH):
        blocks = first + tl.arange(0, WIDTH)
        rank = tl.load(ranks + blocks, blocks < rank_stride)
        ranked = (blocks >= prefix) & (blocks < key_blocks)
        ties = (ranked & (rank == bar)).to(tl.int32)
        wins_tie = (ties != 0) & (tl.cumsum(ties, 0) <= ties_left)
        chosen = (blocks < prefix) | ranked & (rank > bar) | wins_tie
        count = append(lists + row * list_length, count, blocks, chosen)
        ties_left -= tl.sum(ties, 0)
    tl.store(counts + row, count)
