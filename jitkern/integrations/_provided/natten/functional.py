"""NATTEN's functions. Its arguments for tuning have no effect, and a scale of 0 is the default."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitkern import ops
from jitkern.integrations._provided import lacks, naming_jitkern, refuse_attributes
from jitkern.ops._attention.bshd import attend_bshd
from jitkern.ops._neighborhood.natten import Flags, Sizes

_BY_AXES = {4: ops.na1d, 5: ops.na2d, 6: ops.na3d}

__getattr__ = refuse_attributes("natten.functional")


@naming_jitkern
def neighborhood_attention_generic(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Sizes,
    stride: Sizes = 1,
    dilation: Sizes = 1,
    is_causal: Flags | None = False,
    scale: float | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    attention_kwargs: object = None,
    backend: object = None,
    q_tile_shape: object = None,
    kv_tile_shape: object = None,
    backward_q_tile_shape: object = None,
    backward_kv_tile_shape: object = None,
    backward_kv_splits: object = None,
    backward_use_pt_reduction: bool = False,
    run_persistent_kernel: bool = True,
    kernel_schedule: object = None,
    torch_compile: bool = False,
    return_lse: bool = False,
) -> Any:
    if (op := _BY_AXES.get(query.ndim)) is None:
        raise ValueError(f"natten takes a grid of 1 to 3 axes, not {list(query.shape)}")
    options = kernel_size, stride, dilation, is_causal, scale or None
    more = additional_keys, additional_values
    return _uncast(op)(query, key, value, *options, *more, return_lse=return_lse)


na1d = na2d = na3d = neighborhood_attention_generic
merge_attentions = naming_jitkern(ops.merge_attentions)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    scale: float | None = None,
    seqlens_Q: Tensor | None = None,
    seqlens_KV: Tensor | None = None,
    cumulative_seqlen_Q: Tensor | None = None,
    cumulative_seqlen_KV: Tensor | None = None,
    max_seqlen_Q: int | None = None,
    max_seqlen_KV: int | None = None,
    backend: object = None,
    q_tile_size: object = None,
    kv_tile_size: object = None,
    backward_q_tile_size: object = None,
    backward_kv_tile_size: object = None,
    backward_kv_splits: object = None,
    backward_use_pt_reduction: bool = False,
    run_persistent_kernel: bool = True,
    kernel_schedule: object = None,
    torch_compile: bool = False,
    return_lse: bool = False,
) -> Any:
    for lengths in (seqlens_Q, seqlens_KV, cumulative_seqlen_Q, cumulative_seqlen_KV):
        if lengths is not None:
            raise NotImplementedError(lacks("natten.attention with variable lengths"))
    options = is_causal, scale or None, "16bit", return_lse
    out, *lse = _uncast(attend_bshd)(query, key, value, *options)
    return (out, lse[0].transpose(1, 2).contiguous()) if return_lse else out


def _uncast(op: Callable[..., Any]) -> Callable[..., Any]:
    """Autocast leaves NATTEN's inputs as they are."""
    return partial(_without_autocast, op) if torch.is_autocast_enabled("cuda") else op


def _without_autocast(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cuda", enabled=False):
        return op(*args, **kwargs)
