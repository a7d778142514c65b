"""Inductor's Triton kernels: the configuration that each one's first launch chose, and its binary.

A kernel that is restored has one configuration and nothing to tune, and never meets the compiler.
"""

import hashlib
import os
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import Any

from jitkern._adopt._shared import uncached
from jitkern._adopt._shared.patching import Original
from jitkern._adopt.inductor import needs
from jitkern._adopt.inductor.graphs import is_generating
from jitkern._adopt.inductor.keys import GRAPH
from jitkern._adopt.inductor.slots import Slot
from jitkern._base.errors import CacheMiss
from jitkern._base.files import replacing
from jitkern._base.settings import Settings, current_settings
from jitkern._model.entry import decode
from jitkern._model.key import ARTIFACT_FORMAT

_SETTLED = "_jitkern_settled"  # marks a tuner that has its one configuration, and may be running
_UNTUNED = {
    "coordinate_descent_tuning": False,
    "dynamic_scale_rblock": False,
    "combo_tuning_groups": None,
}

# Takes the place of `triton.compile`, while one configuration of one kernel is made.
_compiler: ContextVar[Callable[..., Any] | None] = ContextVar("compiler", default=None)


class _Kernel:
    def __init__(self, name: str, source: str, settings: Settings) -> None:
        self._name, self._source, self._settings = name, source, settings
        self._slot = Slot(name, source, needs=needs.of_triton_kernel())

    def _load(self) -> Any:
        """torch's `CachingAutotuner`. It is the same one each time, in one process."""
        from torch._inductor.codecache import _load_triton_kernel_from_source

        return _load_triton_kernel_from_source(self._name, self._source)

    def restore(self) -> Any:
        if (content := self._slot.content()) is None:
            return None
        config, binary = pickle.loads(content)
        if not vars(tuner := self._load()).get(_SETTLED):
            tuner.configs, tuner.compile_results, tuner.launchers = [config], [], []
            tuner.inductor_meta.update(_UNTUNED)
            for stale in ("run", "_could_rblock_scale"):  # `watch`'s, and one that torch caches
                vars(tuner).pop(stale, None)
            _with_compiler(lambda _, source, *rest: self._cached(binary, source), tuner.precompile)
            vars(tuner)[_SETTLED] = True
        return tuner

    def _cached(self, binary: bytes, source: Any) -> Any:
        """The binary, as `triton.compile` would give it."""
        from torch._inductor.runtime.cache_dir_utils import triton_cache_dir
        from torch._inductor.runtime.runtime_utils import triton_hash_to_path_key

        from jitkern._adopt.triton.kernel import CachedKernel

        kernel = CachedKernel(source, self._slot.key, decode(binary), {"extern_libs": ()})
        # It names the file below, in a folder where other workers may put another configuration's.
        kernel.hash = hashlib.sha256(kernel.kernel).hexdigest()
        # torch's own launcher is the faster, but reads a file. Without one, ours is used.
        with suppress(OSError):
            root = triton_cache_dir(self._load().triton_meta.get("device") or 0)
            path = Path(root, triton_hash_to_path_key(kernel.hash), f"{source.fn.__name__}.cubin")
            os.makedirs(path.parent, exist_ok=True)
            with replacing(path, path.with_name(os.urandom(16).hex())) as file:
                file.write(kernel.kernel)
            kernel.metadata_group[path.name] = str(path)
        return kernel

    def run(self, *args: Any, **options: Any) -> Any:
        """Stands for a kernel that a strict worker lacks. A branch may never launch it."""
        if (tuner := self.restore()) is None:
            try:
                self._slot.missed(self._settings)
            except CacheMiss as miss:
                raise CacheMiss(f"{miss} The recording may never have launched it.") from None
        vars(self)["run"] = tuner.run
        return tuner.run(*args, **options)

    def watch(self, tuner: Any) -> Any:
        """Keep the kernel after its first launch, which is when torch tunes it."""

        def first_run(*args: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = type(tuner).run(tuner, *args, **options)
            if not is_generating() and vars(tuner).pop("run", None):
                vars(tuner)[_SETTLED] = True
                self._slot.missed(self._settings)(start)
                self._keep(tuner.launchers[0].config)
            return result

        tuner.run = first_run
        return tuner

    def _keep(self, config: Any) -> None:
        from jitkern._adopt.triton.backend import for_runtime

        compiled, key = [], self._slot.key

        def compile_and_note(compile: Original, *args: Any, **options: Any) -> Any:
            compiled.append(compile(*args, **options))
            return compiled[0]

        try:
            # The pool may have compiled it, so it is taken from Triton's cache.
            _with_compiler(compile_and_note, lambda: self._load()._precompile_config(config))
            entry = for_runtime(compiled[0], key).entry(key, ARTIFACT_FORMAT)
            content = pickle.dumps((config, entry.encode()))
        except Exception as error:  # the launch has worked, and must not fail for this
            return uncached.note(key.op, self._name, f"{type(error).__name__}: {error}")
        self._slot.keep(content, cuda_version=entry.cuda_version)


def _with_compiler(compiler: Callable[..., Any], action: Callable[[], object]) -> None:
    token = _compiler.set(compiler)
    try:
        action()
    finally:
        _compiler.reset(token)


def _triton_compile(original: Original, *args: Any, **options: Any) -> Any:
    from jitkern._adopt.triton.kernel import with_our_launcher

    if compiler := _compiler.get():
        return compiler(original, *args, **options)
    compiled = original(*args, **options)
    return with_our_launcher(compiled) if current_settings().serve else compiled


def _obstacle(source: str) -> str | None:
    from jitkern._adopt.triton.patches import patch_in_reach

    if import_module("triton").knobs.compilation.override:
        return "its IR may be overridden from a file"
    return (patch := patch_in_reach([source])) and f"the program has replaced {patch}"


def _build(
    original: Original, builder: Any, name: str, source: str, *rest: Any, **more: Any
) -> Any:
    from torch._inductor.codecache import CodeCacheFuture, LambdaFuture

    if "'store_cubin': True" in source or os.environ.get("TRITON_INTERPRET") == "1":
        return original(builder, name, source, *rest, **more)  # not for a graph that is kept
    if reason := _obstacle(source):
        uncached.forbid_if_strict(GRAPH, name, reason)
        uncached.note(GRAPH, name, reason)
        return original(builder, name, source, *rest, **more)
    # Strict mode counts as it is now, when torch asks, and not at the first launch.
    kernel = _Kernel(name, source, settings := current_settings())
    if tuner := kernel.restore():
        return tuner
    if settings.strict:
        return kernel
    made = original(builder, name, source, *rest, **more)
    if isinstance(made, CodeCacheFuture):
        return LambdaFuture(lambda: kernel.watch(made.result()), getattr(made, "future", None))
    return kernel.watch(made)


def _without_marks(original: Original, tuner: Any) -> dict[str, Any]:
    """torch pickles its tuners with each graph, where a function of ours would make that fail."""
    return {name: value for name, value in original(tuner).items() if name not in ("run", _SETTLED)}


def _threads(original: Original) -> int:
    """With one, torch starts no pool of compilers."""
    return 1 if current_settings().expects_hits else int(original())


def _remote_settings(original: Original) -> Any:
    """For torch's remote cache of tuning results. It asks ptxas for its version, at every hit."""
    return {} if current_settings().expects_hits else original()


WRAPPED: dict[str, Original] = {
    "torch._inductor.async_compile:AsyncCompile.triton": _build,
    "torch._inductor.async_compile:get_compile_threads": _threads,
    "torch._inductor.runtime.autotune_cache:inductor_meta_from_config": _remote_settings,
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner.__getstate__": _without_marks,
    "triton:compile": _triton_compile,
}
