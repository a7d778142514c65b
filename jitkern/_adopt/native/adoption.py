"""Brings the builds that go through ninja and nvcc under the cache. docs/native.md is the manual.

The libraries share no function, and name nvcc by its whole path. What they share is `subprocess`,
so that is where their calls are answered. DeepGEMM's JIT is C++, and is given a stand-in to run.
"""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from jitkern._adopt._shared.patching import Patches, begin, is_recording
from jitkern._adopt.native import tools
from jitkern._base.locking import importing
from jitkern._base.origins import declaring_module

# These may choose by the tools that they find, and then build nothing.
_CHOOSERS = "flashinfer", "sglang", "tilelang", "vllm"
_DEEP_GEMM_NVCC = "DG_JIT_NVCC_COMPILER"
_REPLAY = "/bin/sh", "-c", 'printf %s "$1"; printf %s "$2" >&2; exit "$0"'
_MOST_REPLAYED = 15_000  # characters from each end, since an argument is at most 128 KiB


def adopt_native() -> None:
    """From now on, the kernels and extensions that ninja or nvcc builds go through the cache.

    That holds here and in the processes that this one starts. Call it before importing a library
    that builds. It does not initialise CUDA, and may be repeated.
    """
    adopt(declaring_module(sys._getframe(1)))


def adopt(owner: str | None) -> None:
    if not (patches := begin("native", owner)):
        return
    patches.set(subprocess.Popen, "__init__", _answering(subprocess.Popen.__init__))
    patches.set_variable(tools.PYTHON, sys.executable)
    if own := tools.locate(os.environ.get(_DEEP_GEMM_NVCC, ""), os.environ):
        patches.set_variable(tools.OWN_NVCC, own)
    patches.set_variable(_DEEP_GEMM_NVCC, tools.stand_in("nvcc"))
    with suppress(ValueError):  # a bad setting must not fail an import
        _add_stand_ins(patches)
    if is_recording():
        _bypass_own_caches(patches)


def _answering(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def start(self: Any, args: Any, *rest: Any, **options: Any) -> None:
        is_plain = len(rest) < 2 and not options.get("executable")
        reply = _reply(args, options) if is_plain and type(self) is not tools.OwnProcess else None
        if reply is None:
            return original(self, args, *rest, **options)
        replay = [*_REPLAY, str(reply.status % 256), *map(_shortened, (reply.stdout, reply.stderr))]
        original(self, replay, *rest, **options | {"shell": False})
        self.args = args

    return start


def _reply(args: Any, options: dict[str, Any]) -> tools.Reply | None:
    first = args[0] if isinstance(args, list | tuple) and args else args
    if not isinstance(first, str | os.PathLike):
        return None
    program = os.fsdecode(first).lstrip().partition(" ")[0] if options.get("shell") else first
    is_export = first is not args and tools.is_tvms_export(args)
    if not (is_export or os.path.basename(program) in tools.PROBES):
        return None
    with importing:
        from jitkern._adopt.native.calls import answer
        from jitkern._adopt.native.commands import plain_words

    argv = [*map(os.fsdecode, [args] if first is args else args)]
    if not (words := plain_words(argv[0]) if options.get("shell") else argv):
        return None
    folder, given = os.path.abspath(os.fsdecode(options.get("cwd") or ".")), options.get("env")
    variables = (os.environ if given is None else given).items()
    return answer(words, folder, {os.fsdecode(name): os.fsdecode(x) for name, x in variables})


def _shortened(text: str) -> str:
    if len(text) > 2 * _MOST_REPLAYED:
        text = f"{text[:_MOST_REPLAYED]}\n[...]\n{text[-_MOST_REPLAYED:]}"
    return text.replace("\0", "")


def _add_stand_ins(patches: Patches) -> None:
    """Have each tool found as it was when the cache was filled."""
    if not (unseen := [tool for tool in tools.PROBES if not tools.locate(tool, os.environ)]):
        return
    from jitkern._adopt.native.answers import cached_answers

    known = cached_answers()
    for tool in filter(known.get, unseen):
        real, path = tools.usual(tool, os.environ), os.get_exec_path()
        folder = os.path.dirname(real or tools.stand_in(tool))
        if tools.ON_PATH in known[tool] and folder not in path:
            patches.set_variable("PATH", os.pathsep.join(filter(None, [*path, folder])))
        elif not (real or folder in path or "CUDA_HOME" in os.environ):
            patches.set_variable("CUDA_HOME", os.path.dirname(folder))
        if tool == "nvcc":
            patches.when_imported("tilelang.env", _find_toolkit_again)


def _bypass_own_caches(patches: Patches) -> None:
    """A recording sees only what a library tries to build."""
    from jitkern._adopt.native.answers import keep_answers

    patches.set_variable("TILELANG_DISABLE_CACHE", "1")
    patches.set_variable("SGLANG_JIT_FORCE_RECOMPILE", "1")
    unused = f"{tempfile.gettempdir()}/jitkern-{os.urandom(8).hex()}"  # DeepGEMM makes it
    for variable in ("DG_JIT_CACHE_DIR", "SGLANG_DG_CACHE_DIR"):
        patches.set_variable(variable, unused)
    for library in _CHOOSERS:
        patches.when_imported(library, lambda _: keep_answers())


def _find_toolkit_again(module: Any) -> None:
    """TileLang looks before it imports torch, and so before there is a stand-in."""
    if not getattr(module, "CUDA_HOME", True):
        module.CUDA_HOME = module.env.CUDA_HOME = module._find_cuda_home()
