"""Keeps `torch.bmm` working in strict mode.

Newer releases of torch send an outer product, as in RoPE, to a Triton kernel whose block sizes are
constants that follow the shape. No general form covers those, but a broadcast product does.
"""

from functools import lru_cache
from typing import Any

from jitkern._adopt._shared.patching import Original
from jitkern._base.errors import CacheMiss
from jitkern._base.events import count, warn_once
from jitkern._base.memo import on_forget
from jitkern._base.settings import current_settings

PLACE = "torch._native.ops.bmm_outer_product.triton_kernels:bmm_outer_product"


@lru_cache(maxsize=4096)
def _misses(*call: object) -> list[CacheMiss]:
    return []


on_forget.append(_misses.cache_clear)


def outer_product(tritons: Original, a: Any, b: Any) -> Any:
    if not (misses := _misses(a.dtype, a.shape, b.shape)):
        try:
            return tritons(a, b)
        except CacheMiss as miss:
            if current_settings().exact:
                raise
            misses.append(miss.with_traceback(None))
            count("substitutions", "torch.bmm")
            warn_once(PLACE, f"torch.bmm runs without its Triton kernel: {miss}")
    return (a * b).contiguous()
