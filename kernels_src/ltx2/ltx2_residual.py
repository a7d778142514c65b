"""Residual sums, alone or followed by RMS norm and modulation. The outputs are contiguous.

A program takes ROWS rows of 256 channels, and starts all its loads before it uses any.
"""

import triton
import triton.language as tl
from ltx2_rounding import rms_norm, rounded


@triton.jit
def _load(pointer, mask):
    return tl.load(pointer, mask=mask).to(tl.float32)


@triton.jit
def residual_norm(
    x, a, b, weight, scale, shift, out, eps, has_b, rows,
    x_batch, x_row, a_batch, a_row, b_batch, b_row, scale_batch, shift_batch,
    ROWS: tl.constexpr,
):  # fmt: skip
    """On [B, rows, 256] tensors. A program stays within one batch entry."""
    programs_per_batch = tl.cdiv(rows, ROWS)
    batch = (tl.program_id(0) // programs_per_batch).to(tl.int64)
    row = tl.program_id(0) % programs_per_batch * ROWS + tl.arange(0, ROWS)[:, None]
    real = row < rows
    # Loaded as single rows, the weights would go through shared memory to reach this layout.
    channel = tl.broadcast_to(tl.arange(0, 256)[None, :], (ROWS, 256))

    first = _load(x + batch * x_batch + row * x_row + channel, real)
    second = _load(a + batch * a_batch + row * a_row + channel, real)
    third = _load(b + batch * b_batch + row * b_row + channel, row < rows * has_b)
    gain = tl.load(weight + channel).to(tl.float32)
    factor = rounded(1.0 + tl.load(scale + batch * scale_batch + channel).to(tl.float32))
    offset = tl.load(shift + batch * shift_batch + channel).to(tl.float32)

    total = rounded(first + second)
    normed = rms_norm(tl.where(has_b != 0, rounded(total + third), total), gain, eps)
    tl.store(out + (batch * rows + row) * 256 + channel, rounded(normed * factor) + offset, real)


@triton.jit
def _add3(x, a, b, c, out, real):
    first, second, third, fourth = _load(x, real), _load(a, real), _load(b, real), _load(c, real)
    tl.store(out, rounded(rounded(first + second) + third) + fourth, mask=real)


@triton.jit
def residual_add3(
    x, a, b, c, out, whole, leftover, width, x_row, a_row, b_row, c_row, ROWS: tl.constexpr
):
    """On `whole` elements in rows of `width`, the last of which may be short.

    Only dense inputs have a `leftover`: the last few elements, which do not fill 16 bytes.
    """
    programs_across = tl.cdiv(width, 256)
    row = (tl.program_id(0) // programs_across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % programs_across * 256 + tl.arange(0, 256)[None, :]
    place = row * width + column
    _add3(
        x + row * x_row + column,
        a + row * a_row + column,
        b + row * b_row + column,
        c + row * c_row + column,
        out + place,
        (column < width) & (place < whole),
    )
    if tl.program_id(0) == 0:
        last = whole + tl.arange(0, 8)
        _add3(x + last, a + last, b + last, c + last, out + last, last < whole + leftover)
