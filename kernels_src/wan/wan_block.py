"""The elementwise work of a Wan block. A program takes one token, in fp32 throughout.

Results are contiguous. Inputs have strides for batch and token, which are 0 where they repeat.
"""

import triton
import triton.language as tl


@triton.jit
def residual_norm(
    x, wide_x, branch, gate, scale, shift, wide_total, more_gate, more_scale, more_shift, out,
    has_wide_x, has_branch, has_gate, has_scale, has_more_gate, has_more_scale,
    tokens, width, eps,
    x_batch, x_token, branch_batch, branch_token, gate_batch, gate_token,
    scale_batch, scale_token, shift_batch, shift_token, more_gate_batch, more_gate_token,
    more_scale_batch, more_scale_token, more_shift_batch, more_shift_token,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """total = x + branch * gate. `out` is layer_norm(total) * scale + shift, or else the total.

    `more_gate` is added to the gate, and so on. The scale's and the shift's come together.
    Inside a block the total stays in fp32, as `wide_total` and then `wide_x`. Rounding it at each
    of a block's three sums is what takes the stock model furthest from an fp32 run.
    """
    row = tl.program_id(0).to(tl.int64)
    batch, token = (
        (tl.program_id(0) // tokens).to(tl.int64),
        (tl.program_id(0) % tokens).to(tl.int64),
    )
    at = tl.arange(0, WIDTH)
    real = at < width
    if has_wide_x:
        values = tl.load(wide_x + batch * x_batch + token * x_token + at, real, 0.0)
    else:
        values = tl.load(x + batch * x_batch + token * x_token + at, real, 0.0).to(tl.float32)
    if has_branch:
        added = tl.load(branch + batch * branch_batch + token * branch_token + at, real, 0.0)
        wide = added.to(tl.float32)
        if has_gate:
            gates = tl.load(gate + batch * gate_batch + token * gate_token + at, real, 0.0)
            if has_more_gate:
                more_gate += batch * more_gate_batch + token * more_gate_token
                gates += tl.load(more_gate + at, real, 0.0)
            wide *= gates
        values += wide
    if has_scale:
        if has_branch:
            tl.store(wide_total + row * width + at, values, real)
        values = tl.where(real, values - tl.sum(values, 0) / width, 0.0)
        values *= tl.rsqrt(tl.sum(values * values, 0) / width + eps)
        scales = tl.load(scale + batch * scale_batch + token * scale_token + at, real)
        shifts = tl.load(shift + batch * shift_batch + token * shift_token + at, real)
        if has_more_scale:
            more_scale += batch * more_scale_batch + token * more_scale_token
            more_shift += batch * more_shift_batch + token * more_shift_token
            scales += tl.load(more_scale + at, real)
            shifts += tl.load(more_shift + at, real)
        values = values * scales + shifts
    tl.store(out + row * width + at, values, real)


@triton.jit
def norm_rope(
    x, weight, cos, sin, out, tokens, heads, eps, x_batch, x_token, cos_token, sin_token,
    WIDTH: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """An RMS norm across all heads, and then each pair of channels turned by the token's angle."""
    HEADS: tl.constexpr = WIDTH // DIM
    row = tl.program_id(0).to(tl.int64)
    batch, token = (
        (tl.program_id(0) // tokens).to(tl.int64),
        (tl.program_id(0) % tokens).to(tl.int64),
    )
    head, channels = tl.arange(0, HEADS)[:, None], tl.arange(0, DIM)[None, :]
    at, real = head * DIM + channels, head < heads
    values = tl.load(x + batch * x_batch + token * x_token + at, real, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / (heads * DIM) + eps)
    values *= tl.load(weight + at, real, 0.0).to(tl.float32)
    even, odd = tl.split(tl.reshape(values, [HEADS, DIM // 2, 2]))
    # The tables give each angle twice, once for each channel of its pair.
    cosine, _ = tl.split(tl.reshape(tl.load(cos + token * cos_token + channels), [1, DIM // 2, 2]))
    _, sine = tl.split(tl.reshape(tl.load(sin + token * sin_token + channels), [1, DIM // 2, 2]))
    turned = tl.join(even * cosine - odd * sine, even * sine + odd * cosine)
    tl.store(out + row * heads * DIM + at, tl.reshape(turned, [HEADS, DIM]), real)
