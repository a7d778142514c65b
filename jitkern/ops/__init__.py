"""The built-in ops. docs/ops.md and the pages it links to say what each computes."""

from jitkern.ops._attention.attention import attention
from jitkern.ops._block_sparse import tuning as _block_sparse_tuning  # noqa: F401
from jitkern.ops._block_sparse.attention import block_sparse_attn, block_sparse_attn_from_indices
from jitkern.ops._block_sparse.bshd import block_sparse_attn_bshd
from jitkern.ops._block_sparse.choices import map_to_index
from jitkern.ops._block_sparse.joint import joint_video_sparse_attn
from jitkern.ops._block_sparse.maps import build_prefix_dense_block_map, sliding_tile_block_map
from jitkern.ops._block_sparse.pooling import mean_pool_tiles
from jitkern.ops._block_sparse.tiles import (
    VSA_TILE_SIZE,
    build_vsa_metadata,
    construct_variable_block_sizes,
    get_non_pad_index,
    get_reverse_tile_partition_indices,
    get_tile_partition_indices,
)
from jitkern.ops._block_sparse.video import video_sparse_attn, video_sparse_attn_3d
from jitkern.ops._neighborhood import tuning as _neighborhood_tuning  # noqa: F401
from jitkern.ops._neighborhood.attention import fna3d, neighborhood_attention_3d
from jitkern.ops._neighborhood.merge import merge_attentions
from jitkern.ops._neighborhood.natten import na1d, na2d, na3d
from jitkern.ops._routed.attention import routed_attention
from jitkern.ops._shared.explain import explain
from jitkern.ops._shared.implementations import Explanation
from jitkern.ops._varlen.packing import build_inv_indices, fused_pack_qkv, fused_scatter_to_padded

__all__ = [
    "VSA_TILE_SIZE",
    "Explanation",
    "attention",
    "block_sparse_attn",
    "block_sparse_attn_bshd",
    "block_sparse_attn_from_indices",
    "build_inv_indices",
    "build_prefix_dense_block_map",
    "build_vsa_metadata",
    "construct_variable_block_sizes",
    "explain",
    "fna3d",
    "fused_pack_qkv",
    "fused_scatter_to_padded",
    "get_non_pad_index",
    "get_reverse_tile_partition_indices",
    "get_tile_partition_indices",
    "joint_video_sparse_attn",
    "map_to_index",
    "mean_pool_tiles",
    "merge_attentions",
    "na1d",
    "na2d",
    "na3d",
    "neighborhood_attention_3d",
    "routed_attention",
    "sliding_tile_block_map",
    "video_sparse_attn",
    "video_sparse_attn_3d",
]
