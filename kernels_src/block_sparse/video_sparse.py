"""The coarse stage of video sparse attention: block means, attention between them, and top-k."""

import triton
import triton.language as tl
from block_choices import append
from block_sparse import add_keys


@triton.jit
def pool_blocks(
    x, means, sizes, tokens, tiled, has_tokens, has_tiled, heads, blocks, block_size,
    x_batch, x_head, x_token,
    ROWS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """A program averages one block of one head, into [batch, heads, blocks, DIM].

    With `has_tokens`, row i is token `tokens[i]`. With `has_tiled`, the real rows are also copied
    to [batch, heads, rows, DIM].
    """
    program = tl.program_id(0).to(tl.int64)
    block, sequence = program % blocks, program // blocks
    channels = tl.arange(0, DIM)
    x += sequence // heads * x_batch + sequence % heads * x_head + channels[None, :]
    tiled += sequence * blocks * block_size * DIM + channels[None, :]
    size = tl.minimum(tl.load(sizes + block), block_size)
    total = tl.zeros([DIM], tl.float32)
    for first in range(0, size, ROWS):
        real = first + tl.arange(0, ROWS) < size
        rows = block * block_size + first + tl.arange(0, ROWS)
        token = tl.load(tokens + rows, real).to(tl.int64) if has_tokens else rows
        values = tl.load(x + token[:, None] * x_token, real[:, None], 0.0)
        if has_tiled:
            tl.store(tiled + rows[:, None] * DIM, values, real[:, None])
        total += tl.sum(values.to(tl.float32), 0)
    count = tl.full([DIM], 1.0, tl.float32) * tl.maximum(size, 1)
    tl.store(means + program * DIM + channels, tl.div_rn(total, count))


@triton.jit
def coarse_attention(
    q, k, v, coarse, ranks, heads_per_key, query_blocks, key_blocks, rank_stride, scale,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Dense attention between the means, which keeps each score as an integer of the same order."""
    slices = tl.cdiv(query_blocks, QUERIES)
    sequence = (tl.program_id(0) // slices).to(tl.int64)
    rows = tl.program_id(0) % slices * QUERIES + tl.arange(0, QUERIES)[:, None]
    real_rows = rows < query_blocks
    rows = sequence * query_blocks + rows
    channels = tl.arange(0, DIM)[None, :]
    queries = tl.load(q + rows * DIM + channels, real_rows, 0.0)

    most = tl.full([QUERIES], -1e38, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, DIM], tl.float32)
    for first in range(0, key_blocks, KEYS):
        blocks = first + tl.arange(0, KEYS)
        real = blocks < key_blocks
        at = (sequence // heads_per_key * key_blocks + blocks[:, None]) * DIM + channels
        scores = tl.dot(queries, tl.trans(tl.load(k + at, real[:, None], 0.0)))
        bits = scores.to(tl.int32, bitcast=True)
        rank = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        tl.store(ranks + rows * rank_stride + blocks[None, :], rank, real_rows)
        scores = tl.where(real[None, :], scores, float("-inf"))
        values = tl.load(v + at, real[:, None], 0.0)
        most, total, mixed = add_keys(scores, values, scale, most, total, mixed)
    tl.store(coarse + rows * DIM + channels, mixed / total[:, None], real_rows)


@triton.jit
def top_blocks(ranks, lists, key_blocks, rank_stride, topk, WIDTH: tl.constexpr):
    """A program lists the `topk` highest of a row, ascending. Ties go to the lowest index."""
    row = tl.program_id(0).to(tl.int64)
    ranks += row * rank_stride
    # Bit by bit, the highest bar that `topk` blocks reach. It may stop once exactly that many do.
    bar = tl.full([], -(2**31), tl.int32)
    reaching, above, bit = key_blocks, 0, tl.full([], 31, tl.int32)
    while (bit >= 0) & (reaching != topk):
        trial = bar ^ (tl.full([], 1, tl.int32) << bit)
        passed = tl.zeros([WIDTH], tl.int32)
        for first in range(0, key_blocks, WIDTH):
            blocks = first + tl.arange(0, WIDTH)
            rank = tl.load(ranks + blocks, blocks < rank_stride)
            passed += ((blocks < key_blocks) & (rank >= trial)).to(tl.int32)
        passing = tl.sum(passed, 0)
        bar = tl.where(passing >= topk, trial, bar)
        reaching = tl.where(passing >= topk, passing, reaching)
        above = tl.where(passing >= topk, above, passing)
        bit -= 1

    count, ties_left = 0, topk - above
    for first in range(0, key_blocks, WIDTH):
        blocks = first + tl.arange(0, WIDTH)
        rank = tl.load(ranks + blocks, blocks < rank_stride)
        ties = ((blocks < key_blocks) & (rank == bar)).to(tl.int32)
        wins_tie = (ties != 0) & (tl.cumsum(ties, 0) <= ties_left)
        chosen = (blocks < key_blocks) & (rank > bar) | wins_tie
        count = append(lists + row * topk, count, blocks, chosen)
        ties_left -= tl.sum(ties, 0)
