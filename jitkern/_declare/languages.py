"""The languages in which a kernel can be declared: how each is read, and the options it takes."""

import math
import re
import sys
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import Any

from jitkern._base.locking import importing
from jitkern._model.key import Snapshot
from jitkern._model.kinds import CudaChoice, DeclaredCuda, DeclaredTriton, TritonChoice

TRITON_OPTIONS = {
    "num_warps": int,
    "num_stages": int,
    "num_ctas": int,
    "maxnreg": int,
    "enable_fp_fusion": bool,
}

# These would let the compiler read files that the key has not hashed, or change the target.
_RESERVED_FLAGS = ("-I", "--include-path", "-include", "--pre-include", "-arch", "--gpu-arch")
_READS_A_FILE = r"-(use-pch|pch-dir|options-file|optf)\b"
_MAX_BLOCK_DEPTH = 64
_MAX_CTAS = 16


class Triton:
    kind, choice_kind = DeclaredTriton, TritonChoice
    option_names = tuple(TRITON_OPTIONS)
    splits_boxes = True  # a tensor map's box that is too large for one copy

    def __init__(self) -> None:
        with importing:  # only the reader that is needed, since a first result waits for imports
            from jitkern._sources.python import snapshot_python
        self.snapshot = snapshot_python

    def refuse_changes(self, files: Snapshot, function: str) -> None:
        """Raise if this process has imported one of the files, and changed what the kernel uses."""
        stems = tuple(
            name.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2] for name in files
        )
        listed = "\n".join([*sys.modules, ""])  # a look at each name would slow every first hit
        is_loaded = any(f"{stem}\n" in listed for stem in stems)
        names = [name for name in listed.splitlines() if name.endswith(stems)] if is_loaded else []
        files_of = (
            (m, getattr(m, "__file__", None)) for m in map(sys.modules.get, [*names, "__main__"])
        )
        loaded = [(module, path) for module, path in files_of if isinstance(path, str)]
        if found := [(n, m) for m, path in loaded for n in files if f"/{path}".endswith(f"/{n}")]:
            with importing:
                from jitkern._declare.host_changes import refuse_changes

            refuse_changes(files, function, found)

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        _refuse_unknown(given, self.option_names, self.kind.name)
        for name, value in given.items():
            if type(value) is not (wanted := TRITON_OPTIONS[name]):
                raise ValueError(f"option {name} must be {wanted.__name__}, not {value!r}")
        for name, most in (("num_warps", 32), ("num_ctas", _MAX_CTAS)):
            if not 0 < (count := given.get(name, 1)) <= most or count.bit_count() != 1:
                raise ValueError(f"option {name} must be a power of two up to {most}, not {count}")
        return dict(given)


class Cuda:
    kind, choice_kind = DeclaredCuda, CudaChoice
    option_names = ("threads", "shared_bytes", "cluster", "flags")
    splits_boxes = False

    def __init__(self) -> None:
        with importing:
            from jitkern._sources.cuda import snapshot_cuda
        self.snapshot = snapshot_cuda

    def refuse_changes(self, files: Snapshot, function: str) -> None:
        """No host code can change a file of C++."""

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        _refuse_unknown(given, self.option_names, self.kind.name)
        return _nvrtc(given)


def language_of(source: Path) -> Triton | Cuda:
    if source.suffix not in (".py", ".cu"):
        raise ValueError(f"source {source.name!r} must end in .py (Triton) or .cu (CUDA C++)")
    return Triton() if source.suffix == ".py" else Cuda()


def _refuse_unknown(given: Mapping[str, Any], names: Iterable[str], compiler: str) -> None:
    if unknown := sorted(set(given) - set(names)):
        raise ValueError(f"unknown option {unknown[0]!r}; {compiler} takes {', '.join(names)}")


def needs_clusters(resolved: Mapping[str, Any]) -> bool:
    return bool(math.prod(resolved.get("cluster", ())) * resolved.get("num_ctas", 1) > 1)


def _nvrtc(given: Mapping[str, Any]) -> dict[str, Any]:
    if "threads" not in given:
        raise ValueError("a CUDA C++ kernel needs its block size: options={'threads': 256}")
    shared_bytes, flags = given.get("shared_bytes", 0), given.get("flags", ())
    if type(shared_bytes) is not int or shared_bytes < 0:
        raise ValueError(f"option shared_bytes must be a count of bytes, not {shared_bytes!r}")
    if isinstance(flags, Iterable) and not isinstance(flags, str):
        # A set's order differs from process to process, and the key's must not.
        flags = sorted(flags, key=str) if isinstance(flags, Set) else list(flags)
    if not isinstance(flags, list) or not all(isinstance(flag, str) for flag in flags):
        raise ValueError(f"option flags must be a list of NVRTC flags, not {flags!r}")
    if reserved := [flag for flag in flags if flag.strip().startswith(_RESERVED_FLAGS)]:
        raise ValueError(f"flag {reserved[0]!r} is not allowed; use include_dirs or archs")
    if reading := [flag for flag in flags if re.search(_READS_A_FILE, flag)]:
        raise ValueError(f"flag {reading[0]!r} reads a file, which the cache could not track")
    if (threads := _dims("threads", given["threads"], 1024))[2] > _MAX_BLOCK_DEPTH:
        raise ValueError(f"option threads may be at most {_MAX_BLOCK_DEPTH} along z: {threads}")
    return {
        "threads": threads,
        "shared_bytes": shared_bytes,
        "cluster": _dims("cluster", given.get("cluster", 1), 8),
        "flags": flags,
    }


def _dims(name: str, value: Any, most: int) -> list[int]:
    dims = list(value) if isinstance(value, tuple | list) else [value]
    sound = 1 <= len(dims) <= 3 and all(type(dim) is int and dim > 0 for dim in dims)
    if not sound or math.prod(dims) > most:
        raise ValueError(f"option {name} must be 1 to 3 sizes, at most {most} in all: {value!r}")
    return dims + [1] * (3 - len(dims))
