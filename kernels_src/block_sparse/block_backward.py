"""Block-sparse attention's backward pass: what each query brings to it, and the portable kernel.

Tensors have strides for batch, head and token. With `has_tokens`, row i is token `tokens[i]` of
those that the caller owns, or none if that is negative.
"""

import triton
import triton.language as tl
from attention_backward import LOG2_E, backward_step, usable_lse
from block_links import rows_in_slices


@triton.jit
def prepare_queries(
    row_lse, row_delta, slice_sizes, tiled, d_out, out, lse, d_lse, sizes, tokens,
    has_d_lse, has_sizes, has_tokens, heads, slices, block_size, last_multiple,
    d_out_batch, d_out_head, d_out_token, out_batch, out_head, out_token,
    DIM: tl.constexpr,
):  # fmt: skip
    """A program finds a slice's size, and its rows' lse in base 2 and delta.

    Delta is rowsum(dO * O) - d(lse). Zeros precede a slice's values, so that they end on a multiple
    of `last_multiple`. Without `sizes`, a slice ends with its last row that has a gradient. With
    `has_tokens`, `tiled` gets dO in the order of the rows.
    """
    program, place = tl.program_id(0).to(tl.int64), tl.arange(0, 64)
    index, sequence = tl.program_id(0) % slices, program // slices
    channels, rows = tl.arange(0, DIM)[None, :], 64 * index + place
    size = rows_in_slices(sizes, index, slices, block_size) if has_sizes else 64
    token = (tl.load(tokens + rows) if has_tokens else rows).to(tl.int64)[:, None]
    d_out += sequence // heads * d_out_batch + sequence % heads * d_out_head + channels
    out += sequence // heads * out_batch + sequence % heads * out_head + channels
    gradient = tl.load(d_out + token * d_out_token, (place < size)[:, None], 0.0)
    result = tl.load(out + token * out_token, (place < size)[:, None], 0.0)
    rows = 64 * program + place
    if has_tokens:
        tl.store(tiled + rows[:, None] * DIM + channels, gradient, (place < size)[:, None])
    own_d_lse = tl.load(d_lse + rows) if has_d_lse else tl.zeros([64], tl.float32)
    delta = tl.sum(gradient.to(tl.float32) * result.to(tl.float32), 1) - own_d_lse
    if has_sizes == 0:
        counts = (tl.sum(tl.abs(gradient.to(tl.float32)), 1) != 0) | (own_d_lse != 0)
        size = tl.max(tl.where(counts, place + 1, 0), 0)
    size = tl.maximum(size, 0)
    tl.store(slice_sizes + program, size)
    own_lse = tl.load(lse + rows)
    is_used = (place < size) & (own_lse != float("-inf"))
    shifted = 64 * program + (place + (-size & last_multiple - 1)) % 64
    tl.store(row_lse + shifted, tl.where(is_used, usable_lse(own_lse * LOG2_E), 0.0))
    tl.store(row_delta + shifted, tl.where(is_used, delta, 0.0))


@triton.jit
def split_coarse_term(
    d_gate, d_coarse, delta, lse, d_out, gate, coarse, sizes, tokens, has_gate, has_tokens,
    heads, blocks, block_size,
    d_out_batch, d_out_head, d_out_token, gate_batch, gate_head, gate_token,
    d_batch, d_head, d_token,
    DIM: tl.constexpr,
):  # fmt: skip
    """A program finds one block's gradients of the gate and of the coarse output, and its delta.

    The last two are divided by `block_size`, so that they fit whatever dO does. The block's `lse`
    is put through `usable_lse` in place.
    """
    program, channels = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)[None, :]
    block, sequence = tl.program_id(0) % blocks, program // blocks
    batch, head = sequence // heads, sequence % heads
    d_out += batch * d_out_batch + head * d_out_head + channels
    gate += batch * gate_batch + head * gate_head + channels
    d_gate += batch * d_batch + head * d_head + channels
    term, size = tl.load(coarse + program * DIM + channels), tl.load(sizes + block)
    total = tl.zeros([1, DIM], tl.float32)
    for first in range(0, block_size, 64):
        rows = block * block_size + first + tl.arange(0, 64)
        token = (tl.load(tokens + rows) if has_tokens else rows).to(tl.int64)[:, None]
        real = (first + tl.arange(0, 64) < size)[:, None]
        gradient = tl.load(d_out + token * d_out_token, real, 0.0).to(tl.float32)
        if has_gate:
            tl.store(d_gate + token * d_token, tl.where(real, gradient * term, 0.0), token >= 0)
            gradient *= tl.load(gate + token * gate_token, real, 0.0).to(tl.float32)
        total += tl.sum(gradient, 0, keep_dims=True)
    rounded = (total / block_size).to(d_coarse.dtype.element_ty)
    tl.store(d_coarse + program * DIM + channels, rounded)
    tl.store(delta + program, tl.sum(rounded.to(tl.float32) * term))
    tl.store(lse + program, usable_lse(tl.load(lse + program)))


