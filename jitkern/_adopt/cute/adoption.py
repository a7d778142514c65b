"""Brings the kernels of CuTe DSL under the cache. docs/native.md is the manual."""

import sys
from typing import Any

from jitkern._adopt._shared.patching import Original, begin, is_recording
from jitkern._base.errors import JitkernError
from jitkern._base.locking import importing
from jitkern._base.origins import declaring_module

# A recording sees only what a library tries to compile, so it turns their caches off.
_OWN_CACHES = {
    "CUTE_DSL_DISABLE_FILE_CACHING": "1",
    "CUDNN_FRONTEND_DISABLE_COMPILED_CACHE": "1",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "0",
    "FLASHINFER_CUTE_DSL_DISABLE_CACHE": "1",
    "FLEX_ATTENTION_CUTE_DSL_CACHE_ENABLED": "0",
    "QUACK_CACHE_ENABLED": "0",
}


def adopt_cute() -> None:
    """From now on, the kernels that CuTe DSL compiles go through the cache.

    That holds here and in the processes that this one starts. Call it before importing a library
    of such kernels. It does not initialise CUDA, and may be repeated.
    """
    adopt(declaring_module(sys._getframe(1)))


def adopt(owner: str | None) -> None:
    if patches := begin("cute", owner):
        patches.wrap("cutlass.base_dsl.compiler:Compiler.compile", _compile, optional=True)
        patches.wrap("cutlass.base_dsl.dsl:BaseDSL.compile_and_jit", _unwrapped, optional=True)
        for name, value in _OWN_CACHES.items() if is_recording() else ():
            patches.set_variable(name, value)


def _compile(original: Original, *args: Any, **options: Any) -> Any:
    with importing:  # which every process that imports torch would otherwise pay for
        from jitkern._adopt.cute.compiling import compile_cached

    return compile_cached(original, *args, **options)


def _unwrapped(original: Original, *args: Any, **options: Any) -> Any:
    """The DSL would report a miss as a bug in its compiler."""
    try:
        return original(*args, **options)
    except Exception as error:
        if isinstance(error.__context__, JitkernError):
            raise error.__context__ from None
        raise
