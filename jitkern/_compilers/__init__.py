"""The compilers as the cache sees them: a version, and a call from a key to an entry.

They run in a child process (`child.py`). Triton is steered by process-wide settings that belong to
the user's own kernels, and a compiler that crashes or runs out of memory must not take a worker
with it.
"""

import importlib.metadata
import importlib.util
from typing import NamedTuple

from jitkern._entry import Entry
from jitkern._errors import CompilerMissing
from jitkern._key import Key
from jitkern._locking import importing
from jitkern._memo import Memo


class Compiler(NamedTuple):
    module: str
    distributions: tuple[tuple[str, ...], ...]  # the ways in which it can be installed
    install: str


COMPILERS = {
    "triton": Compiler("triton", (("triton",), ("pytorch-triton",)), "Triton"),
    "nvrtc": Compiler(
        "cupy",
        (
            ("nvidia-cuda-nvrtc", "cupy-cuda13x", "nvidia-cuda-runtime"),
            ("nvidia-cuda-nvrtc-cu12", "cupy-cuda12x", "nvidia-cuda-runtime-cu12"),
        ),
        "jitkern's cu13 extra (cu12 with a CUDA 12 build of torch)",
    ),
}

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
    with importing:
        from jitkern._compilers.process import CompilerProcess

    with CompilerProcess() as process:
        return process.compile(key)
