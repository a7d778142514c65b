"""Inductor's C++ kernels, which even a graph for the GPU has if it touches a CPU tensor."""

import hashlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jitkern._adopt.inductor import needs
from jitkern._adopt.inductor.keys import CPU_KERNEL
from jitkern._adopt.inductor.misses import why_missing
from jitkern._adopt.inductor.slots import Slot
from jitkern._adopt.patching import Original
from jitkern._base.settings import current_settings


def _build(original: Original, builder: Any, argtypes: Sequence[str], source: str) -> Any:
    from torch._inductor.codecache import CodeCacheFuture, LambdaFuture

    slot, start = (
        Slot(CPU_KERNEL, argtypes, source, needs=needs.of_cpp_kernel()),
        time.perf_counter(),
    )
    if library := slot.content():
        return _load(library)
    slot.count("misses")
    if current_settings().strict:
        raise slot.miss(f"{why_missing(slot)} It is C++, built for one kind of CPU.")

    def keep(function: Any) -> Any:
        slot.count("compiles", time.perf_counter() - start)
        slot.keep(Path(function.__self__.__file__).read_bytes())
        return function

    made = original(builder, argtypes, source)
    if isinstance(made, CodeCacheFuture):
        return LambdaFuture(lambda: keep(made.result()))
    return keep(made)


def _load(library: bytes) -> Any:
    from torch._inductor.codecache import CppPythonBindingsCodeCache, get_path, write_atomic

    name = "jitkern_" + hashlib.sha256(library).hexdigest()[:32]
    write_atomic(path := get_path(name, "so")[2], library, make_dirs=True)
    return CppPythonBindingsCodeCache._load_library(path, name).kernel


WRAPPED: dict[str, Original] = {"torch._inductor.async_compile:AsyncCompile.cpp_pybinding": _build}
