"""Stands where `JITFunction` calls Triton's compiler, and asks the cache instead."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import triton
from triton.runtime.errors import OutOfResources

from jitkern._adopt._shared import uncached
from jitkern._adopt.triton import monitors, substitution
from jitkern._adopt.triton.extraction import Extraction, Unreplayable
from jitkern._adopt.triton.forms import general_forms
from jitkern._adopt.triton.kernel import CachedKernel, benchmarking, with_our_launcher
from jitkern._adopt.triton.keys import triton_key
from jitkern._adopt.triton.recipe import Spelling, describe, refuse_other_options
from jitkern._adopt.triton.substitution import Substitute
from jitkern._base.errors import CacheMiss, CompileError, DriverError
from jitkern._base.events import recording_to, warn_once
from jitkern._base.locking import importing
from jitkern._base.settings import current_settings
from jitkern._cache.lookup import compile_key, get, look_up
from jitkern._manifest.ecosystems import Row
from jitkern._manifest.recording import record
from jitkern._model.entry import Entry
from jitkern._model.key import Key

_left_to_triton: ContextVar[bool] = ContextVar("left_to_triton", default=False)
_trying: ContextVar[bool] = ContextVar("trying", default=False)
# The modules whose calls of `triton.compile` another adoption answers for, by their start.
covered_modules: list[str] = []
functions: "WeakValueDictionary[int, Any]" = WeakValueDictionary()  # those that hold a kernel


@contextmanager
def trying() -> Iterator[None]:
    """Inside, a kernel with no cached binary is a bare `CacheMiss`, in any mode, and unrecorded."""
    token = _trying.set(True)
    try:
        yield
    finally:
        _trying.reset(token)


def compile_cached(source: Any, target: Any, options: dict[str, Any], **rest: Any) -> Any:
    # Hashing notes the globals that it reads, and Triton refuses a launch once they have changed.
    source.hash()
    functions[id(source.fn)] = source.fn
    start = time.perf_counter()
    try:
        spellings = describe(source, target, options)
        cached = _from_cache(source, spellings, target.arch, options)
        refuse_other_options(cached.metadata._asdict(), options, spellings[0].row["options"])
        monitors.tell_listener(cached, time.perf_counter() - start)
        return cached
    except Unreplayable as obstacle:
        forbid_if_strict(source.fn, obstacle)
        reason = str(obstacle)
    except CompileError as error:
        gist = str(error).strip().rpartition("\n")[2][-300:]
        reason = f"it does not compile apart from its library: {gist}"
    # If the kernel is at fault, this raises the error that its library and the autotuner expect.
    token = _left_to_triton.set(True)
    try:
        kernel = triton.compiler.compile(source, target=target, options=options, **rest)
    finally:
        _left_to_triton.reset(token)
    name_unrecorded(source.fn, reason)
    return with_our_launcher(kernel) if current_settings().serve else kernel


def _from_cache(
    source: Any, spellings: Sequence[Spelling], arch: int, options: dict[str, Any]
) -> CachedKernel:
    settings, candidate = current_settings(), benchmarking.get()
    keys = [triton_key(row, extraction.files, arch) for row, extraction in spellings]
    is_flexible = substitution.may_substitute(settings) and not candidate
    is_lazy = settings.background and not (settings.strict or settings.exact)
    entry = next(filter(None, map(look_up, keys)), None) if is_flexible or keys[1:] else None
    found = (
        substitution.find_substitute(source, spellings, arch) if is_flexible and not entry else ""
    )
    if isinstance(found, Substitute):
        substitution.note_substitution(keys[0], f"a binary that takes {found.difference}")
        record_row("triton", *spellings[0])
        general = CachedKernel(found.source, found.key, found.entry, options)
        if is_lazy:
            _replace_later(
                general, keys[0], partial(CachedKernel, source, keys[0], options=options)
            )
        return general
    if not entry and _trying.get():
        raise CacheMiss(keys[0])
    compiled: list[Key] = []

    def make(key: Key) -> Entry:
        compiled.append(key)
        return (candidate or compile_key)(key)

    try:
        kernel = CachedKernel(source, keys[0], entry or get(keys[0], make), options)
    except CacheMiss as miss:
        record_row("triton", *spellings[0])
        miss.args = (f"{miss} {found}".rstrip(),)
        raise
    kernel.is_hit = not compiled

    def unless_candidate() -> None:
        """Of the autotuner's candidates, only one that is launched afterwards counts."""
        if not benchmarking.get():
            kernel.on_use = None
            record_row("triton", *spellings[0])
            if is_lazy and not entry:
                _prepare_for_other_sizes(source.fn, spellings[0], arch)

    kernel.on_use = unless_candidate
    unless_candidate()
    return kernel


def _prepare_for_other_sizes(function: Any, spelling: Spelling, arch: int) -> None:
    with importing:
        from jitkern._cache.background import compile_later

    for form, _ in general_forms([spelling.row], substitution.untyped_of(function)):
        compile_later(triton_key(form, spelling.extraction.files, arch))


def _replace_later(kernel: CachedKernel, key: Key, exact: Callable[[Entry], CachedKernel]) -> None:
    """Compile `key` in the background. The next launch after that loads it, on its own thread."""
    with importing:
        from jitkern._cache.background import compile_later, resume

    def replace(entry: Entry) -> None:
        kernel.on_use = None
        try:
            kernel.become(exact(entry))
        except (DriverError, OutOfResources) as error:
            warn_once((str(key), "load"), f"keeping a general binary for {key}: {error}")

    kernel.on_use = resume
    compile_later(key, lambda entry: setattr(kernel, "on_use", partial(replace, entry)))


def record_row(section: str, row: Row, extraction: Extraction | None = None) -> None:
    if recording_to(row["op"]):
        sources = extraction.sources() if extraction else []
        names = {"sources": [source.name for source in sources]} if sources else {}
        record(section, row | names, sources)


def forbid_if_strict(function: Any, obstacle: Unreplayable) -> None:
    uncached.forbid_if_strict(function.__name__, _full_name(function), str(obstacle))


def name_unrecorded(function: Any, reason: str) -> None:
    uncached.note(function.__name__, _full_name(function), reason)


def _full_name(function: Any) -> str:
    return f"{function.__module__}.{function.__name__}"


def listener() -> Callable[..., None]:
    """Names the kernels that reach Triton's compiler by another way than a launch."""
    earlier: Callable[..., None] | None = triton.knobs.compilation.listener

    def listen(*, src: Any, **facts: Any) -> None:
        is_ours = _left_to_triton.get() or isinstance(facts["times"], monitors.OurTimes)
        is_unseen = not is_ours and hasattr(src, "fn")
        if is_unseen and not _full_name(src.fn).startswith(tuple(covered_modules)):
            advice = "for torch.compile's kernels, add inductor to JITKERN_ADOPT"
            name_unrecorded(src.fn, f"it is given straight to triton.compile; {advice}")
        if earlier:
            earlier(src=src, **facts)

    return listen
