"""Makes visible the compilers whose output jitkern cannot keep. docs/compilers.md lists them."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from jitkern._adopt._shared.patching import begin
from jitkern._adopt._shared.startup import chosen_names
from jitkern._adopt._shared.uncached import report
from jitkern._adopt.others import cudnn_attention, jiterator
from jitkern._base.origins import declaring_module

# The function that compiles, and the name in JITKERN_ADOPT that would cache it.
_IN_PYTHON = {
    "CuTe DSL": ("cutlass.base_dsl.compiler:Compiler.compile", "cute"),
    "TileLang": ("tilelang.jit.kernel:JITKernel._compile_and_create_adapter", "native"),
}


def watch_others() -> None:
    """From now on, count the compiles of torch's jiterator, cuDNN attention, CuTe DSL and TileLang.

    Each adds to `stats()["uncached"]`, and a strict worker is warned. That holds here and in the
    processes that this one starts. It does not initialise CUDA, and may be repeated.
    """
    adopt(declaring_module(sys._getframe(1)))


def adopt(owner: str | None) -> None:
    if patches := begin("others", owner):
        for compiler, (place, name) in _IN_PYTHON.items():
            patches.wrap(place, partial(_seen, compiler, name), optional=True)
        patches.when_imported("torch", partial(jiterator.watch, patches))
        patches.when_imported("torch", partial(cudnn_attention.watch, patches))


def _seen(compiler: str, name: str, original: Callable[..., Any], *args: Any, **more: Any) -> Any:
    if name not in chosen_names():
        report(compiler, "a kernel", f"Add {name} to JITKERN_ADOPT")
    return original(*args, **more)
