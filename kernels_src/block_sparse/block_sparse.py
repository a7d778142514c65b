"""Portable block-sparse attention, with video sparse attention's coarse term in its epilogue.

A program takes QUERIES rows of one query block, and walks that block's pieces (block_choices.py)
with an online softmax: the tall ones with no mask, KEYS at a time, then the short ones in twos.
Padded rows are never read. With BITS = 8, K and V are those of block_quantise.py, and KEYS is 64.

Tensors have strides for batch, head and token. With `has_tokens`, the query in row i is token
`tokens[i]`, or none if that is negative. `fine` is laid out as the output, and gets it without the
coarse term. With `tail_logits`, which are laid out as `lse` but in base 2, the coarse term is the
value of one more key in each row's softmax.
"""

import triton
import triton.language as tl
from block_quantise import (
    KEY_CENTRE,
    KEY_FACTOR,
    STATISTICS,
    VALUE_CENTRE,
    VALUE_SCALE,
    softmax_step_8bit,
    to_int8,
)

# Past this logit, rounding the maximum moves it by enough to ruin the weights. Such a row is scaled
# by a power of two instead, which rounds nothing. That stretches the gaps between its logits, which
# fp32 cannot make smaller than 2 there, by less than twice.
HUGE_LOGIT = tl.constexpr(2.0**24)


@triton.jit
def next_power_of_two(scale):
    bits = tl.cast(scale, tl.float32).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def softmax_step(scores, values, scale, row_max, row_sum, acc):
    """Of an online softmax in base 2. `row_max` starts finite, so masked keys give no NaN."""
    tile_max = tl.max(scores, 1)
    factor = tl.where(tl.abs(tile_max * scale) > HUGE_LOGIT, next_power_of_two(scale), scale)
    new_max = tl.maximum(row_max, tile_max * factor)
    rescale = tl.exp2(row_max - new_max)
    weights = tl.exp2(scores * factor[:, None] - new_max[:, None])
    row_sum = row_sum * rescale + tl.sum(weights, 1)
    return new_max, row_sum, tl.dot(weights.to(values.dtype), values, acc * rescale[:, None])


@triton.jit
def max_logit(row_max, scale):
    """What `softmax_step` left in `row_max`, with a huge one's stretch undone."""
    return row_max * tl.where(tl.abs(row_max) > HUGE_LOGIT, scale / next_power_of_two(scale), 1.0)


