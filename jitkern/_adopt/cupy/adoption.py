"""Brings CuPy's kernels under the cache. docs/cupy.md is the manual.

CuPy's `KernelCacheBackend` is told neither options nor arch, is passed over for a cache in memory,
and comes after a run of NVRTC. So the function that calls it is wrapped instead.
"""

import os
import sys
from pathlib import Path

from jitkern._adopt._shared.patching import begin, can_write, use_temporary_folder
from jitkern._adopt.cupy.compiling import compile_cached
from jitkern._base.origins import declaring_module


def adopt_cupy() -> None:
    """From now on, the kernels that CuPy compiles go through the cache.

    That holds here and in the processes that this one starts. Call it before any of them runs. It
    does not initialise CUDA, and may be repeated.
    """
    adopt(declaring_module(sys._getframe(1)))


def adopt(owner: str | None) -> None:
    if patches := begin("cupy", owner):
        if not can_write(Path(os.path.expanduser("~/.cupy/kernel_cache"))):
            use_temporary_folder("CUPY_CACHE_DIR", "cupy")
        patches.wrap("cupy.cuda.compiler:_compile_with_cache_cuda", compile_cached)
