"""Inductor's compiled graphs and AOTAutograd's wrappers around them, as torch pickles them.

torch's own folders are still read and written, since `standalone_compile` depends on them.
"""

import pickle
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from jitkern._adopt._shared import uncached
from jitkern._adopt._shared.patching import Original
from jitkern._adopt.inductor import pickling
from jitkern._adopt.inductor.keys import AUTOGRAD_GRAPH, GRAPH, Artifact, parts_of
from jitkern._adopt.inductor.needs import Needs, of_graph
from jitkern._adopt.inductor.slots import Slot
from jitkern._adopt.inductor.tracing import is_saving, may_keep
from jitkern._base.errors import CacheMiss
from jitkern._base.events import count, records_everything, warn_once
from jitkern._base.settings import current_settings, log
from jitkern._cache.nearest import differences
from jitkern._compilers.triton import triton_build, triton_release

_NAME = "a graph of torch.compile"
_NEEDS = "_jitkern_needs"  # on the graph itself, so that it goes into torch's folders too
# What a graph's code may call to build something that is neither Triton nor plain C++.
_OTHER_BUILDERS = re.compile(
    r"\basync_compile\.(?!triton\b|cpp_pybinding\b|wait\b)(\w+)\(|\b(CppWrapperCodeCache)\.load"
)


@dataclass
class _Compilation:
    """What Inductor has done so far with the graph in hand."""

    slot: Slot | None = None
    lines: Sequence[str] = ()  # the parts of its key
    why: str = ""  # the artifacts with its id did not serve
    obstacle: str = "torch's graph cache is turned off"  # if it has no slot, or is never saved
    is_generating = is_generated = is_saved = False


_compilation: ContextVar[_Compilation | None] = ContextVar("compilation", default=None)


@dataclass
class _Engine:
    """What a serving engine's adoption says of the model that is being compiled or loaded."""

    why: str = ""  # its graphs may miss, in the engine's own words
    is_restoring: bool = False  # a saved trace that holds its graphs, perhaps on several threads


engine = _Engine()


def is_generating() -> bool:
    """Whether Inductor is writing code, when the kernels that it runs are only candidates."""
    return (current := _compilation.get()) is not None and current.is_generating


def _graphs_in(saved: Any) -> list[Any]:
    """Inductor's graphs. AOTAutograd's entry only names them, unless it is bundled."""
    halves = (getattr(saved, name, None) for name in ("compiled_fw", "compiled_bw"))
    held = saved, *(getattr(half, "result", None) for half in halves)
    return [graph for graph in held if hasattr(graph, "source_code")]


def _unmet(saved: Any) -> list[tuple[Needs, Needs]]:
    """The needs that its kernels would have here, beside those that they had, where they differ."""
    pairs = ((of_graph(g.source_code), vars(g).get(_NEEDS)) for g in _graphs_in(saved))
    return [(here, then or {}) for here, then in pairs if here != then]


def _candidates(original: Original, *args: Any) -> Iterator[Any]:
    """Those in torch's own folders. One that has no needs is an artifact that the program loads."""
    for candidate in original(*args):
        saved = candidate[0]
        if not (_unmet(saved) and any(_NEEDS in vars(g) for g in _graphs_in(saved))):
            yield candidate


def _find(original: Original, cache: type, key: str, local: bool, *rest: Any) -> Any:
    op = GRAPH if cache.__name__ == "FxGraphCache" else AUTOGRAD_GRAPH
    if op == AUTOGRAD_GRAPH and not may_keep(key):
        return original(cache, key, local, *rest)
    _, guards_hold, sizes = rest
    slot, guards, why = Slot(op, key), [], "" if local else "torch's local graph cache is off."
    for entry in slot.entries() if local else ():
        try:
            graph = pickling.loads(entry.cubin)
        except Exception as error:  # it may name a class or an op that this program lacks
            warn_once((entry.sha256, "load"), f"ignoring {slot.key}: {error!r}")
            why = why or "It is cached, but cannot be loaded; an earlier warning says why."
            continue
        if unmet := _unmet(graph):
            why = _other_needs(*unmet[0])
        elif not graph.guards_expr or guards_hold(graph.guards_expr, sizes):
            slot.record(entry)
            if op == AUTOGRAD_GRAPH and records_everything():
                _record_graphs_in(graph)
            return graph, entry.cubin, {"cache_status_detailed": "hit"}
        else:
            guards.append(graph.guards_expr)
    if current := _compilation.get():
        other_sizes = f"It was recorded for other sizes, where {' or '.join(guards):.600}."
        current.why = other_sizes if guards else why
    graph, content, details = original(cache, key, local, *rest)
    if content is not None:
        _keep(slot, content)
    return graph, content, details