@triton.jit
def block_sparse_attention(
    q, gate, out, fine, lse, coarse, tail_logits, tokens,
    has_fine, has_lse, has_coarse, has_tail_logits, has_gate, has_tokens,
    heads, key_heads, query_rows, block_size, scale, lse_factor,
    q_batch, q_head, q_token, gate_batch, gate_head, gate_token, out_batch, out_head, out_token,
    k, v, k_batch, k_head, k_token, v_batch, v_head, v_token, key_scales, statistics,
    pieces, piece_counts, pieces_batch, pieces_head, capacity,
    QUERIES: tl.constexpr, DIM: tl.constexpr, BITS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    slices = query_rows // QUERIES
    sequence = (tl.program_id(0) // slices).to(tl.int64)
    first_row = tl.program_id(0) % slices * QUERIES
    batch, head, heads_per_key = sequence // heads, sequence % heads, heads // key_heads
    channels = tl.arange(0, DIM)[None, :]
    rows = first_row + tl.arange(0, QUERIES)
    token = (tl.load(tokens + rows) if has_tokens else rows).to(tl.int64)[:, None]
    queries = tl.load(q + batch * q_batch + head * q_head + token * q_token + channels, token >= 0)
    # Masked keys score -inf, which only a positive scale preserves.
    queries = (queries * tl.where(scale < 0, -1.0, 1.0)).to(queries.dtype)
    scale = tl.maximum(tl.abs(scale), 1e-37)

    key_offset = batch * k_batch + head // heads_per_key * k_head
    k += key_offset
    v += batch * v_batch + head // heads_per_key * v_head
    choice = batch * pieces_batch + head * pieces_head + first_row // block_size
    pieces += choice * capacity
    keys = tl.arange(0, 64)
    if BITS == 8:
        key_scales += key_offset // DIM
        statistics += sequence // heads_per_key * STATISTICS * DIM + channels
        centre_score = tl.sum(queries.to(tl.float32) * tl.load(statistics + KEY_CENTRE * DIM), 1)
        balanced = queries.to(tl.float32) * (1 / tl.load(statistics + KEY_FACTOR * DIM))
        peak = tl.maximum(tl.max(tl.abs(balanced), 1), 1e-30)
        queries = to_int8(balanced, peak[:, None])
        # Integers would hide a NaN in Q, so it travels in the scale.
        row_scale = tl.maximum(peak * scale / 127, 1e-37) + 0 * centre_score

    row_max = tl.full([QUERIES], -1e38, tl.float32)
    row_sum = tl.zeros([QUERIES], tl.float32)
    acc = tl.zeros([QUERIES, DIM], tl.float32)
    talls = tl.load(piece_counts + 2 * choice)
    upcoming = tl.load(pieces, talls > 0)
    STEPS: tl.constexpr = 64 // KEYS  # to a piece
    for step in range(talls * STEPS):
        # Read a step ahead, or Triton would spend a stage of its pipeline on this load.
        piece, part = step // STEPS, step % STEPS
        start = upcoming.to(tl.int64) + part * KEYS
        upcoming = tl.load(pieces + piece + (part + 1) // STEPS, step + 1 < talls * STEPS)
        if BITS == 8:
            slots = start + keys // 16 * 16
            row_max, row_sum, acc = softmax_step_8bit(
                queries, row_scale, k, v, key_scales, slots, None, row_max, row_sum, acc
            )
        else:
            at_keys = k + start * k_token + (tl.arange(0, KEYS)[:, None] * k_token + channels)
            at_values = v + start * v_token + (tl.arange(0, KEYS)[:, None] * v_token + channels)
            scores = tl.dot(queries, tl.trans(tl.load(at_keys)))
            row_max, row_sum, acc = softmax_step(
                scores, tl.load(at_values), scale, row_max, row_sum, acc
            )

    shorts = tl.load(piece_counts + 2 * choice + 1)
    # Pipelined, this loop would take the shared memory that fewer KEYS are meant to save.
    for first in tl.range(0, shorts, 2, num_stages=None if KEYS == 64 else 1):
        upper = tl.load(pieces + capacity - 1 - first)
        lower = tl.load(pieces + capacity - 2 - first, first + 1 < shorts, 0)
        short = tl.where(keys < 32, upper, lower)
        real = keys % 32 < (short & 63)
        if BITS == 8:
            slots = ((short >> 6) * 32 + keys // 16 % 2 * 16).to(tl.int64)
            row_max, row_sum, acc = softmax_step_8bit(
                queries, row_scale, k, v, key_scales, slots, real, row_max, row_sum, acc
            )
        else:
            key_rows = ((short >> 6) * 32 + keys % 32).to(tl.int64)[:, None]
            loaded = tl.load(k + key_rows * k_token + channels, real[:, None], 0.0)
            scores = tl.where(real[None, :], tl.dot(queries, tl.trans(loaded)), float("-inf"))
            values = tl.load(v + key_rows * v_token + channels, real[:, None], 0.0)
            row_max, row_sum, acc = softmax_step(scores, values, scale, row_max, row_sum, acc)

    # Logits below the softmax's range leave no weights, and must not pass for a row with no keys.
    row_sum = tl.where((row_sum == 0) & (talls + shorts > 0), float("nan"), row_sum)
    result = acc / tl.where(row_sum == 0, 1.0, row_sum)[:, None]
    if BITS == 8:
        result *= tl.load(statistics + VALUE_SCALE * DIM)
        result += tl.load(statistics + VALUE_CENTRE * DIM)
        result = tl.where(row_sum[:, None] == 0, 0.0, result)
        row_max = row_max * row_scale + centre_score * scale
    else:
        row_max = max_logit(row_max, scale)
    log_sum = row_max + tl.log2(row_sum)
    if has_lse:
        tl.store(lse + sequence * query_rows + rows, log_sum * lse_factor)
    places = batch * out_batch + head * out_head + token * out_token + channels
    if has_coarse:
        if has_fine:
            tl.store(fine + places, result, token >= 0)
        term = tl.load(coarse + (sequence * query_rows + first_row) // block_size * DIM + channels)
        if has_gate:
            gates = gate + batch * gate_batch + head * gate_head + token * gate_token + channels
            result += term * tl.load(gates, token >= 0).to(tl.float32)
        elif has_tail_logits:
            share = 1 / (1 + tl.exp2(log_sum - tl.load(tail_logits + sequence * query_rows + rows)))
            result = (1 - share)[:, None] * result + share[:, None] * term
        else:
            result += term
    tl.store(out + places, result, token >= 0)
