"""The installed NVRTC, with the headers of CuPy and of the CUDA runtime."""

import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Self

from jitkern._base.locking import importing
from jitkern._compilers.toolchain import (
    METADATA,
    Toolchain,
    Tools,
    installed_wheels,
    package_of,
    release_of,
    version_of,
)

_PROBE = "#include <cuda/std/cstdint>\n__global__ void probe(__nv_bfloat16* x) { *x = 1.0f; }"


class Nvrtc(Toolchain):
    """An installed NVRTC. Its paths are wheels' metadata, or a toolkit's library and headers."""

    name, backend, probe = "nvrtc", f"{__name__}.backend", ("probe.cu", {"threads": 1}, _PROBE)

    def __init__(
        self, cupy: Path, library: Path, runtime: Path, crt: Path | None, version: str
    ) -> None:
        self._cupy, self._library, self._runtime, self._crt = cupy, library, runtime, crt
        self.version = version  # as entries name it: `<NVRTC>_<CuPy>_<CUDA runtime>`
        self._version_with_crt = version  # of those that may have read `crt/mma.h`
        if crt and release_of(crt) != release_of(library):
            self._version_with_crt += f"_crt{release_of(crt)}"

    @classmethod
    def find(cls) -> Self | None:
        if (cupy := package_of("cupy")) is None:
            return None
        wheels, cupy_version = installed_wheels(), cupy_release()
        # With the wheels of both CUDA versions installed, CuPy's build says which was meant.
        prefers_12 = "cupy_cuda13x" not in wheels and "cupy_cuda12x" in wheels
        for suffix in ("_cu12", "") if prefers_12 else ("", "_cu12"):
            library = wheels.get(f"nvidia_cuda_nvrtc{suffix}")
            if library and (runtime := wheels.get(f"nvidia_cuda_runtime{suffix}")):
                crt = wheels.get("nvidia_cuda_nvcc_cu12" if suffix else "nvidia_cuda_crt")
                version = f"{release_of(library)}_{cupy_version}_{release_of(runtime)}"
                return cls(cupy, library, runtime, crt, version)
        for file, headers in _toolkits():
            stated = re.search(
                r"CUDART_VERSION +(\d+)", (headers / "cuda_runtime_api.h").read_text()
            )
            release = file.name.removeprefix("libnvrtc.so.")
            return cls(
                cupy, file, headers, None, f"{release}_{cupy_version}_{stated and stated[1]}"
            )
        return None

    def versions(self) -> Iterator[str]:
        return iter(dict.fromkeys((self.version, self._version_with_crt)))

    @cache  # noqa: B019 (there is one for a process, and reading a wheel's list of files is slow)
    def tools(self) -> Tools:
        with importing:
            crt = self.crt_include_dir()
            return {
                "version": self.version,
                "library": str(self.library_file()),
                "include_dirs": list(map(str, self.include_dirs())),
                "crt": crt and [str(crt), self._version_with_crt],
            }

    def library_file(self) -> Path:
        found = self._library
        return _file_of(found, "libnvrtc.so") if found.suffix == METADATA else found

    def include_dirs(self) -> list[Path]:
        cccl, found = self._cupy / "_core/include/cupy/_cccl", self._runtime
        runtime = _file_of(found, "cuda_bf16.h").parent if found.suffix == METADATA else found
        return [cccl / "libcudacxx", cccl / "cub", cccl / "thrust", runtime]

    def holds_runtime(self, folder: Path) -> bool:
        """Whether the runtime's headers are in `folder`. It reads no wheel's list of files."""
        if self._runtime.suffix != METADATA:
            return folder.resolve() == self._runtime.resolve()
        cuda = (
            "cuda_runtime"
            if "_cu12" in self._runtime.name
            else "cu" + release_of(self._runtime)[:2]
        )
        return folder.resolve() == (self._runtime.parent / "nvidia" / cuda / "include").resolve()

    def crt_include_dir(self) -> Path | None:
        return self._crt and _file_of(self._crt, "mma.hpp").parents[1]


def cupy_release() -> str | None:
    package, names = package_of("cupy"), ("cupy_cuda13x", "cupy_cuda12x")
    return version_of(package, installed_wheels(), *names) if package else None


def _toolkits() -> Iterator[tuple[Path, Path]]:
    """NVRTC and the runtime's headers, where conda or NVIDIA's installer has put them."""
    roots = sys.prefix, os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"
    for root in map(Path, filter(None, roots)):
        for place in (*sorted(root.glob("targets/*")), root):
            if (place / "include/cuda_runtime_api.h").is_file():
                for file in sorted(place.glob("lib*/libnvrtc.so.*.*.*"), reverse=True):
                    yield file, place / "include"


def _file_of(wheel: Path, name: str) -> Path:
    from importlib import metadata

    for file in metadata.Distribution.at(wheel).files or ():
        if file.name.startswith(name):
            return Path(file.locate())
    raise FileNotFoundError(f"{wheel.stem} has no {name}; install it again")
