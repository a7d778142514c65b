"""The small kernels on which launch and start-up times are compared."""

import triton
import triton.language as tl


@triton.jit
def gather(source, out, indices, width, source_stride, out_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(source + tl.load(indices + row) * source_stride + columns, mask=inside)
    tl.store(out + row * out_stride + columns, values, mask=inside)


@triton.jit
def gather_mapped(source, out, indices, width, source_stride, out_stride, BLOCK: tl.constexpr):
    """The same with two tensor maps, which know the width and the strides themselves."""
    row = tl.program_id(0)
    out.store([row, 0], source.load([tl.load(indices + row).to(tl.int32), 0]))
