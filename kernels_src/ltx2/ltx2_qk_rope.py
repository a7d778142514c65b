"""RMS norm, query scale and 3D RoPE of Q and K, on [B, T, H, W, heads, 64] tensors.

A program takes ROWS heads of Q and of K along one line of W, so that it has one t and one h. Row p
of `cos_sin` holds the cosine and sine of each pair of channels at position p of that pair's axis.
The outputs are contiguous.
"""

import triton
import triton.language as tl
from ltx2_rounding import rms_norm, rounded


@triton.jit
def _pairs(x):
    return tl.split(tl.reshape(x, (x.shape[0], 32, 2)))


@triton.jit
def _rotate(x, table):
    even, odd = _pairs(x)
    cos, sin = _pairs(table)
    return tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), x.shape)


@triton.jit
def qk_norm_rope(
    q, k, q_weight, k_weight, cos_sin, q_out, k_out, eps, query_scale,
    frames, height, width, heads, h_channel, w_channel,
    q_batch, q_t, q_h, q_w, q_head, k_batch, k_t, k_h, k_w, k_head,
    ROWS: tl.constexpr,
):  # fmt: skip
    line_rows = width * heads
    programs_per_line = tl.cdiv(line_rows, ROWS)
    line = tl.program_id(0) // programs_per_line
    batch, t, h = line // height // frames, line // height % frames, line % height
    row = tl.program_id(0) % programs_per_line * ROWS + tl.arange(0, ROWS)[:, None]
    real = row < line_rows
    w, head = row // heads, row % heads
    channel = tl.arange(0, 64)[None, :]

    q += batch * q_batch + t * q_t + h * q_h + w * q_w + head * q_head + channel
    k += batch * k_batch + t * k_t + h * k_h + w * k_w + head * k_head + channel
    query, key = tl.load(q, mask=real), tl.load(k, mask=real)
    tl.debug_barrier()  # or ptxas, to save registers, starts K's loads only when Q's have landed

    table_t = tl.load(cos_sin + t.to(tl.int64) * 64 + channel)
    table_h = tl.load(cos_sin + h.to(tl.int64) * 64 + channel)
    table_w = tl.load(cos_sin + w.to(tl.int64) * 64 + channel, mask=real)
    table = tl.where(channel < w_channel, tl.where(channel < h_channel, table_t, table_h), table_w)

    query = rms_norm(query.to(tl.float32), tl.load(q_weight + channel).to(tl.float32), eps)
    key = rms_norm(key.to(tl.float32), tl.load(k_weight + channel).to(tl.float32), eps)
    place = (line.to(tl.int64) * line_rows + row) * 64 + channel
    tl.store(q_out + place, _rotate(rounded(query * query_scale), table), mask=real)
    tl.store(k_out + place, _rotate(key, table), mask=real)
