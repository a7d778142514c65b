"""Dense attention on BSHD tensors. Three transposes would cost as much host time as the launch."""

import torch
from torch import Tensor

from jitkern._builtin.attention import OP
from jitkern.ops._attention.attention import _check, _refuse_sizes, _refuse_tensors, attend
from jitkern.ops._attention.launch import Call, allocate, plan_attention
from jitkern.ops._shared.checks import MAX_SCALE
from jitkern.ops._shared.plan import Plan
from jitkern.ops._shared.registration import register


def attend_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool,
    scale: float | None,
    precision: str = "16bit",
    has_lse: bool = False,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> list[Tensor]:
    """`attend`, with grouped heads allowed. The lse and the mask have their heads first."""
    is_usual = scale is None or (type(scale) is float and 1 / MAX_SCALE < scale <= MAX_SCALE)
    is_plain = is_usual and mask is None and not (dropout or torch.is_autocast_enabled("cuda"))
    if is_plain and not _refuse_tensors(q, k, v, None) and _has_our_shapes(q, k, v):
        return _on_gpu(q, k, v, None, bool(is_causal), scale, precision, bool(has_lse), True)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return attend(q, k, v, mask, dropout, is_causal, scale, True, precision, has_lse, True)


def _has_our_shapes(q: Tensor, k: Tensor, v: Tensor) -> bool:
    a, b = q.shape, k.shape
    is_whole = len(a) == 4 == len(b) and b == v.shape
    return is_whole and not _refuse_sizes((a[0], a[2], a[1], a[3]), (b[0], b[2], b[1], b[3]), True)


def _by_head(call: Call) -> Call:
    q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
    return call._replace(q=q, k=k, v=v)


def _plan(plan: Plan, call: Call) -> list[Tensor]:
    return plan_attention(plan, _by_head(call))


_on_gpu = register(
    f"{OP}_bshd", Call, lambda x: _check(_by_head(x)), lambda x: allocate(_by_head(x)), _plan
)