@triton.jit
def block_sparse_backward(
    own_qk, own_ov, d_qk, d_v, d_qk_means, d_v_means, lse, delta, own_sizes, block_sizes, tokens,
    has_means, has_tokens, heads, own_heads, other_heads, own_slices, block_size, own_sizes_step,
    scale, own_qk_batch, own_qk_head, own_qk_token, own_ov_batch, own_ov_head, own_ov_token,
    d_batch, d_head, d_token, qk, ov, qk_batch, qk_head, qk_token, ov_batch, ov_head, ov_token,
    entries, spans, has_links, own_rows, other_rows,
    DIM: tl.constexpr, FOR_KEYS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A program takes an own slice (attention_backward.py), and the other side STEP rows at a time.

    Without `has_links` all rows meet, and need not fill their slices. With `has_means`, a block's
    real rows share the gradient of its mean, which comes divided by `block_size`.
    """
    program, channels = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)[None, :]
    index, sequence = tl.program_id(0) % own_slices, program // own_slices
    batch, head, rows = sequence // heads, sequence % heads, 64 * index + tl.arange(0, 64)
    own_head, other_head = head // (heads // own_heads), head // (heads // other_heads)
    end, count = own_rows, tl.cdiv(other_rows, 64)
    if has_links:
        end = 64 * index + tl.load(own_sizes + sequence * own_sizes_step + index)
        entries += tl.load(spans + 2 * program)
        count = tl.load(spans + 2 * program + 1).to(tl.int32)
    real, wide_rows = (rows < end)[:, None], rows.to(tl.int64)[:, None]
    own_qk += batch * own_qk_batch + own_head * own_qk_head + channels
    own_ov += batch * own_ov_batch + own_head * own_ov_head + channels
    kept_qk = tl.load(own_qk + wide_rows * own_qk_token, real, 0.0)
    kept_ov = tl.load(own_ov + wide_rows * own_ov_token, real, 0.0)
    qk += batch * qk_batch + other_head * qk_head + channels
    ov += batch * ov_batch + other_head * ov_head + channels
    first_query = sequence * (other_rows if FOR_KEYS else own_rows)
    lse, delta = lse + first_query, delta + first_query
    if not FOR_KEYS:
        lses, deltas = tl.load(lse + rows, rows < end, 0.0), tl.load(delta + rows, rows < end, 0.0)

    acc, acc_v = tl.zeros([64, DIM], tl.float32), tl.zeros([64, DIM], tl.float32)
    STEPS: tl.constexpr = 64 // STEP  # to a slice
    listed = count * has_links
    upcoming = tl.load(entries, listed > 0, 0)
    for step in range(count * STEPS):
        # Read a step ahead, or Triton would spend a stage of its pipeline on this load.
        last = tl.where(
            has_links != 0, upcoming, tl.minimum(step // STEPS * 64 + 63, other_rows - 1)
        )
        following = (step + 1) // STEPS
        upcoming = tl.load(entries + following, following < listed, 0)
        others = last // 64 * 64 + step % STEPS * STEP + tl.arange(0, STEP)
        exists, wide = others <= last, others.to(tl.int64)[:, None]
        if FOR_KEYS:
            lses, deltas = tl.load(lse + others, exists, 0.0), tl.load(delta + others, exists, 0.0)
        acc, acc_v = backward_step(
            kept_qk, kept_ov,
            tl.load(qk + wide * qk_token, exists[:, None], 0.0),
            tl.load(ov + wide * ov_token, exists[:, None], 0.0),
            lses, deltas, exists[None, :], scale, acc, acc_v, FOR_KEYS,
        )  # fmt: skip

    acc *= scale
    if has_means:
        size = tl.minimum(tl.load(block_sizes + 64 * index // block_size), block_size)
        share, mean = block_size / tl.maximum(size, 1), program * 64 // block_size * DIM + channels
        acc += share * tl.load(d_qk_means + mean).to(tl.float32)
        if FOR_KEYS:
            acc_v += share * tl.load(d_v_means + mean).to(tl.float32)
    token = (tl.load(tokens + rows) if has_tokens else rows).to(tl.int64)[:, None]
    places = batch * d_batch + head * d_head + token * d_token + channels
    is_written = (token >= 0) & (wide_rows < own_rows)
    tl.store(d_qk + places, tl.where(real, acc, 0.0), is_written)
    if FOR_KEYS:
        tl.store(d_v + places, tl.where(real, acc_v, 0.0), is_written)
