"""Dense attention, with the arguments of PyTorch's `scaled_dot_product_attention`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from jitkern._builtin.attention import OP
from jitkern._builtin.common import DIMS
from jitkern.ops._attention.in_torch import attend_in_torch
from jitkern.ops._attention.launch import Call, allocate, plan_attention
from jitkern.ops._block_sparse.keys import parse_precision
from jitkern.ops._shared import checks
from jitkern.ops._shared.checks import HALF_DTYPES, MAX_COUNT, MAX_SCALE
from jitkern.ops._shared.implementations import note_choice
from jitkern.ops._shared.registration import register


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    precision: str = "16bit",
    return_lse: bool = False,
) -> Any:
    """`scaled_dot_product_attention`, on our kernels wherever they take the call and are faster.

    Any other call goes to PyTorch, and `explain` says why. So `precision="8bit"` allows matmuls in
    8 bits, which are less accurate, and does not demand them. With `return_lse` the result is
    `(out, lse)`, where `lse` is each query's natural log-sum-exp, in fp32.
    """
    options = dropout_p, is_causal, scale, enable_gqa, precision, return_lse
    results = attend(query, key, value, attn_mask, *options, False)
    return tuple(results) if return_lse else results[0]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    precision: str,
    has_lse: bool,
    is_bshd: bool,
) -> list[Tensor]:
    """The output, which with `is_bshd` has its tokens before its heads, and perhaps the lse."""
    precision, scale = parse_precision(precision), None if scale is None else float(scale)
    if torch.is_autocast_enabled("cuda"):
        q, k, v, mask = map(_autocast, (q, k, v, mask))
    reason = (
        "it has no dropout" if dropout else _refuse(q, k, v, mask, is_causal, scale, enable_gqa)
    )
    if not reason:
        return _on_gpu(q, k, v, mask, bool(is_causal), scale, precision, bool(has_lse), is_bshd)
    note_choice("torch", {"jitkern": reason}, OP)
    options = dropout, bool(is_causal), scale, enable_gqa, has_lse, is_bshd
    return attend_in_torch(q, k, v, mask, *options)


def _autocast(x: Any) -> Any:
    """As autocast treats the arguments of PyTorch's function."""
    is_cast = isinstance(x, Tensor) and x.is_cuda and x.is_floating_point()
    return x.to(torch.get_autocast_dtype("cuda")) if is_cast and x.dtype != torch.float64 else x


def _refuse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> str:
    """Why our kernels cannot take a call, if so. PyTorch then names whatever is wrong with it."""
    if scale is not None and not 1 / MAX_SCALE < scale <= MAX_SCALE:
        return "it needs a positive scale"
    reason = _refuse_tensors(q, k, v, mask) or _refuse_shapes(q, k, v, enable_gqa)
    if reason or mask is None:
        return reason
    return "it takes no mask beside is_causal" if is_causal else _refuse_mask(mask, q, k)


def _refuse_tensors(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str:
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return "it has no rule for vmap or for forward-mode derivatives"
    is_recorded = torch.is_grad_enabled()
    for x in (q, k, v) if mask is None else (q, k, v, mask):
        if not isinstance(x, Tensor) or x.is_nested or hasattr(x, "__tensor_flatten__"):
            return "it takes plain, dense tensors"
        if not checks.on_gpu(x) or x.device != q.device:
            return "it takes tensors on one CUDA device"
        if is_recorded and x.requires_grad:
            return "an input needs a gradient"
    if q.dtype not in HALF_DTYPES or not q.dtype == k.dtype == v.dtype:
        return "it takes bfloat16 or float16"
    return ""


def _refuse_shapes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> str:
    shape, key_shape = q.shape, k.shape
    if len(shape) != 4 or len(key_shape) != 4 or key_shape != v.shape:
        return "it takes four axes, and keys and values of one shape"
    return _refuse_sizes(shape, key_shape, enable_gqa)


def _refuse_sizes(shape: tuple[int, ...], key_shape: tuple[int, ...], enable_gqa: bool) -> str:
    (batch, heads, queries, dim), (key_batch, key_heads, keys, key_dim) = shape, key_shape
    if not (0 < batch * heads * queries <= MAX_COUNT // 2 and 0 < keys <= MAX_COUNT // 2):
        return "it takes from 1 to 2**30 - 1 queries in all, and as many keys a head"
    is_grouped = enable_gqa and key_heads > 0 and heads % key_heads == 0
    if batch != key_batch or dim != key_dim or (heads != key_heads and not is_grouped):
        return "it takes no keys that are broadcast"
    if dim % 8 or not 0 < dim <= DIMS[-1]:
        return "it takes head sizes that are multiples of 8, up to 128"
    return ""


def _refuse_mask(mask: Tensor, q: Tensor, k: Tensor) -> str:
    pairs = zip(mask.shape[::-1], (*q.shape[:3], k.shape[2])[::-1], strict=False)
    if not 0 < mask.dim() <= 4 or any(n != 1 and n != whole for n, whole in pairs):
        return "it takes a mask that broadcasts to the scores"
    if mask.dim() > 1 and mask.shape[-2] != 1 and mask.stride(-2) != 0:
        return "it takes only a mask of keys, which is the same for every query"
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        return "it takes a mask of bool, float32 or the query's dtype"
    return ""


def _check(call: Call) -> None:
    """For those who call the registered op themselves."""
    if reason := _refuse(*call[:6], enable_gqa=True):
        raise ValueError(f"{OP} cannot run this call, since {reason}")


_on_gpu = register(OP, Call, _check, allocate, plan_attention)
