"""Merges results of attention over disjoint keys: up to four parts, and what earlier launches left.

Tensors are contiguous. A program takes CHUNKS runs of eight channels, and each run finds the
weights of its row for itself.
"""

import triton
import triton.language as tl


@triton.jit
def merge_part(row_max, row_sum, acc, part, part_lse, elements, rows, real):
    lse = tl.load(part_lse + rows, real)
    values = tl.load(part + elements, real[:, None]).to(tl.float32)
    new_max = tl.maximum(row_max, lse)
    rescale, weight = tl.exp(row_max - new_max), tl.exp(lse - new_max)
    # A part with no keys may hold anything.
    values = tl.where(lse[:, None] == float("-inf"), 0.0, values)
    return new_max, row_sum * rescale + weight, acc * rescale[:, None] + values * weight[:, None]


@triton.jit
def merge_attentions(
    part0, lse0, part1, lse1, part2, lse2, part3, lse3, earlier, earlier_lse, out, wide_out, lse,
    parts, has_earlier, is_last, chunks, chunks_per_row,
    CHUNKS: tl.constexpr,
):  # fmt: skip
    chunk = tl.program_id(0).to(tl.int64) * CHUNKS + tl.arange(0, CHUNKS)
    real, rows = chunk < chunks, chunk // chunks_per_row
    elements = chunk[:, None] * 8 + tl.arange(0, 8)[None, :]

    # The least finite number, so that parts with no keys give weights of zero rather than NaN.
    row_max = tl.full([CHUNKS], -3.4028234e38, tl.float32)
    row_sum = tl.zeros([CHUNKS], tl.float32)
    acc = tl.zeros([CHUNKS, 8], tl.float32)
    row_max, row_sum, acc = merge_part(row_max, row_sum, acc, part0, lse0, elements, rows, real)
    if parts > 1:
        row_max, row_sum, acc = merge_part(row_max, row_sum, acc, part1, lse1, elements, rows, real)
    if parts > 2:
        row_max, row_sum, acc = merge_part(row_max, row_sum, acc, part2, lse2, elements, rows, real)
    if parts > 3:
        row_max, row_sum, acc = merge_part(row_max, row_sum, acc, part3, lse3, elements, rows, real)
    if has_earlier:
        row_max, row_sum, acc = merge_part(
            row_max, row_sum, acc, earlier, earlier_lse, elements, rows, real
        )

    acc *= tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]
    if is_last:
        tl.store(out + elements, acc, real[:, None])
    else:
        tl.store(wide_out + elements, acc, real[:, None])
    tl.store(lse + rows, row_max + tl.log(row_sum), real & (chunk == rows * chunks_per_row))


@triton.jit
def merge_attentions_backward(
    d_part, d_part_lse, part, part_lse, d_out, d_lse, out, weights, rows, dim,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """One part's gradients, for ROWS rows. A part with no keys gets zeros."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    has_keys = tl.load(part_lse + row, row < rows, float("-inf")) != float("-inf")
    weight, d_weight = tl.load(weights + row, has_keys, 0.0), tl.load(d_lse + row, has_keys, 0.0)
    for first in range(0, dim, CHANNELS):
        channels = first + tl.arange(0, CHANNELS)[None, :]
        elements, real = row[:, None] * dim + channels, (row < rows)[:, None] & (channels < dim)
        counts = real & has_keys[:, None]
        gradient = tl.load(d_out + elements, counts, 0.0).to(tl.float32)
        own = tl.load(part + elements, counts, 0.0).to(tl.float32)
        d_weight += tl.sum(
            gradient * (own - tl.load(out + elements, counts, 0.0).to(tl.float32)), 1
        )
        tl.store(d_part + elements, gradient * weight[:, None], real)
    tl.store(d_part_lse + row, weight * d_weight, row < rows)
