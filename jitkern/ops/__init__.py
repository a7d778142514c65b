"""The built-in ops. docs/ops.md says what each computes."""

from jitkern.ops._neighborhood import fna3d, neighborhood_attention_3d
from jitkern.ops._tiles import (
    VSA_TILE_SIZE,
    build_vsa_metadata,
    construct_variable_block_sizes,
    get_non_pad_index,
    get_reverse_tile_partition_indices,
    get_tile_partition_indices,
)
from jitkern.ops._varlen import build_inv_indices, fused_pack_qkv, fused_scatter_to_padded

__all__ = [
    "VSA_TILE_SIZE",
    "build_inv_indices",
    "build_vsa_metadata",
    "construct_variable_block_sizes",
    "fna3d",
    "fused_pack_qkv",
    "fused_scatter_to_padded",
    "get_non_pad_index",
    "get_reverse_tile_partition_indices",
    "get_tile_partition_indices",
    "neighborhood_attention_3d",
]
