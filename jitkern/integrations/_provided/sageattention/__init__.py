"""jitkern's stand-in for SageAttention.

The forms that multiply the values in 16 bits promise more accuracy than our 8 bits have, so they
run in 16. Arguments that choose how to quantise have no effect.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from jitkern._base.environment import PACKAGES
from jitkern.integrations._provided import refuse_attributes
from jitkern.ops._attention.attention import attend
from jitkern.ops._attention.bshd import attend_bshd

__version__ = PACKAGES["sageattention"]
__getattr__ = refuse_attributes("sageattention")


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: str,
    is_causal: bool,
    scale: float | None,
    has_lse: bool,
    mask: Tensor | None,
    precision: str,
) -> Any:
    if layout == "NHD":
        results = attend_bshd(q, k, v, is_causal, scale, precision, has_lse, mask)
    elif layout == "HND":
        results = attend(q, k, v, mask, 0.0, is_causal, scale, True, precision, has_lse, False)
    else:
        raise ValueError(f'jitkern\'s sageattention takes "HND" or "NHD", not {layout!r:.80}')
    return tuple(results) if has_lse else results[0]


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    mask = kwargs.get("attn_mask")
    return _attend(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, mask, "8bit")


def _cuda_form(precision: str, accumulator: str) -> Any:
    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        tensor_layout: str = "HND",
        is_causal: bool = False,
        qk_quant_gran: str = "per_thread",
        sm_scale: float | None = None,
        pv_accum_dtype: str = accumulator,
        smooth_k: bool = True,
        smooth_v: bool = False,
        return_lse: bool = False,
        **kwargs: Any,
    ) -> Any:
        mask = kwargs.get("attn_mask")
        return _attend(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, mask, precision)

    return attention


sageattn_qk_int8_pv_fp16_cuda = _cuda_form("16bit", "fp32")
sageattn_qk_int8_pv_fp8_cuda = _cuda_form("8bit", "fp32+fp16")


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    return _attend(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask, "16bit")


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor:
    """One call for each sequence, so this waits for the device to learn their lengths."""
    out = torch.zeros_like(q, memory_format=torch.contiguous_format)
    queries, keys = (
        [slice(*pair) for pair in pairwise(ends.tolist())] for ends in (cu_seqlens_q, cu_seqlens_k)
    )
    for own, seen in zip(queries, keys, strict=True):
        if own.start < own.stop and seen.start < seen.stop:
            tensors = q[None, own], k[None, seen], v[None, seen]
            out[own] = _attend(*tensors, "NHD", is_causal, sm_scale, False, None, "16bit")[0]
    return out
