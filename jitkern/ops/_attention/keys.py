"""The passes before dense attention: a survey of its mask, and keys and values in 8 bits."""

import math
from typing import Any

import torch
from torch import Tensor

from jitkern._builtin import attention as kernels
from jitkern._builtin.attention import KEYS
from jitkern._builtin.block_sparse import STATISTICS, TOKEN_AXES
from jitkern._builtin.common import ceil_div
from jitkern.ops._block_sparse.choices import without_repeats
from jitkern.ops._block_sparse.pooling import INT8_VALUES
from jitkern.ops._shared.plan import Plan, strides

# Many models mask with a bias of -10,000. No logit that 8 bits can hold makes up this much.
_REACH_OF_8_BITS = 4096.0

_NO_MASK = {"tiles": None, "counts": None, "biases": None, "mask_batch": 0, "mask_head": 0}


def mask_rows(mask: Tensor, keys: int) -> Tensor:
    """`[batch, heads, keys]` from a mask of keys, with 1 for an axis along which it repeats."""
    (rows,) = without_repeats(mask[(None,) * (4 - mask.dim())][:, :, 0])
    return rows.expand(-1, -1, keys)


def survey_mask(plan: Plan, rows: Tensor | None, is_8bit: bool) -> dict[str, Any]:
    """The arguments by which the kernels know a mask (attention_mask.py)."""
    if rows is None:
        return _NO_MASK | {"has_mask": 0}
    (batch, heads, keys), kv_tiles = rows.shape, ceil_div(rows.shape[2], KEYS)
    rows = rows.view(torch.uint8) if rows.dtype == torch.bool else rows
    lists = {
        "tiles": plan.empty((batch, heads, kv_tiles), torch.int32),
        "counts": plan.empty((batch, heads, 2), torch.int32),
        "biases": plan.empty((batch, heads, kv_tiles * KEYS), torch.float32),
    }
    plan.launch(
        kernels.SURVEY_MASK.variant(MASK=rows.dtype),
        batch * heads,
        mask=rows,
        heads=heads,
        keys=keys,
        reach=_REACH_OF_8_BITS if is_8bit else math.inf,
        **lists,
        **strides(("batch", "head", "key"), mask=rows[..., None]),
    )
    return lists | {"has_mask": 1, "mask_batch": heads * (batch > 1), "mask_head": int(heads > 1)}


def quantise(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, dim: int, mask: dict[str, Any], values: torch.dtype
) -> dict[str, Tensor]:
    """From aligned tensors, the arguments of an 8-bit kernel whose heads have `dim` channels."""
    batch, key_heads, keys, head_size = k.shape
    shape = batch, key_heads, ceil_div(keys, KEYS) * KEYS, dim
    statistics = plan.empty((batch, key_heads, STATISTICS, dim), torch.float32)
    common = {"k": k, "v": v, "statistics": statistics, **strides(TOKEN_AXES, k=k, v=v), **mask}
    common |= {"key_heads": key_heads, "keys": keys, "head_size": head_size}
    plan.launch(
        kernels.SAMPLE.variant(k.dtype, DIM=dim),
        2 * batch * key_heads,
        has_integer_values=int(values == INT8_VALUES),
        heads=q.shape[1],
        queries=q.shape[2],
        q=q,
        **strides(TOKEN_AXES, q=q) | common,
    )
    k_bytes, v_bytes = plan.empty(shape, torch.int8), plan.empty(shape, values)
    key_scales = plan.empty(shape[:3], torch.float32)
    common |= {"k_bytes": k_bytes, "v_bytes": v_bytes, "key_scales": key_scales}
    del common["tiles"], common["counts"]
    kernel = kernels.QUANTISE_INT8 if values == INT8_VALUES else kernels.QUANTISE
    variant, runs = kernel.variant(k.dtype, DIM=dim), math.prod(shape[:3]) // 64
    plan.launch(variant, 2 * runs, is_second_try=0, **common)
    plan.launch(variant, runs, is_second_try=1, **common)
    return {"k": k_bytes, "v": v_bytes, "key_scales": key_scales, "statistics": statistics}
