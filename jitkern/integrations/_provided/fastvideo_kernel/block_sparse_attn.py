"""Block-sparse attention. The log-sum-exp is in base 2, as that of their Triton kernel is."""

import torch
from torch import Tensor

from jitkern.integrations._provided import naming_jitkern
from jitkern.ops._block_sparse.choices import with_all_axes
from jitkern.ops._block_sparse.fastvideo import block_sparse_as_fastvideo

_attend = naming_jitkern(block_sparse_as_fastvideo)


def with_map(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, sizes: Tensor, is_bshd: bool
) -> tuple[Tensor, Tensor]:
    block_map = block_map if block_map.dtype == torch.bool else block_map.bool()
    return _attend(q, k, v, with_all_axes(block_map), None, sizes, is_bshd)


def block_sparse_attn(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    return with_map(q, k, v, block_map, variable_block_sizes, False)


def block_sparse_attn_from_indices(
    q: Tensor, k: Tensor, v: Tensor, q2k_idx: Tensor, q2k_num: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    return _attend(q, k, v, q2k_idx, q2k_num, variable_block_sizes, False)
