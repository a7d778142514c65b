"""Inductor's C++ kernels, which even a graph for the GPU has if it touches a CPU tensor."""

import hashlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jitkern._adopt._shared.patching import Original
from jitkern._adopt.inductor import needs
from jitkern._adopt.inductor.keys import CPU_KERNEL
from jitkern._adopt.inductor.slots import Slot
from jitkern._base.settings import current_settings


def _build(original: Original, builder: Any, argtypes: Sequence[str], source: str) -> Any:
    from torch._inductor.codecache import CodeCacheFuture, LambdaFuture

    slot = Slot(CPU_KERNEL, argtypes, source, needs=needs.of_cpp_kernel())
    if library := slot.content():
        return _load(library)
    made, start = slot.missed(current_settings()), time.perf_counter()

    def keep(function: Any) -> Any:
        made(start)
        slot.keep(Path(function.__self__.__file__).read_bytes())
        return function

    built = original(builder, argtypes, source)
    if isinstance(built, CodeCacheFuture):
        return LambdaFuture(lambda: keep(built.result()))
    return keep(built)


def _load(library: bytes) -> Any:
    from torch._inductor.codecache import CppPythonBindingsCodeCache, get_path, write_atomic

    name = "jitkern_" + hashlib.sha256(library).hexdigest()[:32]
    write_atomic(path := get_path(name, "so")[2], library, make_dirs=True)
    return CppPythonBindingsCodeCache._load_library(path, name).kernel


WRAPPED: dict[str, Original] = {"torch._inductor.async_compile:AsyncCompile.cpp_pybinding": _build}
