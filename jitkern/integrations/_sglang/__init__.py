"""The plug-in for SGLang's diffusion runtime. `JITKERN_BACKENDS` says which back ends it serves."""

from collections.abc import Callable
from typing import Any

from jitkern._base.environment import BACKEND_NAMES, BACKENDS, chosen

_RESOLVER = "sglang.multimodal_gen.runtime.platforms.cuda.CudaPlatformBase.get_attn_backend_cls_str"
# Its list of back ends is closed, so each of ours takes the place of one.
_PLACES = {"dense": "TORCH_SDPA", "sparse": "VIDEO_SPARSE_ATTN", "routed": "SOL_ATTN"}


def register() -> None:
    names = chosen(BACKENDS, BACKEND_NAMES)
    ours = {place: f"{__name__}.{name}.Backend" for name, place in _PLACES.items() if name in names}
    if not ours:
        return
    from sglang.multimodal_gen.runtime.platforms.plugins import HookRegistry, HookType

    def resolve(
        original: Callable[..., str], platform: type, selected_backend: Any, *args: Any, **kw: Any
    ) -> str:
        path = ours.get(getattr(selected_backend, "name", ""))
        return path or original(platform, selected_backend, *args, **kw)

    HookRegistry.register(_RESOLVER, resolve, HookType.AROUND)
