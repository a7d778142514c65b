"""Routing: which key blocks each query block sees exactly, and what all the others add up to.

Both go by the blocks' means. A pair near the threshold must fall on the side where fp32 would put
it, so the keys' means are centred, and each mean is split into a high and a low 16-bit part.
"""

import triton
import triton.language as tl
from block_sparse import softmax_step


@triton.jit
def split(x, dtype: tl.constexpr):
    high = x.to(dtype)
    return high, (x - high.to(tl.float32)).to(dtype)


@triton.jit
def centre_keys(
    means, parts, moments, blocks, ROWS: tl.constexpr, CHANNELS: tl.constexpr, DIM: tl.constexpr
):
    """A program takes CHANNELS channels of one head's means, [blocks, DIM].

    `moments` gets their mean and their variance, as [2, DIM]. `parts` gets half of each centred
    mean, which fp16 can hold, as [blocks, 2, DIM].
    """
    sequence = (tl.program_id(0) // (DIM // CHANNELS)).to(tl.int64)
    channels = tl.program_id(0) % (DIM // CHANNELS) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    rows = tl.arange(0, ROWS)[:, None].to(tl.int64)
    means += (sequence * blocks + rows) * DIM + channels
    parts += (sequence * blocks + rows) * 2 * DIM + channels
    total = tl.zeros([ROWS, CHANNELS], tl.float32)
    for first in range(0, blocks, ROWS):
        total += tl.load(means + first * DIM, first + rows < blocks, 0.0)
    centre = tl.sum(total, 0, keep_dims=True) / blocks
    total = tl.zeros([ROWS, CHANNELS], tl.float32)
    for first in range(0, blocks, ROWS):
        real = first + rows < blocks
        centred = tl.where(real, tl.load(means + first * DIM, real) - centre, 0.0)
        total += centred * centred
        high, low = split(0.5 * centred, parts.dtype.element_ty)
        tl.store(parts + tl.cast(first, tl.int64) * 2 * DIM, high, real)
        tl.store(parts + tl.cast(first, tl.int64) * 2 * DIM + DIM, low, real)
    moments += sequence * 2 * DIM + channels
    tl.store(moments, centre)
    tl.store(moments + DIM, tl.sum(total, 0, keep_dims=True) / blocks)


@triton.jit
def bits_below(place):
    return tl.where(place < 32, (1 << tl.minimum(tl.maximum(place, 0), 31)) - 1, -1)


@triton.jit
def popcount(word):
    word -= word >> 1 & 0x55555555
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return (word + (word >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24


@triton.jit
def route_blocks(
    query_means, key_parts, value_means, moments, exact_bits, bits, counts, tail, tail_logits,
    heads_per_key, query_blocks, keys, scale, threshold,
    QUERIES: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """A program routes QUERIES query blocks of one head. `scale` and the logits are in base 2.

    `bits` and `counts` get each one's exact key blocks. The others become one key, with the value
    `tail`. `tail_logits` has each query's dot with the keys' centre, and gets that key's logit.
    """
    slices, key_blocks = tl.cdiv(query_blocks, QUERIES), tl.cdiv(keys, 64)
    sequence = (tl.program_id(0) // slices).to(tl.int64)
    own = tl.program_id(0) % slices * QUERIES + tl.arange(0, QUERIES)
    rows, real_rows = sequence * query_blocks + own, own < query_blocks
    key_head, channels = sequence // heads_per_key, tl.arange(0, DIM)[None, :]
    queries = tl.load(query_means + rows[:, None] * DIM + channels, real_rows[:, None], 0.0)
    # Loaded for every row, or Triton would move the rows to the layout of this small load.
    variance = tl.load(
        tl.broadcast_to(moments + (key_head * 2 + 1) * DIM + channels, queries.shape)
    )
    bar = threshold * tl.abs(scale) * tl.sqrt(tl.sum(queries * queries * variance, 1))
    is_exact = tl.load(exact_bits + own // 32, real_rows, 0) >> own % 32 & 1
    forced = tl.where(threshold == float("-inf"), -1, -is_exact)
    high, low = split(queries, key_parts.dtype.element_ty)

    row_max = tl.full([QUERIES], -1e38, tl.float32)
    row_sum, count = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES], tl.int32)
    acc = tl.zeros([QUERIES, DIM], tl.float32)
    columns, row_words = tl.arange(0, 64), tl.cdiv(key_blocks, 32)
    column_bits, at = 1 << columns % 32, columns[:, None] * DIM
    last_log = tl.log2((keys - 64 * (key_blocks - 1)).to(tl.float32))
    key_parts += key_head * key_blocks * 2 * DIM
    value_means += key_head * key_blocks * DIM
    for first in range(0, key_blocks, 64):
        left, start = key_blocks - first, tl.cast(first, tl.int64) * DIM
        real, parts = columns[:, None] < left, key_parts + 2 * start + (2 * at + channels)
        key_high, key_low = (
            tl.trans(tl.load(parts, real, 0.0)),
            tl.trans(tl.load(parts + DIM, real, 0.0)),
        )
        values = tl.load(value_means + start + (at + channels), real, 0.0)
        logits = tl.dot(high, key_high, tl.dot(high, key_low, tl.dot(low, key_high))) * (2 * scale)
        strong = tl.where(logits > bar[:, None], column_bits[None, :], 0)
        # The other rules apply to whole words. A reshape would go through shared memory.
        absent = tl.zeros([QUERIES, 64], tl.int32)
        for half in tl.static_range(2):
            word, is_here = first // 32 + half, columns[None, :] // 32 == half
            near = bits_below(own - 32 * word + 2) & ~bits_below(own - 32 * word - 1)
            chosen = tl.sum(tl.where(is_here, strong, 0), 1) | near | forced
            present = bits_below(left - 32 * half)
            chosen = (chosen | tl.load(exact_bits + word, word < row_words, 0)) & present
            count += popcount(chosen)
            is_kept = own < tl.where(word < row_words, query_blocks, 0)
            tl.store(bits + rows * row_words + word, chosen, is_kept)
            absent = tl.where(is_here, (chosen | ~present)[:, None], absent)

        logits += tl.where(columns == left - 1, last_log, 6.0)[None, :]
        logits = tl.where(absent & column_bits[None, :] != 0, float("-inf"), logits)
        row_max, row_sum, acc = softmax_step(logits, values, 1.0, row_max, row_sum, acc)
        acc = tl.where(real_rows[:, None], acc, 0.0)  # for the reason that `coarse_attention` gives

    tl.store(counts + rows, count, real_rows)
    inverse = 1 / tl.where(row_sum == 0, 1.0, row_sum)
    tl.store(tail + rows[:, None] * DIM + channels, acc * inverse[:, None], real_rows[:, None])
    tail_logits += rows[:, None] * 64 + columns[None, :]
    shifts = scale * tl.load(tail_logits, real_rows[:, None])
    tl.store(tail_logits, shifts + (row_max + tl.log2(row_sum))[:, None], real_rows[:, None])
