"""Fusions for LTX-2's diffusion decoder that equal eager PyTorch bit for bit. See docs/ltx2.md."""

from jitkern.ops.ltx2._qk_rope import try_qk_rms_norm_scale_rope_3d_exact
from jitkern.ops.ltx2._residual import try_residual_add3_exact, try_residual_rms_norm_modulate_exact
from jitkern.ops.ltx2._resolver import (
    LTX2VAEOperatorSet,
    is_ltx2_fna_eligible,
    is_ltx2_fusion_eligible,
    resolve_ltx2_vae_operators,
)
from jitkern.ops.ltx2._swiglu import try_swiglu_tiled_exact

__all__ = [
    "LTX2VAEOperatorSet",
    "is_ltx2_fna_eligible",
    "is_ltx2_fusion_eligible",
    "resolve_ltx2_vae_operators",
    "try_qk_rms_norm_scale_rope_3d_exact",
    "try_residual_add3_exact",
    "try_residual_rms_norm_modulate_exact",
    "try_swiglu_tiled_exact",
]
