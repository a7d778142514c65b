"""Block-sparse attention in larger blocks, whose size our ops read from the shapes."""

from torch import Tensor

from jitkern.ops._block_sparse.bshd import bshd_with_lse
from jitkern.ops._block_sparse.choices import with_all_axes

from .block_sparse_attn import as_bool, block_sparse_attn, in_base_2


def block_sparse_attn_128(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_128: Tensor,
    logical_variable_block_sizes_128: Tensor,
) -> tuple[Tensor, Tensor]:
    return block_sparse_attn(q, k, v, logical_block_map_128, logical_variable_block_sizes_128)


def block_sparse_attn_256(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_256: Tensor,
    logical_variable_block_sizes_256: Tensor,
) -> tuple[Tensor, Tensor]:
    return block_sparse_attn(q, k, v, logical_block_map_256, logical_variable_block_sizes_256)


def block_sparse_attn_128_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_128: Tensor,
    logical_variable_block_sizes_128: Tensor,
) -> tuple[Tensor, Tensor]:
    return block_sparse_attn_256_bshd(
        q, k, v, logical_block_map_128, logical_variable_block_sizes_128
    )


def block_sparse_attn_256_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_256: Tensor,
    logical_variable_block_sizes_256: Tensor,
) -> tuple[Tensor, Tensor]:
    block_map = with_all_axes(as_bool(logical_block_map_256))
    return in_base_2(bshd_with_lse, q, k, v, block_map, logical_variable_block_sizes_256)