def _save(op: str, original: Original, key: str, content: bytes) -> None:
    if current := _compilation.get():
        current.is_saved = True
    if op == GRAPH or may_keep(key):
        _keep(Slot(op, key), content)
    elif is_saving.get():
        return  # no other process could find it
    original(key, content)


def _load_bundled(original: Original, cls: type, data: bytes) -> Any:
    """The program loads graphs from a cache of its own, with no look-up."""
    if engine.is_restoring or records_everything():
        saved = pickling.loads(data)
        saved = saved[0] if isinstance(saved, tuple) else saved
        if not engine.is_restoring:
            _record_graphs_in(saved)
        elif unmet := _unmet(saved):
            raise ValueError(_other_needs(*unmet[0]))
    return original(cls, data)


def _record_graphs_in(saved: Any) -> None:
    """A worker that lacks this bundle of AOTAutograd's asks for its graphs one by one."""
    for graph in _graphs_in(saved):
        if _NEEDS not in vars(graph) or not graph._fx_graph_cache_key:
            what = "the program loads a compiled graph that was made without jitkern"
            warn_once(_NEEDS, f"{what}. It is not recorded, so workers need that file too.")
            continue
        slot = Slot(GRAPH, graph._fx_graph_cache_key)
        same = (
            e for e in slot.entries() if pickling.loads(e.cubin).source_code == graph.source_code
        )
        if entry := next(same, None):
            slot.record(entry)
        else:
            _keep(slot, pickle.dumps(graph))


def _other_needs(here: Needs, then: Needs) -> str:
    named = "; ".join(differences(Artifact(), here, then)) or "their needs"
    return f"It was recorded for kernels that differ in {named}."


def _keep(slot: Slot, content: bytes) -> None:
    if engine.is_restoring and not _compilation.get():
        return None  # the trace holds it
    graphs = _graphs_in(saved := pickle.loads(content))
    if not all(_NEEDS in vars(graph) for graph in graphs):
        return None  # the program has loaded it from a file that was made without this adoption
    for builder in filter(None, (_OTHER_BUILDERS.search(g.source_code) for g in graphs)):
        reason = f"it is built with {builder[1] or 'cpp_wrapper'}, which jitkern does not keep"
        uncached.forbid_if_strict(GRAPH, _NAME, reason)
        return uncached.note(GRAPH, _NAME, reason)
    if slot.key.op == AUTOGRAD_GRAPH:
        return slot.keep(content)
    saved._triton_bundle = None  # every candidate, where `kernels` keeps only the winners
    saved.extern_libs_key = None  # its needs say that, and only if it has a Triton kernel
    parts, needed = parts_of(saved._fx_graph_cache_debug_lines or ()), vars(saved)[_NEEDS]
    if threads := parts.get("cpp_runtime_thread_count"):  # in torch's key, for any CPU tensor
        needed = needed | {"threads": threads[1]}
    slot.keep(pickle.dumps(saved), {"parts": parts, "needs": needed})


def _prepare_key(original: Original, *args: Any, **options: Any) -> Any:
    key_and_lines, details = original(*args, **options)
    if (current := _compilation.get()) and key_and_lines:
        current.slot, current.lines = Slot(GRAPH, key_and_lines[0]), key_and_lines[1]
        current.obstacle = "torch cannot pickle it"
    elif current:
        current.obstacle = f"torch gives it no key ({details.get('cache_bypass_reason')})"
    return key_and_lines, details


