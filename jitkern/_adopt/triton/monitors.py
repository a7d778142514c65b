"""Tells Triton's hooks what the cache did, since servers watch them for late compiles."""

from typing import Any

from triton import knobs

from jitkern._adopt._shared.patching import Original

PLACE = "triton.runtime.jit:JITFunction._call_hook"


class OurTimes(knobs.CompileTimes):  # type: ignore[misc]
    """Those of a look-up, whose stages run in another process."""


def tell_listener(kernel: Any, seconds: float) -> None:
    if listen := knobs.compilation.listener:
        listen(
            src=kernel.src,
            metadata=kernel.metadata._asdict(),
            metadata_group=kernel.metadata_group,
            times=OurTimes(0, [("cubin", round(seconds * 1e6))], 0),
            cache_hit=kernel.is_hit,
        )


def call_hook(original: Original, function: Any, hook: Any, key: str, *rest: Any) -> Any:
    """Keep a hit from the hook that follows a compile, which has no way to tell the two apart."""
    if hook and hook is knobs.runtime.jit_post_compile_hook:
        kernels = function.device_caches[rest[-5]][0]  # newer releases add arguments before it
        if getattr(kernels.get(key), "is_hit", False):
            return None
    return original(function, hook, key, *rest)
