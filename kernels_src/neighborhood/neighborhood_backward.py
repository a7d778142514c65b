"""The gradients of neighbourhood attention, with every option at run time.

A program takes one head of a tile of ROWS own tokens (attention_backward.py). It walks the tile's
halo in boxes of 32 tokens, whose sides are powers of two. The queries that see a key form a box
too, so both sides walk alike. The queries' launch comes first, since it finds their delta.

Tensors are [B, tokens, heads, DIM], in raster order. The gradients, `out`, `lse` and `delta` are
contiguous, and have the queries' heads.
"""

import triton
import triton.language as tl
from attention_backward import LOG2_E, backward_step, usable_lse
from neighborhood import lead, next_box, seen, take


@triton.jit
def met(position, length, window, stride, causal, FOR_KEYS: tl.constexpr):
    """On one line, the first and the end of the keys that a query sees, or of a key's queries."""
    if FOR_KEYS:
        reach = tl.where(causal != 0, window - stride, window // 2 - stride // 2)
        first = tl.where(position < window, 0, (position - window + reach) // stride + 1) * stride
        first = tl.where(causal != 0, position, first)
        end = tl.minimum(((position + reach) // stride + 1) * stride, length)
        end = tl.where(position < length - window, end, length)
    else:
        first, count = seen(position, lead(position, stride, causal), length, window, causal)
        end = first + count
    return first, end


@triton.jit
def halo(start, side, own, length, window, stride, causal, FOR_KEYS: tl.constexpr):
    """What `met` gives for a tile's tokens, and the first and end of its halo."""
    last = tl.minimum(start + side, length) - 1
    firsts, ends = met(tl.minimum(own, last), length, window, stride, causal, FOR_KEYS)
    first = met(tl.minimum(start, last), length, window, stride, causal, FOR_KEYS)[0]
    return firsts, ends, first, met(last, length, window, stride, causal, FOR_KEYS)[1]


@triton.jit
def on_axis(first, end, side_log, inner_log, starts):
    """A bit for each slot of a box that lies from `first` to `end` on one axis.

    `starts` has one for each slot at which that axis starts again.
    """
    side = 1 << side_log
    first, end = tl.minimum(tl.maximum(first, 0), side), tl.minimum(tl.maximum(end, 0), side)
    count = end - first << inner_log
    # From 2, since a shift by the whole width is undefined.
    run = (tl.full([], 2, tl.uint32) << (count - 1).to(tl.uint32)) - 1
    return tl.where(count > 0, run << (first << inner_log).to(tl.uint32), 0) * starts


@triton.jit
def in_box(t, h, w, end_t, end_h, end_w, log_t, log_h, log_w, row_starts, frame_starts):
    slots = on_axis(w, end_w, log_w, 0, row_starts) & on_axis(h, end_h, log_h, log_w, frame_starts)
    return slots & on_axis(t, end_t, log_t, log_h + log_w, 1)


@triton.jit
def has_bit(slots, slot):
    return slots & (1 << slot).to(tl.uint32) != 0


@triton.jit
def neighborhood_backward(
    own_qk, own_ov, qk, ov, more_k, more_v, d_qk, d_v, out, lse, d_lse, delta,
    length_t, window_t, stride_t, dilation_t, causal_t, tile_t, tiles_t,
    length_h, window_h, stride_h, dilation_h, causal_h, tile_h, tiles_h,
    length_w, window_w, stride_w, dilation_w, causal_w, tile_w, tiles_w,
    own_length,  # of W. It differs for additional keys, which all of a line of queries see.
    heads, heads_per_key, additional, scale, per_row, per_frame,
    log_t, log_h, log_w, row_starts, frame_starts,  # of the box, as `on_axis` takes them
    own_qk_batch, own_qk_row, own_qk_head, own_ov_batch, own_ov_row, own_ov_head,
    qk_batch, qk_row, qk_head, ov_batch, ov_row, ov_head,
    more_k_batch, more_k_row, more_k_head, more_v_batch, more_v_row, more_v_head,
    ROWS: tl.constexpr, DIM: tl.constexpr, FOR_KEYS: tl.constexpr,
):  # fmt: skip
    row, slot, channels = tl.arange(0, ROWS), tl.arange(0, 32), tl.arange(0, DIM)[None, :]
    index, line_w = take(tl.program_id(0), dilation_w)
    index, line_h = take(index, dilation_h)
    index, line_t = take(index, dilation_t)
    count_t = tl.cdiv(length_t - line_t, dilation_t)
    count_h = tl.cdiv(length_h - line_h, dilation_h)
    count_w = tl.cdiv(length_w - line_w, dilation_w)
    # Programs that run together are neighbours in T and W, and share their halos in L2.
    index, t0 = take(index, tiles_t)
    index, w0 = take(index, tiles_w)
    index, h0 = take(index, tiles_h)
    t0, h0, w0 = t0 * tile_t, h0 * tile_h, w0 * tile_w
    batch, head = take(index, heads)
    batch, head, key_head = batch.to(tl.int64), head.to(tl.int64), head // heads_per_key
    own_head, other_head = (key_head, head) if FOR_KEYS else (head, key_head)

    t, h = row * per_frame >> 16, row * per_row >> 16
    t, h, w = t0 + t, h0 + h - t * tile_h, w0 + row - h * tile_w
    real = (t < tl.minimum(t0 + tile_t, count_t)) & (h < count_h)
    real &= w < tl.cdiv(own_length - line_w, dilation_w)
    from_t, to_t, first_t, end_t = halo(
        t0, tile_t, t, count_t, window_t, stride_t, causal_t, FOR_KEYS
    )
    from_h, to_h, first_h, end_h = halo(
        h0, tile_h, h, count_h, window_h, stride_h, causal_h, FOR_KEYS
    )
    from_w, to_w, first_w, end_w = halo(
        w0, tile_w, w, count_w, window_w, stride_w, causal_w, FOR_KEYS
    )
    origin = (line_t * length_h + line_h) * length_w + line_w
    step_t, step_h = dilation_t * length_h * length_w, dilation_h * length_w
    token = tl.where(real, origin + t * step_t + h * step_h + w * dilation_w, -1)
    own_qk += batch * own_qk_batch + own_head * own_qk_head + channels
    own_ov += batch * own_ov_batch + own_head * own_ov_head + channels
    kept_qk = tl.load(own_qk + token[:, None] * own_qk_row, real[:, None], 0.0)
    kept_ov = tl.load(own_ov + token[:, None] * own_ov_row, real[:, None], 0.0)
    first_query = batch * length_t * length_h * length_w * heads + head
    lse, delta = lse + first_query, delta + first_query
    if not FOR_KEYS:
        at_out = (first_query + token * heads)[:, None] * DIM + channels
        products = kept_ov.to(tl.float32) * tl.load(out + at_out, real[:, None], 0.0).to(tl.float32)
        deltas = tl.sum(products, 1) - tl.load(d_lse + first_query + token * heads, real, 0.0)
        tl.store(delta + token * heads, deltas, real)
        lses = usable_lse(tl.load(lse + token * heads, real, 0.0) * LOG2_E)

    qk += batch * qk_batch + other_head * qk_head + channels
    ov += batch * ov_batch + other_head * ov_head + channels
    box_t, box_h, box_w = 1 << log_t, 1 << log_h, 1 << log_w
    in_t, in_h, in_w = slot >> log_h + log_w, slot >> log_w & box_h - 1, slot & box_w - 1
    in_tokens = origin + in_t * step_t + in_h * step_h + in_w * dilation_w
    box = log_t, log_h, log_w, row_starts, frame_starts

    acc, acc_v = tl.zeros([ROWS, DIM], tl.float32), tl.zeros([ROWS, DIM], tl.float32)
    boxes = tl.cdiv(end_t - first_t, box_t) * tl.cdiv(end_h - first_h, box_h)
    at_t, at_h, at_w = first_t, first_h, first_w
    # One flat loop, so that loads are pipelined across all three axes.
    for _ in range(boxes * tl.cdiv(end_w - first_w, box_w)):
        others = at_t * step_t + at_h * step_h + at_w * dilation_w + in_tokens
        exists = has_bit(in_box(0, 0, 0, end_t - at_t, end_h - at_h, end_w - at_w, *box), slot)
        if FOR_KEYS:
            lses = usable_lse(tl.load(lse + others * heads, exists, 0.0) * LOG2_E)
            deltas = tl.load(delta + others * heads, exists, 0.0)
        slots = in_box(
            from_t - at_t, from_h - at_h, from_w - at_w, to_t - at_t, to_h - at_h, to_w - at_w, *box
        )
        acc, acc_v = backward_step(
            kept_qk, kept_ov,
            tl.load(qk + others[:, None] * qk_row, exists[:, None], 0.0),
            tl.load(ov + others[:, None] * ov_row, exists[:, None], 0.0),
            lses, deltas, has_bit(slots[:, None], slot[None, :]), scale, acc, acc_v, FOR_KEYS,
        )  # fmt: skip
        at_t, at_h, at_w = next_box(
            at_t, at_h, at_w, first_h, first_w, end_h, end_w, box_t, box_h, box_w
        )

    if not FOR_KEYS:
        more_k += batch * more_k_batch + other_head * more_k_head + channels
        more_v += batch * more_v_batch + other_head * more_v_head + channels
        for first in tl.range(0, additional, 32, num_stages=1):
            is_key, keys = first + slot < additional, (first + slot)[:, None]
            acc, acc_v = backward_step(
                kept_qk, kept_ov,
                tl.load(more_k + keys * more_k_row, is_key[:, None], 0.0),
                tl.load(more_v + keys * more_v_row, is_key[:, None], 0.0),
                lses, deltas, is_key[None, :], scale, acc, acc_v, FOR_KEYS,
            )  # fmt: skip

    rows = (batch * length_t * length_h * own_length + token[:, None]) * heads + head
    tl.store(d_qk + rows * DIM + channels, acc * scale, token[:, None] >= 0)
    if FOR_KEYS:
        tl.store(d_v + rows * DIM + channels, acc_v, token[:, None] >= 0)