def _compile(original: Original, module: Any, *args: Any, **options: Any) -> Any:
    from torch._dynamo.utils import count_calls
    from torch._functorch import config

    # With that setting, torch would save the graph only as a part of AOTAutograd's entry.
    is_bundled = config.bundled_autograd_cache
    unbundle = is_bundled and count_calls(module.graph)
    token = _compilation.set(current := _Compilation())
    try:
        with config.patch(bundled_autograd_cache=False) if unbundle else nullcontext():
            graph = _with_bare_miss(original, module, *args, **options)
    finally:
        _compilation.reset(token)
    if current.is_generated and not (current.is_saved or (is_bundled and not unbundle)):
        uncached.note(GRAPH, _NAME, current.obstacle)
    return graph


def _generate(original: Original, *args: Any, **options: Any) -> Any:
    current = _compilation.get() or _Compilation()
    parts = {"parts": parts_of(current.lines)}
    made = current.slot and current.slot.missed(
        current_settings(), parts, current.why or engine.why
    )
    uncached.forbid_if_strict(GRAPH, _NAME, current.obstacle)
    start, current.is_generating = time.perf_counter(), True
    try:
        graph = original(*args, **options)
    finally:
        current.is_generating = False
    current.is_generated = True
    for one in _graphs_in(graph):
        vars(one)[_NEEDS] = of_graph(one.source_code)
        # A script for bug reports, with every variable that has TORCH or TRITON in its name.
        one.runnable_graph_str = ""
    if made:
        made(start)
    return graph


def _triton_version(original: Original) -> str | None:
    """As in jitkern's other keys. torch would hash all of Triton, during the first request."""
    return triton_release() and f"{triton_release()}-{triton_build()}"


def _or_eagerly(original: Original, backend: Any, graph: Any, *rest: Any, **more: Any) -> Any:
    """A server with no C++ compiler runs Dynamo's graph as it is, where a miss needs one."""
    from torch._inductor.exc import InvalidCxxCompiler

    try:
        return original(backend, graph, *rest, **more)
    except Exception as error:
        if not (_cause(error, InvalidCxxCompiler) and current_settings().serve):
            raise
    count("fallbacks", _NAME)
    log.warning("%s runs eagerly, since it is not cached and needs a C++ compiler", _NAME)
    return graph.forward


def _cause(error: Any, kind: type[Exception]) -> Any:
    while error and not isinstance(error, kind):
        error = getattr(error, "inner_exception", None)
    return error


def _with_bare_miss(original: Original, *args: Any, **options: Any) -> Any:
    """Raise a `CacheMiss` as itself, and not inside the errors that torch wraps around it."""
    try:
        return original(*args, **options)
    except Exception as error:
        if (cause := _cause(error, CacheMiss)) is None:
            raise
    raise cause from None


WRAPPED: dict[str, Original] = {
    "torch:_TorchCompileInductorWrapper.__call__": _or_eagerly,
    "torch._dynamo.aot_compile_types:BundledAOTAutogradSerializableCallable"
    ".deserialize_compile_artifacts": _load_bundled,
    "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__": _with_bare_miss,
    "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache._write_to_local_cache": partial(
        _save, AUTOGRAD_GRAPH
    ),
    "torch._inductor.codecache:FxGraphCache._write_to_local_cache": partial(_save, GRAPH),
    "torch._inductor.codecache:FxGraphCache.prepare_key": _prepare_key,
    "torch._inductor.codecache:GuardedCache.find_guarded_entry": _find,
    "torch._inductor.codecache:GuardedCache.iterate_over_candidates": _candidates,
    "torch._inductor.compile_fx:_compile_fx_inner": _compile,
    "torch._inductor.compile_fx:fx_codegen_and_compile": _generate,
    "torch._inductor.runtime.triton_compat:triton_key": _triton_version,
}
