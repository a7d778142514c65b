"""Portable 3D neighbourhood attention, on raster or tiled tokens.

A program takes one head of a 4x4x4 tile of queries, and walks that tile's halo of keys in
unaligned boxes of BOX_T x BOX_H x BOX_W, with one mask per axis and an online softmax.

Raster tensors are [B, T, H, W, heads, DIM]. Tiled ones are [B, rows, heads, DIM], with their row
stride passed as that of W: tiles of 4x4x4 for Q and the output, 4x4x8 for K and V, and T fastest
both between tiles and inside one.
"""

import triton
import triton.language as tl


@triton.jit
def window_start(position, length, window):
    return tl.maximum(tl.minimum(position - window // 2, length - window), 0)


@triton.jit
def box(t, h, w, SIZE_T: tl.constexpr, SIZE_H: tl.constexpr, SIZE_W: tl.constexpr):
    """The coordinates of every token in the box whose first is (t, h, w)."""
    token = tl.arange(0, SIZE_T * SIZE_H * SIZE_W)
    return t + token // (SIZE_H * SIZE_W), h + token // SIZE_W % SIZE_H, w + token % SIZE_W


@triton.jit
def offsets(t, h, w, stride_t, stride_h, stride_w, tiles_t, tiles_h, TILE_W: tl.constexpr):
    """Where tokens lie: in tiles TILE_W wide, or in a raster if that is 0."""
    if TILE_W:
        tile = (w // TILE_W * tiles_h + h // 4) * tiles_t + t // 4
        found = ((tile * TILE_W + w % TILE_W) * 16 + h % 4 * 4 + t % 4).to(tl.int64) * stride_w
    else:
        found = t.to(tl.int64) * stride_t + h.to(tl.int64) * stride_h + w.to(tl.int64) * stride_w
    return found[:, None]


@triton.jit
def in_window(keys, starts, window):
    return (keys[None, :] - starts[:, None]).to(tl.uint32) < window.to(tl.uint32)


@triton.jit
def neighborhood_attention(
    q, k, v, out,
    frames, height, width, window_t, window_h, window_w, heads, scale,
    q_batch, q_t, q_h, q_w, q_head,
    k_batch, k_t, k_h, k_w, k_head,
    v_batch, v_t, v_h, v_w, v_head,
    out_batch, out_t, out_h, out_w, out_head,
    BOX_T: tl.constexpr, BOX_H: tl.constexpr, BOX_W: tl.constexpr,
    DIM: tl.constexpr, TILED: tl.constexpr,
):  # fmt: skip
    Q_TILE: tl.constexpr = 4 if TILED else 0
    KV_TILE: tl.constexpr = 8 if TILED else 0
    tiles_t, tiles_h, tiles_w = tl.cdiv(frames, 4), tl.cdiv(height, 4), tl.cdiv(width, 4)
    # Programs that run together are neighbours in T and W, and share their halos in L2.
    tile = tl.program_id(0) % (tiles_t * tiles_w * tiles_h)
    sequence = tl.program_id(0) // (tiles_t * tiles_w * tiles_h)
    batch, head = (sequence // heads).to(tl.int64), (sequence % heads).to(tl.int64)
    t0, w0, h0 = tile % tiles_t * 4, tile // tiles_t % tiles_w * 4, tile // (tiles_t * tiles_w) * 4
    channels = tl.arange(0, DIM)[None, :]
    q += batch * q_batch + head * q_head + channels
    k += batch * k_batch + head * k_head + channels
    v += batch * v_batch + head * v_head + channels
    out += batch * out_batch + head * out_head + channels

    t, h, w = box(t0, h0, w0, 4, 4, 4)
    real = ((t < frames) & (h < height) & (w < width))[:, None]
    queries = tl.load(q + offsets(t, h, w, q_t, q_h, q_w, tiles_t, tiles_h, Q_TILE), real, 0.0)
    start_t = window_start(t, frames, window_t)
    start_h = window_start(h, height, window_h)
    start_w = window_start(w, width, window_w)

    first_t = window_start(t0, frames, window_t)
    first_h = window_start(h0, height, window_h)
    first_w = window_start(w0, width, window_w)
    end_h = window_start(h0 + 3, height, window_h) + window_h
    end_w = window_start(w0 + 3, width, window_w) + window_w
    boxes_t = tl.cdiv(window_start(t0 + 3, frames, window_t) + window_t - first_t, BOX_T)
    boxes = boxes_t * tl.cdiv(end_h - first_h, BOX_H) * tl.cdiv(end_w - first_w, BOX_W)

    # The maximum starts finite, so that a box with no visible key gives zeros rather than NaN.
    most = tl.full([64], -1e38, tl.float32)
    total = tl.zeros([64], tl.float32)
    mixed = tl.zeros([64, DIM], tl.float32)
    at_t, at_h, at_w = first_t, first_h, first_w
    # One flat loop, so that loads are pipelined across all three axes.
    for _ in range(boxes):
        key_t, key_h, key_w = box(at_t, at_h, at_w, BOX_T, BOX_H, BOX_W)
        exists = ((key_t < frames) & (key_h < end_h) & (key_w < end_w))[:, None]
        at_keys = offsets(key_t, key_h, key_w, k_t, k_h, k_w, tiles_t, tiles_h, KV_TILE)
        at_values = offsets(key_t, key_h, key_w, v_t, v_h, v_w, tiles_t, tiles_h, KV_TILE)
        scores = tl.dot(queries, tl.trans(tl.load(k + at_keys, exists, 0.0))) * scale
        seen = in_window(key_t, start_t, window_t) & in_window(key_h, start_h, window_h)
        scores = tl.where(seen & in_window(key_w, start_w, window_w), scores, float("-inf"))

        raised = tl.maximum(most, tl.max(scores, 1))
        shrink = tl.exp2(most - raised)
        weights = tl.exp2(scores - raised[:, None])
        values = tl.load(v + at_values, exists, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None])
        total = total * shrink + tl.sum(weights, 1)
        most = raised

        row_done = at_w + BOX_W >= end_w
        frame_done = row_done & (at_h + BOX_H >= end_h)
        at_w = tl.where(row_done, first_w, at_w + BOX_W)
        at_h = tl.where(frame_done, first_h, tl.where(row_done, at_h + BOX_H, at_h))
        at_t = tl.where(frame_done, at_t + BOX_T, at_t)

    result = tl.where(real, mixed / total[:, None], 0.0)
    at_out = offsets(t, h, w, out_t, out_h, out_w, tiles_t, tiles_h, Q_TILE)
    tl.store(out + at_out, result, real | TILED)
