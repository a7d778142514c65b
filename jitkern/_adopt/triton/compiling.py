"""Stands where `JITFunction` calls Triton's compiler, and asks the cache instead."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import triton

from jitkern._adopt.triton.extraction import Extraction, Unreplayable
from jitkern._adopt.triton.kernel import CachedKernel, benchmarking
from jitkern._adopt.triton.keys import triton_key
from jitkern._adopt.triton.recipe import describe
from jitkern._base.errors import CacheMiss, CompileError
from jitkern._base.events import count, warn_once
from jitkern._base.locking import importing
from jitkern._base.settings import current_settings
from jitkern._cache.lookup import compile_key, get
from jitkern._manifest.ecosystems import Row

_left_to_triton: ContextVar[bool] = ContextVar("left_to_triton", default=False)
functions: "WeakValueDictionary[int, Any]" = WeakValueDictionary()  # those that hold a kernel


def compile_cached(source: Any, target: Any, options: dict[str, Any], **rest: Any) -> Any:
    # Hashing notes the globals that it reads, and Triton refuses a launch once they have changed.
    source.hash()
    functions[id(source.fn)] = source.fn
    try:
        row, extraction = describe(source, target, options)
    except Unreplayable as obstacle:
        forbid_if_strict(source.fn, obstacle)
        reason = str(obstacle)
    else:
        key = triton_key(row, extraction.files, target.arch)
        try:
            entry = get(key, benchmarking.get() or compile_key)
        except CacheMiss:
            record_row("triton", row, extraction)
            raise
        except CompileError as error:
            reason = f"it does not compile apart from its library: {_gist(error)}"
        else:
            return CachedKernel(source, key, entry, lambda: record_row("triton", row, extraction))
    # If the kernel is at fault, this raises the error that its library and the autotuner expect.
    token = _left_to_triton.set(True)
    try:
        kernel = triton.compile(source, target, options, **rest)
    finally:
        _left_to_triton.reset(token)
    name_unrecorded(source.fn, reason)
    return kernel


def _gist(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2][-300:]


def record_row(section: str, row: Row, extraction: Extraction | None = None) -> None:
    if current_settings().record:
        with importing:
            from jitkern._manifest.recording import record

        sources = extraction.sources() if extraction else []
        names = {"sources": [source.name for source in sources]} if sources else {}
        record(section, row | names, sources)


def forbid_if_strict(function: Any, obstacle: Unreplayable) -> None:
    if current_settings().strict:
        name_unrecorded(function, str(obstacle))
        raise CacheMiss(
            f"strict mode forbids compiling {function.__module__}.{function.__name__}, "
            f"and it cannot be cached: {obstacle}"
        )


def name_unrecorded(function: Any, reason: str) -> None:
    name = f"{function.__module__}.{function.__name__}"
    count("uncached", name)
    warn_once((name, reason), f"{name} cannot be recorded or cached: {reason}")
    record_row("unrecorded", {"op": function.__name__, "reason": reason})


def listen() -> Callable[..., None] | None:
    """Name the kernels that reach Triton's compiler by another way than a launch.

    Returns the listener that was there.
    """
    earlier: Callable[..., None] | None = triton.knobs.compilation.listener

    def listener(*, src: Any, **facts: Any) -> None:
        if not _left_to_triton.get() and hasattr(src, "fn"):
            name_unrecorded(src.fn, "it is given straight to triton.compile, as by torch.compile")
        if earlier:
            earlier(src=src, **facts)

    triton.knobs.compilation.listener = listener
    return earlier
