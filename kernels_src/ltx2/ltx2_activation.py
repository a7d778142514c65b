"""gate = silu(gate) * up, in place, on dense tensors."""

import triton
import triton.language as tl
from ltx2_rounding import rounded
from triton.language.extra import libdevice


@triton.jit
def silu_multiply(gate, up, count, BLOCK: tl.constexpr):
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = place < count
    x = tl.load(gate + place, mask=real, other=1.0).to(tl.float32)
    factor = tl.load(up + place, mask=real).to(tl.float32)
    # Triton's own exp and division are approximate, and a few bf16 inputs fall next to a tie.
    silu = tl.div_rn(x, 1.0 + libdevice.exp(-x))
    tl.store(gate + place, rounded(silu) * factor, mask=real)
