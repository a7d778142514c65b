"""Declarations of the built-in kernels, apart from `jitkern.ops` so that warming needs no torch."""

from jitkern._builtin import (
    attention,
    block_sparse,
    block_sparse_backward,
    ltx2,
    neighborhood,
    neighborhood_backward,
    routed,
    varlen,
    wan,
    wan_vae,
)

_BLOCK_SPARSE = block_sparse.OP, block_sparse_backward.OP
_NEIGHBORHOOD = neighborhood.OP, neighborhood_backward.OP

# The ops whose kernels each public function may use, with or without gradients. The functions that
# are left out are plain torch.
FUNCTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("attention", "enable_attention"), (attention.OP,)),
    **dict.fromkeys(("block_sparse_attn", "block_sparse_attn_from_indices"), _BLOCK_SPARSE),
    **dict.fromkeys(("block_sparse_attn_bshd", "joint_video_sparse_attn"), _BLOCK_SPARSE),
    **dict.fromkeys(("video_sparse_attn", "video_sparse_attn_3d"), _BLOCK_SPARSE),
    "routed_attention": (routed.OP, block_sparse.OP),
    **dict.fromkeys(("map_to_index", "mean_pool_tiles"), (block_sparse.OP,)),
    **dict.fromkeys(("na1d", "na2d", "na3d", "neighborhood_attention_3d"), _NEIGHBORHOOD),
    "fna3d": ("fna3d", *_NEIGHBORHOOD),  # it trains on copies in raster order
    "merge_attentions": ("merge_attentions", "merge_attentions_backward"),
    **{op: (op, varlen.BACKWARD_OP) for op in ("fused_pack_qkv", "fused_scatter_to_padded")},
    "try_qk_rms_norm_scale_rope_3d_exact": ("ltx2_qk_norm_rope",),
    "try_residual_rms_norm_modulate_exact": ("ltx2_residual_norm",),
    "try_residual_add3_exact": ("ltx2_residual_add3",),
    "try_swiglu_tiled_exact": ("ltx2_swiglu",),
    "resolve_ltx2_vae_operators": (*ltx2.FUSIONS, "fna3d"),
    "enable_ltx2_attention": _NEIGHBORHOOD,
    "enable_ltx2_fusions": ltx2.FUSIONS,
    "enable_sparse_attention": (*_BLOCK_SPARSE, attention.OP, routed.OP),
    "enable_wan_fusions": (wan.OP,),
    "enable_wan_vae": (wan_vae.OP,),
    "enable_pipeline": (
        *(attention.OP, block_sparse.OP, routed.OP, wan.OP, wan_vae.OP),
        *(neighborhood.OP, *ltx2.FUSIONS),
    ),
}
