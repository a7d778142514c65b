"""Portable neighbourhood attention in up to three dimensions, with every option at run time.

A program takes one head of a tile of up to 64 queries, which the host shapes for the grid and the
window. It walks the keys that they see between them, the tile's halo, in unaligned boxes of
BOX_T x BOX_H x BOX_W, with one mask per axis and an online softmax. With dilation d, an axis falls
into d lines that never meet, and positions count along one line.

Raster tensors are [B, T, H, W, heads, DIM]. TILED ones are [B, rows, heads, DIM], with their row
stride passed as that of W: tiles of 4x4x4 for Q and the output, 4x4x8 for K and V, and T fastest
both between tiles and inside one.
"""

import triton
import triton.language as tl


@triton.jit
def place(index, length, dilation, side, tiles):
    """Take an axis out of a program's index: the rest, the line, its length and the first query."""
    line = 0
    if dilation > 1:
        line, index = index % dilation, index // dilation
        length = tl.cdiv(length - line, dilation)
    rest = index // tiles
    return rest, line, length, (index - rest * tiles) * side


@triton.jit
def divide(row, divisor):
    """Exact for both up to 64, and far cheaper than a division for each row."""
    return row * tl.cdiv(1 << 16, divisor) >> 16


@triton.jit
def seen(query, length, window, stride, causal):
    """The first key that a query sees on its line, and how many it sees."""
    query = tl.minimum(query, length - 1)
    lead = query
    if stride > 1:
        lead += tl.where(causal != 0, stride - 1, stride // 2) - query % stride
    first = lead - tl.where(causal != 0, window - 1, window // 2)
    first = tl.maximum(tl.minimum(first, length - window), 0)
    return first, tl.where(causal != 0, query + 1 - first, window)


@triton.jit
def halo(query, side, length, window, stride, causal):
    """The first key that a tile sees on its line, and the end of them."""
    last_first, count = seen(query + side - 1, length, window, stride, causal)
    return seen(query, length, window, stride, causal)[0], last_first + count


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
def attend(queries, keys, values, exists, visible, scale, most, total, mixed):
    """One step of the online softmax, on pointers to keys and values."""
    scores = tl.dot(queries, tl.trans(tl.load(keys, exists[:, None], 0.0))) * scale
    scores = tl.where(visible, scores, float("-inf"))
    raised = tl.maximum(most, tl.max(scores, 1))
    shrink = tl.exp2(most - raised)
    weights = tl.exp2(scores - raised[:, None])
    rows = tl.load(values, exists[:, None], 0.0)
    mixed = tl.dot(weights.to(rows.dtype), rows, mixed * shrink[:, None])
    return raised, total * shrink + tl.sum(weights, 1), mixed


@triton.jit
def neighborhood_attention(
    q, k, v, more_k, more_v, out, lse,
    length_t, window_t, stride_t, dilation_t, causal_t, tile_t, tiles_t,
    length_h, window_h, stride_h, dilation_h, causal_h, tile_h, tiles_h,
    length_w, window_w, stride_w, dilation_w, causal_w, tile_w, tiles_w,
    heads, heads_per_key, additional, has_lse, scale,
    q_batch, q_t, q_h, q_w, q_head,
    k_batch, k_t, k_h, k_w, k_head,
    v_batch, v_t, v_h, v_w, v_head,
    more_k_batch, more_k_row, more_k_head, more_v_batch, more_v_row, more_v_head,
    BOX_T: tl.constexpr, BOX_H: tl.constexpr, BOX_W: tl.constexpr,
    DIM: tl.constexpr, TILED: tl.constexpr,
):  # fmt: skip
    Q_TILE: tl.constexpr = 4 if TILED else 0
    KV_TILE: tl.constexpr = 8 if TILED else 0
    # Programs that run together are neighbours in T and W, and share their halos in L2.
    index, line_t, count_t, t0 = place(tl.program_id(0), length_t, dilation_t, tile_t, tiles_t)
    index, line_w, count_w, w0 = place(index, length_w, dilation_w, tile_w, tiles_w)
    index, line_h, count_h, h0 = place(index, length_h, dilation_h, tile_h, tiles_h)
    batch, head = (index // heads).to(tl.int64), index % heads
    key_head = (head // heads_per_key).to(tl.int64)
    row, channels = tl.arange(0, 64), tl.arange(0, DIM)[None, :]

    t, h = divide(row, tile_h * tile_w), divide(row, tile_w)
    t, h, w = t0 + t, h0 + h - t * tile_h, w0 + row - h * tile_w
    real = (t < tl.minimum(t0 + tile_t, count_t)) & (h < count_h) & (w < count_w)
    from_t, size_t = seen(t, count_t, window_t, stride_t, causal_t)
    from_h, size_h = seen(h, count_h, window_h, stride_h, causal_h)
    from_w, size_w = seen(w, count_w, window_w, stride_w, causal_w)
    t, h, w = line_t + t * dilation_t, line_h + h * dilation_h, line_w + w * dilation_w
    q += batch * q_batch + head.to(tl.int64) * q_head + channels
    at_queries = offsets(t, h, w, q_t, q_h, q_w, tiles_t, tiles_h, Q_TILE)
    queries = tl.load(q + at_queries[:, None], real[:, None], 0.0)
    tokens = 64 * tiles_t * tiles_h * tiles_w if TILED else length_t * length_h * length_w
    token = offsets(t, h, w, length_h * length_w, length_w, 1, tiles_t, tiles_h, Q_TILE)

    first_t, end_t = halo(t0, tile_t, count_t, window_t, stride_t, causal_t)
    first_h, end_h = halo(h0, tile_h, count_h, window_h, stride_h, causal_h)
    first_w, end_w = halo(w0, tile_w, count_w, window_w, stride_w, causal_w)
    boxes = tl.cdiv(end_t - first_t, BOX_T) * tl.cdiv(end_h - first_h, BOX_H)
    k += batch * k_batch + key_head * k_head + line_t * k_t + line_h * k_h + line_w * k_w + channels
    v += batch * v_batch + key_head * v_head + line_t * v_t + line_h * v_h + line_w * v_w + channels
    k_t, k_h, k_w = k_t * dilation_t, k_h * dilation_h, k_w * dilation_w
    v_t, v_h, v_w = v_t * dilation_t, v_h * dilation_h, v_w * dilation_w

    # The maximum starts finite, so that a box with no visible key gives zeros rather than NaN.
    most = tl.full([64], -1e38, tl.float32)
    total = tl.zeros([64], tl.float32)
    mixed = tl.zeros([64, DIM], tl.float32)
    at_t, at_h, at_w = first_t, first_h, first_w
    # One flat loop, so that loads are pipelined across all three axes.
    for _ in range(boxes * tl.cdiv(end_w - first_w, BOX_W)):
        key_t, key_h = at_t + row // (BOX_H * BOX_W), at_h + row // BOX_W % BOX_H
        key_w = at_w + row % BOX_W
        exists = (key_t < end_t) & (key_h < end_h) & (key_w < end_w)
        keys = k + offsets(key_t, key_h, key_w, k_t, k_h, k_w, tiles_t, tiles_h, KV_TILE)[:, None]
        values = v + offsets(key_t, key_h, key_w, v_t, v_h, v_w, tiles_t, tiles_h, KV_TILE)[:, None]
        visible = in_window(key_t, from_t, size_t) & in_window(key_h, from_h, size_h)
        visible &= in_window(key_w, from_w, size_w)
        most, total, mixed = attend(
            queries, keys, values, exists, visible, scale, most, total, mixed
        )

        row_done = at_w + BOX_W >= end_w
        frame_done = row_done & (at_h + BOX_H >= end_h)
        at_w = tl.where(row_done, first_w, at_w + BOX_W)
        at_h = tl.where(frame_done, first_h, tl.where(row_done, at_h + BOX_H, at_h))
        at_t = tl.where(frame_done, at_t + BOX_T, at_t)

    if not TILED:
        more_k += batch * more_k_batch + key_head * more_k_head + channels
        more_v += batch * more_v_batch + key_head * more_v_head + channels
        for first in tl.range(0, additional, 64, num_stages=1):
            is_key, wide = first + row < additional, (first + row).to(tl.int64)[:, None]
            most, total, mixed = attend(
                queries, more_k + wide * more_k_row, more_v + wide * more_v_row,
                is_key, is_key[None, :], scale, most, total, mixed,
            )  # fmt: skip

    rows = (batch * tokens + token) * heads + head
    result = tl.where(real[:, None], mixed / total[:, None], 0.0)
    tl.store(out + rows[:, None] * DIM + channels, result, real[:, None] | TILED)
    if has_lse:
        tl.store(lse + rows, (most + tl.log2(total)) * 0.69314718, real)
