"""Block-sparse attention. The log-sum-exp is in base 2, as that of their Triton kernel is."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitkern import ops
from jitkern.integrations._provided import naming_jitkern

_LOG2_E = torch.tensor(math.log2(math.e), dtype=torch.float32, device="cpu")  # faster than a float


@naming_jitkern
def in_base_2(op: Callable[..., tuple[Tensor, Tensor]], *args: Any) -> tuple[Tensor, Tensor]:
    out, lse = op(*args)
    return out, lse * _LOG2_E if lse.requires_grad else lse.mul_(_LOG2_E)


def as_bool(block_map: Tensor) -> Tensor:
    return block_map if block_map.dtype == torch.bool else block_map.bool()


def block_sparse_attn(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    return in_base_2(ops.block_sparse_attn, q, k, v, as_bool(block_map), variable_block_sizes)


def block_sparse_attn_from_indices(
    q: Tensor, k: Tensor, v: Tensor, q2k_idx: Tensor, q2k_num: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    lists = q2k_idx, q2k_num
    return in_base_2(ops.block_sparse_attn_from_indices, q, k, v, *lists, variable_block_sizes)
