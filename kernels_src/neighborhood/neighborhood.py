"""Portable neighbourhood attention in up to three dimensions, with every option at run time.

A program takes one head of a tile of up to QUERIES, which the host shapes for the grid and the
window. It walks the keys that they see between them, the tile's halo, in unaligned boxes of
BOX_T x BOX_H x BOX_W, with one mask per axis and an online softmax. With dilation d, an axis falls
into d lines that never meet, and positions count along one line.

Raster tensors are [B, T, H, W, heads, DIM]. TILED ones are [B, rows, heads, DIM], with their row
stride passed as that of W: tiles of 4x4x4 for Q and the output, 4x4x8 for K and V, and T fastest
both between tiles and inside one.
"""

import triton
import triton.language as tl
from matmul import dot


@triton.jit
def take(index, count):
    """What is left of an index once its last digit is taken, and that digit."""
    rest = (index.to(tl.uint32) // count.to(tl.uint32)).to(tl.int32)
    return rest, index - rest * count


@triton.jit
def lead(query, stride, causal):
    """The query whose window this one shares."""
    return query + tl.where(causal != 0, stride - 1, stride // 2) - query % stride


@triton.jit
def seen(query, leader, length, window, causal):
    """The first key that a query sees on its line, and how many it sees."""
    first = leader - tl.where(causal != 0, window - 1, window // 2)
    first = tl.maximum(tl.minimum(first, length - window), 0)
    return first, tl.where(causal != 0, query + 1 - first, window)


@triton.jit
def halo(start, side, queries, length, window, stride, causal):
    """On one line: what `seen` gives for a tile's queries, and the first and end of its halo."""
    last = tl.minimum(start + side, length) - 1
    start, queries = tl.minimum(start, last), tl.minimum(queries, last)
    leaders, first_leader, last_leader = queries, start, last
    if stride > 1:
        leaders = lead(queries, stride, causal)
        first_leader, last_leader = lead(start, stride, causal), lead(last, stride, causal)
    firsts, counts = seen(queries, leaders, length, window, causal)
    last_first, last_count = seen(last, last_leader, length, window, causal)
    first = seen(start, first_leader, length, window, causal)[0]
    return firsts, counts, first, last_first + last_count


@triton.jit
def in_window(keys, first, count):
    return (keys[None, :] - first[:, None]).to(tl.uint32) < count[:, None].to(tl.uint32)


@triton.jit
def offsets(t, h, w, step_t, step_h, step_w, tiles_t, tiles_h, TILE_W: tl.constexpr):
    """Where tokens lie: in tiles TILE_W wide, or in a raster if that is 0."""
    if TILE_W:
        tile = (w // TILE_W * tiles_h + h // 4) * tiles_t + t // 4
        found = ((tile * TILE_W + w % TILE_W) * 16 + h % 4 * 4 + t % 4).to(tl.int64) * step_w
    else:
        found = t.to(tl.int64) * step_t + h.to(tl.int64) * step_h + w.to(tl.int64) * step_w
    return found


@triton.jit
def next_box(t, h, w, first_h, first_w, end_h, end_w, box_t, box_h, box_w):
    """Where the box after this one starts, with W fastest."""
    row_done = w + box_w >= end_w
    frame_done = row_done & (h + box_h >= end_h)
    w = tl.where(row_done, first_w, w + box_w)
    h = tl.where(frame_done, first_h, tl.where(row_done, h + box_h, h))
    return tl.where(frame_done, t + box_t, t), h, w


@triton.jit
def softmax_step(queries, keys, values, exists, visible, scale, row_max, row_sum, acc):
    """One step of the online softmax, on pointers to keys and values."""
    scores = dot(queries, tl.trans(tl.load(keys, exists[:, None], 0.0))) * scale
    scores = tl.where(visible, scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    rescale = tl.exp2(row_max - new_max)
    weights = tl.exp2(scores - new_max[:, None])
    rows = tl.load(values, exists[:, None], 0.0)
    acc = dot(weights.to(rows.dtype), rows, acc * rescale[:, None])
    return new_max, row_sum * rescale + tl.sum(weights, 1), acc


@triton.jit
def neighborhood_attention(
    q, k, v, more_k, more_v, out, lse,
    length_t, window_t, stride_t, dilation_t, causal_t, tile_t, tiles_t,
    length_h, window_h, stride_h, dilation_h, causal_h, tile_h, tiles_h,
    length_w, window_w, stride_w, dilation_w, causal_w, tile_w, tiles_w,
    heads, heads_per_key, additional, has_lse, scale,
    per_row, per_frame,  # 2^16 over the tokens in a row and a frame of the tile, rounded up
    q_batch, q_t, q_h, q_w, q_head,
    k_batch, k_t, k_h, k_w, k_head,
    v_batch, v_t, v_h, v_w, v_head,
    more_k_batch, more_k_row, more_k_head, more_v_batch, more_v_row, more_v_head,
    BOX_T: tl.constexpr, BOX_H: tl.constexpr, BOX_W: tl.constexpr,
    DIM: tl.constexpr, TILED: tl.constexpr, QUERIES: tl.constexpr,
):  # fmt: skip
    Q_TILE: tl.constexpr = 4 if TILED else 0
    KV_TILE: tl.constexpr = 8 if TILED else 0
    KEYS: tl.constexpr = BOX_T * BOX_H * BOX_W
    row, slot, channels = tl.arange(0, QUERIES), tl.arange(0, KEYS), tl.arange(0, DIM)[None, :]
    index, count_t, count_h, count_w = tl.program_id(0), length_t, length_h, length_w
    line_t, line_h, line_w = 0, 0, 0
    if dilation_t * dilation_h * dilation_w > 1:
        index, line_w = take(index, dilation_w)
        index, line_h = take(index, dilation_h)
        index, line_t = take(index, dilation_t)
        count_t = tl.cdiv(length_t - line_t, dilation_t)
        count_h = tl.cdiv(length_h - line_h, dilation_h)
        count_w = tl.cdiv(length_w - line_w, dilation_w)
        k += line_t * k_t + line_h * k_h + line_w * k_w
        v += line_t * v_t + line_h * v_h + line_w * v_w
        k_t, k_h, k_w = k_t * dilation_t, k_h * dilation_h, k_w * dilation_w
        v_t, v_h, v_w = v_t * dilation_t, v_h * dilation_h, v_w * dilation_w
    # Programs that run together are neighbours in T and W, and share their halos in L2.
    index, t0 = take(index, tiles_t)
    index, w0 = take(index, tiles_w)
    index, h0 = take(index, tiles_h)
    t0, h0, w0 = t0 * tile_t, h0 * tile_h, w0 * tile_w
    batch, head = take(index, heads)
    batch, key_head = batch.to(tl.int64), take(head, heads_per_key)[0].to(tl.int64)

    t, h = row * per_frame >> 16, row * per_row >> 16
    t, h, w = t0 + t, h0 + h - t * tile_h, w0 + row - h * tile_w
    real = (t < tl.minimum(t0 + tile_t, count_t)) & (h < count_h) & (w < count_w)
    from_t, size_t, first_t, end_t = halo(t0, tile_t, t, count_t, window_t, stride_t, causal_t)
    from_h, size_h, first_h, end_h = halo(h0, tile_h, h, count_h, window_h, stride_h, causal_h)
    from_w, size_w, first_w, end_w = halo(w0, tile_w, w, count_w, window_w, stride_w, causal_w)
    t, h, w = line_t + t * dilation_t, line_h + h * dilation_h, line_w + w * dilation_w
    q += batch * q_batch + head.to(tl.int64) * q_head + channels
    at_queries = offsets(t, h, w, q_t, q_h, q_w, tiles_t, tiles_h, Q_TILE)
    queries = tl.load(q + at_queries[:, None], real[:, None], 0.0)
    tokens = 64 * tiles_t * tiles_h * tiles_w if TILED else length_t * length_h * length_w
    token = offsets(t, h, w, length_h * length_w, length_w, 1, tiles_t, tiles_h, Q_TILE)
    token = tl.where(real, token, ~token).to(tl.int32)  # so that one register a row holds both

    k += batch * k_batch + key_head * k_head + channels
    v += batch * v_batch + key_head * v_head + channels
    boxes = tl.cdiv(end_t - first_t, BOX_T) * tl.cdiv(end_h - first_h, BOX_H)

    # The maximum starts finite, so that a box with no visible key gives zeros rather than NaN.
    row_max = tl.full([QUERIES], -1e38, tl.float32)
    row_sum = tl.zeros([QUERIES], tl.float32)
    acc = tl.zeros([QUERIES, DIM], tl.float32)
    at_t, at_h, at_w = first_t, first_h, first_w
    # One flat loop, so that loads are pipelined across all three axes.
    for _ in range(boxes * tl.cdiv(end_w - first_w, BOX_W)):
        key_t, key_h = at_t + slot // (BOX_H * BOX_W), at_h + slot // BOX_W % BOX_H
        key_w = at_w + slot % BOX_W
        exists = (key_t < end_t) & (key_h < end_h) & (key_w < end_w)
        keys = k + offsets(key_t, key_h, key_w, k_t, k_h, k_w, tiles_t, tiles_h, KV_TILE)[:, None]
        values = v + offsets(key_t, key_h, key_w, v_t, v_h, v_w, tiles_t, tiles_h, KV_TILE)[:, None]
        visible = in_window(key_t, from_t, size_t) & in_window(key_h, from_h, size_h)
        visible &= in_window(key_w, from_w, size_w)
        row_max, row_sum, acc = softmax_step(
            queries, keys, values, exists, visible, scale, row_max, row_sum, acc
        )
        at_t, at_h, at_w = next_box(
            at_t, at_h, at_w, first_h, first_w, end_h, end_w, BOX_T, BOX_H, BOX_W
        )

    if not TILED:
        more_k += batch * more_k_batch + key_head * more_k_head + channels
        more_v += batch * more_v_batch + key_head * more_v_head + channels
        for first in tl.range(0, additional, KEYS, num_stages=1):
            is_key, wide = first + slot < additional, (first + slot).to(tl.int64)[:, None]
            row_max, row_sum, acc = softmax_step(
                queries, more_k + wide * more_k_row, more_v + wide * more_v_row,
                is_key, is_key[None, :], scale, row_max, row_sum, acc,
            )  # fmt: skip

    real = token >= 0
    rows = (batch * tokens + tl.where(real, token, ~token)) * heads + head
    result = tl.where(real[:, None], acc / row_sum[:, None], 0.0)
    tl.store(out + rows[:, None] * DIM + channels, result, real[:, None] | TILED)
    if has_lse:
        tl.store(lse + rows, (row_max + tl.log2(row_sum)) * 0.69314718, real)
