"""diffusers' models on jitkern's ops. See docs/diffusers.md."""

try:
    from jitkern.integrations.diffusers._dense import enable_attention
    from jitkern.integrations.diffusers._ltx2 import enable_ltx2_attention, enable_ltx2_fusions
    from jitkern.integrations.diffusers._pipeline import PipelinePatch, enable_pipeline
    from jitkern.integrations.diffusers._report import Report
    from jitkern.integrations.diffusers._sparse import SparsePatch, enable_sparse_attention
    from jitkern.integrations.diffusers._wan_fusions import enable_wan_fusions
    from jitkern.integrations.diffusers._wan_vae import enable_wan_vae
except ImportError as error:
    if not (error.name or "").startswith("diffusers"):
        raise
    raise ImportError(
        f"this needs diffusers 0.44 or newer, which jitkern's diffusers extra installs: {error}"
    ) from error

from jitkern.integrations.diffusers._patch import Patch, remove_patches

__all__ = [
    "Patch",
    "PipelinePatch",
    "Report",
    "SparsePatch",
    "enable_attention",
    "enable_ltx2_attention",
    "enable_ltx2_fusions",
    "enable_pipeline",
    "enable_sparse_attention",
    "enable_wan_fusions",
    "enable_wan_vae",
    "remove_patches",
]
