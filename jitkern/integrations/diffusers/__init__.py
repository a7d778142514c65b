"""diffusers' LTX-2 decoder and Wan transformer on jitkern's ops. See docs/diffusers.md."""

try:
    from jitkern.integrations.diffusers._ltx2 import enable_ltx2_attention, enable_ltx2_fusions
    from jitkern.integrations.diffusers._wan import enable_wan_sparse_attention
except ImportError as error:
    if not (error.name or "").startswith("diffusers"):
        raise
    raise ImportError(
        f"this needs diffusers 0.43 or newer, which jitkern's diffusers extra installs: {error}"
    ) from error

from jitkern.integrations.diffusers._patch import Patch

__all__ = ["Patch", "enable_ltx2_attention", "enable_ltx2_fusions", "enable_wan_sparse_attention"]
