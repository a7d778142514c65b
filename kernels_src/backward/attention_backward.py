"""The step that the portable backward kernels share.

A program keeps rows of its *own* side, and reads the rows of the *other* side that meet them. Own
is Q and dO, or with FOR_KEYS it is K and V. `qk` is Q or K, and `ov` is dO or V. No program adds
to another's sums, so the gradients are the same from run to run.
"""

import triton
import triton.language as tl
from matmul import dot

LOG2_E = tl.constexpr(1.4426950408889634)
# In base 2. Weights are found again as exp2(logit - lse), so the rounding of either is their
# relative error. Past this, it would be more than a hundredth.
LARGEST_LSE = tl.constexpr(2.0**16 * 1.4426950408889634)


@triton.jit
def usable_lse(lse):
    """A base 2 `lse`, or NaN if it is too large: a loss scaler sees that, and not a wrong value."""
    return tl.where(tl.abs(lse) <= LARGEST_LSE, lse, float("nan"))


@triton.jit
def backward_step(
    own_qk, own_ov, qk, ov, lse, delta, visible, scale, d_qk, d_v, FOR_KEYS: tl.constexpr
):  # fmt: skip
    """`lse`, in base 2, and `delta` belong to the queries. `d_qk` still lacks the scale."""
    lse, delta = tl.expand_dims(lse, 1 - FOR_KEYS), tl.expand_dims(delta, 1 - FOR_KEYS)
    logits = dot(own_qk, tl.trans(qk)) * (scale * LOG2_E) - lse
    # No weight passes 1, however the lse was rounded.
    weights = tl.where(visible, tl.exp2(tl.minimum(logits, 0.0, tl.PropagateNan.ALL)), 0.0)
    ds = weights * (dot(own_ov, tl.trans(ov)) - delta)
    if FOR_KEYS:
        d_v = dot(weights.to(ov.dtype), ov, d_v)
    return dot(ds.to(qk.dtype), qk, d_qk), d_v
