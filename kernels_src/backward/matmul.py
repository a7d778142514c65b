"""The matrix product of the portable kernels that also take fp32."""

import triton
import triton.language as tl


@triton.jit
def dot(a, b, acc=None):
    """For fp32, three TF32 products. One alone would keep no more bits than fp16 has."""
    return tl.dot(a, b, acc, input_precision="tf32x3" if a.dtype == tl.float32 else None)
