"""Block-sparse attention in larger blocks, whose size our ops read from the shapes."""

from torch import Tensor

from .block_sparse_attn import with_map


def block_sparse_attn_128(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_128: Tensor,
    logical_variable_block_sizes_128: Tensor,
) -> tuple[Tensor, Tensor]:
    return with_map(q, k, v, logical_block_map_128, logical_variable_block_sizes_128, False)


def block_sparse_attn_256(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_256: Tensor,
    logical_variable_block_sizes_256: Tensor,
) -> tuple[Tensor, Tensor]:
    return with_map(q, k, v, logical_block_map_256, logical_variable_block_sizes_256, False)


def block_sparse_attn_128_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_128: Tensor,
    logical_variable_block_sizes_128: Tensor,
) -> tuple[Tensor, Tensor]:
    return with_map(q, k, v, logical_block_map_128, logical_variable_block_sizes_128, True)


def block_sparse_attn_256_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logical_block_map_256: Tensor,
    logical_variable_block_sizes_256: Tensor,
) -> tuple[Tensor, Tensor]:
    return with_map(q, k, v, logical_block_map_256, logical_variable_block_sizes_256, True)
