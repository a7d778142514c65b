"""All that Wan's VAE does between two convolutions, in one pass and in fp32.

Tensors are [batch, frames, height, width, channels], and dense. A program makes a run of pixels of
one frame.
"""

import triton
import triton.language as tl


@triton.jit
def conv_input(
    x, bias, residual, gamma, earlier, total, out, latest,
    has_bias, has_residual, has_gamma, has_earlier, has_total, has_silu,
    frames, height, width, channels, history, split, zoom, out_width, out_pixels,
    PIXELS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """total = x + bias + residual, which is then normed with `gamma` and goes through SiLU.

    `out` has the `history` frames of `earlier`, or zeros, and then these. `latest` gets its last
    `history`. Each frame of `x` holds `split` frames side by side in its channels. Each pixel is
    doubled `zoom` times, across and down, and what lies beyond those is zero.
    """
    runs, out_frames = (out_pixels + PIXELS - 1) // PIXELS, history + frames * split
    image = tl.program_id(0) // runs
    batch, frame = (image // out_frames).to(tl.int64), image % out_frames
    pixel = (tl.program_id(0) % runs * PIXELS + tl.arange(0, PIXELS))[:, None]
    channel = tl.arange(0, WIDTH)[None, :]
    at, real = pixel * channels + channel, (pixel < out_pixels) & (channel < channels)
    if frame < history:
        result = tl.zeros([PIXELS, WIDTH], out.dtype.element_ty)
        if has_earlier:
            result = tl.load(earlier + (batch * history + frame) * out_pixels * channels + at, real)
    else:
        source, side = (frame - history) // split, (frame - history) % split * channels
        if out_width != width:
            down, across = pixel // out_width >> zoom, pixel % out_width >> zoom
            pixel = tl.where(across < width, down * width + across, height * width)
        start = (batch * frames + source) * height * width * split * channels + side
        read = pixel * split * channels + channel
        inside = (pixel < height * width) & (channel < channels)
        narrow = tl.load(x + start + read, inside, 0.0)
        added = tl.zeros_like(narrow)
        if has_residual:
            added = tl.load(residual + start + read, inside, 0.0)
        values = narrow.to(tl.float32) + added.to(tl.float32)
        if has_bias:
            values = tl.where(
                inside, values + tl.load(bias + side + channel, channel < channels), 0
            )
        if has_total:
            tl.store(total + start + read, values, inside)
        if has_gamma:
            squares = tl.maximum(tl.sum(values * values, 1), 1e-24)  # `F.normalize`'s eps
            values *= tl.rsqrt(squares / channels)[:, None]
            values *= tl.load(gamma + channel, channel < channels, 0.0)
        if has_silu:
            values /= 1 + tl.exp(-values)
        result = values.to(out.dtype.element_ty)
    tl.store(out + image.to(tl.int64) * out_pixels * channels + at, result, real)
    if frame >= out_frames - history:
        kept = batch * history + frame - (out_frames - history)
        tl.store(latest + kept * out_pixels * channels + at, result, real)
