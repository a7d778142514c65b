"""Inductor's compiled graphs and AOTAutograd's wrappers around them, as torch pickles them.

torch's own folders are still read and written, since `standalone_compile` depends on them.
"""

import pickle
import re
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from jitkern._adopt import uncached
from jitkern._adopt.inductor.keys import AUTOGRAD_GRAPH, GRAPH
from jitkern._adopt.inductor.misses import parts_of, why_missing
from jitkern._adopt.inductor.slots import Slot
from jitkern._base.errors import CacheMiss
from jitkern._base.events import warn_once
from jitkern._base.settings import current_settings, log
from jitkern._compilers.toolchain import triton_release

Original = Callable[..., Any]

_NAME = "a graph of torch.compile"
# What a graph's code may call to build something that is neither Triton nor plain C++.
_OTHER_BUILDERS = re.compile(
    r"\basync_compile\.(?!triton\b|cpp_pybinding\b|wait\b)(\w+)\(|\b(CppWrapperCodeCache)\.load"
)


@dataclass
class _Compilation:
    """What Inductor has done so far with the graph in hand."""

    slot: Slot | None = None
    lines: Sequence[str] = ()  # the parts of its key
    obstacle: str = "torch's graph cache is turned off"  # if it has no slot, or is never saved
    is_generating = is_generated = is_saved = False


_compilation: ContextVar[_Compilation | None] = ContextVar("compilation", default=None)


def is_generating() -> bool:
    """Whether Inductor is writing code, when the kernels that it runs are only candidates."""
    return (current := _compilation.get()) is not None and current.is_generating


def _find(original: Original, cache: type, key: str, local: bool, *rest: Any) -> Any:
    op = GRAPH if cache.__name__ == "FxGraphCache" else AUTOGRAD_GRAPH
    _, guards_hold, sizes = rest
    slot = Slot(op, key)
    for entry in slot.entries() if local else ():
        try:
            graph = pickle.loads(entry.cubin)
        except Exception as error:  # it may name a class or an op that this program lacks
            warn_once((slot.id, "load"), f"ignoring {slot.key()}: {error!r}")
            continue
        if not graph.guards_expr or guards_hold(graph.guards_expr, sizes):
            slot.record(entry)
            return graph, entry.cubin, {"cache_status_detailed": "hit"}
    graph, content, details = original(cache, key, local, *rest)
    if content is not None:
        _keep(slot, content)
    return graph, content, details


def _save(op: str, original: Original, key: str, content: bytes) -> None:
    if current := _compilation.get():
        current.is_saved = True
    _keep(Slot(op, key), content)
    original(key, content)


def _keep(slot: Slot, content: bytes) -> None:
    if slot.op == AUTOGRAD_GRAPH:
        return slot.keep(content)
    graph = pickle.loads(content)
    if builder := _OTHER_BUILDERS.search(graph.source_code):
        reason = f"it is built with {builder[1] or 'cpp_wrapper'}, which jitkern does not keep"
        uncached.forbid_if_strict(GRAPH, _NAME, reason)
        return uncached.note(GRAPH, _NAME, reason)
    graph._triton_bundle = None  # every candidate, where `kernels` keeps only the winners
    parts = parts_of(graph._fx_graph_cache_debug_lines or ())
    slot.keep(pickle.dumps(graph), {"parts": parts, "guards": graph.guards_expr})


def _prepare_key(original: Original, *args: Any, **options: Any) -> Any:
    key_and_lines, details = original(*args, **options)
    if (current := _compilation.get()) and key_and_lines:
        current.slot, current.lines = Slot(GRAPH, key_and_lines[0]), key_and_lines[1]
        current.obstacle = "torch cannot pickle it"
    elif current:
        current.obstacle = f"torch gives it no key ({details.get('cache_bypass_reason')})"
    return key_and_lines, details


def _compile(original: Original, *args: Any, **options: Any) -> Any:
    from torch._functorch import config

    token = _compilation.set(current := _Compilation())
    try:
        graph = _with_bare_miss(original, *args, **options)
    finally:
        _compilation.reset(token)
    # With that setting, the graph is saved later, as a part of AOTAutograd's.
    if current.is_generated and not (current.is_saved or config.bundled_autograd_cache):
        uncached.note(GRAPH, _NAME, current.obstacle)
    return graph


def _generate(original: Original, *args: Any, **options: Any) -> Any:
    current = _compilation.get() or _Compilation()
    if slot := current.slot:
        slot.count("misses")
        if current_settings().strict:
            raise slot.miss(why_missing(slot, current.lines))
    uncached.forbid_if_strict(GRAPH, _NAME, current.obstacle)
    start, current.is_generating = time.perf_counter(), True
    try:
        graph = original(*args, **options)
    finally:
        current.is_generating = False
    current.is_generated = True
    if slot:
        slot.count("compiles", seconds := time.perf_counter() - start)
        log.info("compiled %s of torch.compile in %.2f s", slot.key(), seconds)
    return graph


def _triton_version(original: Original) -> str | None:
    """As in jitkern's other keys. torch would hash all of Triton, during the first request."""
    return triton_release()


def _with_bare_miss(original: Original, *args: Any, **options: Any) -> Any:
    """Raise a `CacheMiss` as itself, and not inside the errors that torch wraps around it."""
    try:
        return original(*args, **options)
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, CacheMiss):
            cause = getattr(cause, "inner_exception", None)
        if cause is None:
            raise
    raise cause from None


WRAPPED: dict[str, Original] = {
    "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__": _with_bare_miss,
    "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache._write_to_local_cache": partial(
        _save, AUTOGRAD_GRAPH
    ),
    "torch._inductor.codecache:FxGraphCache._write_to_local_cache": partial(_save, GRAPH),
    "torch._inductor.codecache:FxGraphCache.prepare_key": _prepare_key,
    "torch._inductor.codecache:GuardedCache.find_guarded_entry": _find,
    "torch._inductor.compile_fx:_compile_fx_inner": _compile,
    "torch._inductor.compile_fx:fx_codegen_and_compile": _generate,
    "torch._inductor.runtime.triton_compat:triton_key": _triton_version,
}
