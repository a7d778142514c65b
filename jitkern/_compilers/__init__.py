"""The compilers as the cache sees them: a version, and a call from a key to an entry.

They run in a child process (`child.py`). Triton is steered by process-wide settings that belong to
the user's own kernels, and a compiler that crashes or runs out of memory must not take a worker
with it.
"""

import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from jitkern._entry import Entry
from jitkern._errors import CompilerMissing
from jitkern._key import Key
from jitkern._locking import importing
from jitkern._memo import Memo

if TYPE_CHECKING:
    from jitkern._compilers.process import CompilerProcess


class Compiler(NamedTuple):
    module: str
    distributions: tuple[tuple[str, ...], ...]  # the ways in which it can be installed
    install: str


_TRITON = Compiler("triton", (("triton",), ("pytorch-triton",)), "Triton")
COMPILERS = {
    "triton": _TRITON,
    "nvrtc": Compiler(
        "cupy",
        (
            ("nvidia-cuda-nvrtc", "cupy-cuda13x", "nvidia-cuda-runtime"),
            ("nvidia-cuda-nvrtc-cu12", "cupy-cuda12x", "nvidia-cuda-runtime-cu12"),
        ),
        "jitkern's cu13 extra (cu12 with a CUDA 12 build of torch)",
    ),
    # What makes the entries of adopted kernels: their binaries, and their autotuning choices.
    "triton_jit": _TRITON,
    "autotune": _TRITON,
}
BUILDERS = ("triton", "nvrtc")  # the ones that are installed apart

_tuning: ContextVar[tuple[Callable[[Key], Entry], "CompilerProcess"] | None] = ContextVar(
    "tuning", default=None
)
_installed: Memo[str, dict[str, str]] = Memo()


def installed_distributions(compiler: str) -> dict[str, str]:
    """The packages that make up a compiler, with their versions. Nothing is imported or run."""
    return _installed.once(compiler, lambda: _find(COMPILERS[compiler]))


def installed_version(compiler: str) -> str | None:
    """For NVRTC it covers the headers too: `<NVRTC>_<CuPy>_<CUDA runtime>`."""
    return "_".join(installed_distributions(compiler).values()) or None


def _find(compiler: Compiler) -> dict[str, str]:
    try:
        if importlib.util.find_spec(compiler.module) is None:
            return {}
    except (ImportError, ValueError):
        return {}
    for names in compiler.distributions:
        try:
            with importing:
                return {name: importlib.metadata.version(name) for name in names}
        except importlib.metadata.PackageNotFoundError:
            continue
    return {}


def missing_compiler(key: Key, cause: str = "is not installed") -> CompilerMissing:
    return CompilerMissing(
        f"{key} is not in the cache, and {key.compiler} {cause}. "
        f"Install {COMPILERS[key.compiler].install}, or use a cache warmed where it is installed."
    )


def compile_once(key: Key) -> Entry:
    if under_way := _tuning.get():
        decide, process = under_way
        return decide(key) if key.compiler == "autotune" else process.compile(key)
    with _new_process() as process:
        return process.compile(key)


@contextmanager
def tuning(decide: Callable[[Key], Entry]) -> Iterator[None]:
    """Inside, `decide` makes a missing choice, and one process compiles all the candidates."""
    with _new_process() as process:
        token = _tuning.set((decide, process))
        try:
            yield
        finally:
            _tuning.reset(token)


def _new_process() -> "CompilerProcess":
    with importing:
        from jitkern._compilers.process import CompilerProcess

    return CompilerProcess()
