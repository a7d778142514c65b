"""Finds the installed compilers and their versions, without importing or running any.

Every hit does this, so it reads a usual wheel's version off the name of its `.dist-info` folder.
`importlib.metadata` takes milliseconds over it, and is left for the unusual cases.
"""

import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path

from jitkern._base.environment import AT_START
from jitkern._base.errors import CompilerMissing
from jitkern._base.locking import importing
from jitkern._base.memo import Memo
from jitkern._compilers.builds import build_of, file_sha256
from jitkern._model.entry import Entry
from jitkern._model.key import ARTIFACT_FORMAT, Key
from jitkern._model.kinds import KINDS

PTXAS_VARIABLES = {"ptxas": "TRITON_PTXAS_PATH", "ptxas-blackwell": "TRITON_PTXAS_BLACKWELL_PATH"}
LIBDEVICE_VARIABLE = "TRITON_LIBDEVICE_PATH"
_METADATA = ".dist-info"
# What Triton's own key covers: its Python, its compiler, libdevice and ptxas.
_TRITON_FILES = (".py", "/libtriton.so", ".bc", *(f"/{program}" for program in PTXAS_VARIABLES))
_NOT_COMPILED_WITH = (
    *("include/", "profiler/", "backends/amd/", "language/extra/hip/"),
    *("backends/nvidia/include/", "backends/nvidia/lib/cupti", "experimental/gsan/"),
    *("experimental/gluon/amd/", "experimental/gluon/language/amd/", "tools/triton_to_gluon"),
)

Wheels = dict[str, Path]  # the folder of each one's metadata, by its name with underscores


class Triton:
    def __init__(self, package: Path) -> None:
        self.home, self._programs = package.parent, package / "backends/nvidia/bin"
        wheels = _wheels([str(self.home)])
        self.release = _version(package, wheels, "triton", "pytorch_triton")
        wheel = wheels.get("triton")
        self.build = build_of(package, _TRITON_FILES, _NOT_COMPILED_WITH, wheel, "language/extra/")
        self._hashes: dict[str, str] = {}

    @property
    def ptxas(self) -> dict[str, str]:
        """Each variable that names a ptxas in place of Triton's own, and that program."""
        named: dict[str, str] = {}
        for program, variable in PTXAS_VARIABLES.items():
            given = _given(variable)
            if not given and (first := _given(PTXAS_VARIABLES["ptxas"])):
                given = None if (self._programs / program).exists() else first
            if found := given and _program(given):
                with suppress(OSError):
                    if os.path.samefile(found, self._programs / program):
                        continue
                named[variable] = found
        return named

    @property
    def version(self) -> str:
        """As entries name it."""
        return self._version(self.build.is_edited)

    @property
    def version_with_build(self) -> str:
        """For an entry whose usual name is taken by another build of the same release."""
        return self._version(True)

    def _version(self, with_build: bool) -> str:
        version, named = self.release + f"_{self.build.digest}" * with_build, self.ptxas
        for path in dict.fromkeys(named.values()):
            # By its bytes, since asking for its version would make every hit start a process.
            if path not in self._hashes:
                self._hashes[path] = file_sha256(path)[:12]
            version += f"_ptxas{self._hashes[path]}"
        # Which of its own programs are replaced decides which archs get the named one.
        replaced = (p for p, v in PTXAS_VARIABLES.items() if v in named)
        return version + "".join(f"_for-{p}" for p in replaced if (self._programs / p).exists())

    def would_assemble(self, entry: Entry) -> bool:
        """Whether Triton would run the same ptxas of its own here, or has none to run."""
        if program := entry.metadata.get("ptxas"):
            return PTXAS_VARIABLES.get(program) not in self.ptxas
        return not (self.ptxas or (self._programs / "ptxas").exists())

    def built(self, entry: Entry) -> bool:
        """Whether this build made the binary. Before 0.3.0, entries named only the release."""
        stated: str | None = entry.metadata.get("build")
        return stated == self.build.digest if stated else not self.build.is_edited


class Nvrtc:
    """An installed NVRTC. Its paths are wheels' metadata, or a toolkit's library and headers."""

    def __init__(
        self, cupy: Path, library: Path, runtime: Path, crt: Path | None, version: str
    ) -> None:
        self._cupy, self._library, self._runtime, self._crt = cupy, library, runtime, crt
        self.version = version  # as entries name it: `<NVRTC>_<CuPy>_<CUDA runtime>`
        self.version_with_crt = version  # of those that may have read `crt/mma.h`
        if crt and _release(crt) != _release(library):
            self.version_with_crt += f"_crt{_release(crt)}"

    def library_file(self) -> Path:
        found = self._library
        return _file_of(found, "libnvrtc.so") if found.suffix == _METADATA else found

    def include_dirs(self) -> list[Path]:
        cccl, found = self._cupy / "_core/include/cupy/_cccl", self._runtime
        runtime = _file_of(found, "cuda_bf16.h").parent if found.suffix == _METADATA else found
        return [cccl / "libcudacxx", cccl / "cub", cccl / "thrust", runtime]

    def holds_runtime(self, folder: Path) -> bool:
        """Whether the runtime's headers are in `folder`. It reads no wheel's list of files."""
        if self._runtime.suffix != _METADATA:
            return folder.resolve() == self._runtime.resolve()
        cuda = (
            "cuda_runtime" if "_cu12" in self._runtime.name else "cu" + _release(self._runtime)[:2]
        )
        return folder.resolve() == (self._runtime.parent / "nvidia" / cuda / "include").resolve()

    def crt_include_dir(self) -> Path | None:
        return self._crt and _file_of(self._crt, "mma.hpp").parents[1]


_installed: Memo[str, Triton | Nvrtc | None] = Memo()


def toolchain(kind: str) -> Triton | Nvrtc | None:
    """The installed compiler for a kind of entry."""
    name = KINDS[kind].toolchain

    def find() -> Triton | Nvrtc | None:
        with importing:
            return TOOLCHAINS[name]()

    return _installed.once(name, find)


def installed_version(kind: str) -> str | None:
    return next(installed_versions(kind), None)


def installed_versions(kind: str) -> Iterator[str]:
    """Each version that the installed compiler may give an entry, the usual one first."""
    if KINDS[kind].is_artifact:
        yield ARTIFACT_FORMAT
    elif found := toolchain(kind):
        yield found.version
        if isinstance(found, Nvrtc) and found.version_with_crt != found.version:
            yield found.version_with_crt
        elif isinstance(found, Triton) and not found.build.is_edited:
            yield found.version_with_build


def triton_release() -> str | None:
    """The version of Triton's runtime, whichever ptxas this process has."""
    return found.release if isinstance(found := toolchain("triton"), Triton) else None


def triton_build() -> str | None:
    """A digest of the installed Triton's files, which an edit or another build of it changes."""
    return found.build.digest if isinstance(found := toolchain("triton"), Triton) else None


def cupy_package() -> Path | None:
    return _package("cupy")


def cupy_release() -> str | None:
    package = _package("cupy")
    return _version(package, _wheels(), "cupy_cuda13x", "cupy_cuda12x") if package else None


def missing_compiler(key: Key, cause: str = "is not installed") -> CompilerMissing:
    return CompilerMissing(
        f"{key} is not in the cache, and {key.kind.toolchain} {cause}. "
        f"Install {key.kind.install}, or use a cache warmed where it is installed."
    )


def find_triton() -> Triton | None:
    return Triton(package) if (package := _package("triton")) else None


def find_nvrtc() -> Nvrtc | None:
    if (cupy := _package("cupy")) is None:
        return None
    wheels, cupy_version = _wheels(), cupy_release()
    # With the wheels of both CUDA versions installed, CuPy's build says which was meant.
    prefers_12 = "cupy_cuda13x" not in wheels and "cupy_cuda12x" in wheels
    for suffix in ("_cu12", "") if prefers_12 else ("", "_cu12"):
        library = wheels.get(f"nvidia_cuda_nvrtc{suffix}")
        if library and (runtime := wheels.get(f"nvidia_cuda_runtime{suffix}")):
            crt = wheels.get("nvidia_cuda_nvcc_cu12" if suffix else "nvidia_cuda_crt")
            version = f"{_release(library)}_{cupy_version}_{_release(runtime)}"
            return Nvrtc(cupy, library, runtime, crt, version)
    for file, headers in _toolkits():
        stated = re.search(r"CUDART_VERSION +(\d+)", (headers / "cuda_runtime_api.h").read_text())
        version = f"{file.name.removeprefix('libnvrtc.so.')}_{cupy_version}_{stated and stated[1]}"
        return Nvrtc(cupy, file, headers, None, version)
    return None


TOOLCHAINS = {"triton": find_triton, "nvrtc": find_nvrtc}  # each is also the name of a kind


def _toolkits() -> Iterator[tuple[Path, Path]]:
    """NVRTC and the runtime's headers, where conda or NVIDIA's installer has put them."""
    roots = sys.prefix, os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"
    for root in map(Path, filter(None, roots)):
        for place in (*sorted(root.glob("targets/*")), root):
            if (place / "include/cuda_runtime_api.h").is_file():
                for file in sorted(place.glob("lib*/libnvrtc.so.*.*.*"), reverse=True):
                    yield file, place / "include"


def _given(variable: str) -> str | None:
    """Its value, unless Inductor has put torch's ptxas there, which it does only on some runs."""
    value = os.environ.get(variable)
    is_torchs = value and value.endswith("/torch/bin/ptxas") and value != AT_START.get(variable)
    return None if is_torchs else value


def _program(name: str) -> str | None:
    """The program that running `name` would start. With none, Triton falls back on its own."""
    folders = [""] if os.sep in name else os.get_exec_path()
    paths = (os.path.abspath(os.path.join(folder, name)) for folder in folders)
    return next((p for p in paths if os.path.isfile(p) and os.access(p, os.R_OK | os.X_OK)), None)


def _package(module: str) -> Path | None:
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(module)
        if spec and not getattr(spec, "origin", None):  # a proxy has taken the module's place
            spec = PathFinder.find_spec(module)
        if spec and spec.origin:
            return Path(spec.origin).parent
    return None


def _wheels(folders: list[str] | None = None) -> Wheels:
    """The first on `sys.path` of each wheel that may be part of a compiler."""
    found: Wheels = {}
    for folder in folders or sys.path:
        with suppress(OSError):
            found = _wheels_in(os.path.abspath(folder), os.stat(folder or ".").st_mtime_ns) | found
    return found


@lru_cache
def _wheels_in(folder: str, modified: int) -> Wheels:
    names = [name for name in os.listdir(folder) if "cuda" in name or "triton" in name]
    ours = (name for name in names if name.endswith(_METADATA))
    return {name.partition("-")[0]: Path(folder, name) for name in ours}


def _release(wheel: Path) -> str:
    return wheel.stem.partition("-")[2]


def _version(package: Path, wheels: Wheels, *usual_names: str) -> str:
    """The version of the distribution that installed `package`, with its name if unusual."""
    for wheel in filter(None, map(wheels.get, usual_names)):
        if wheel.parent == package.parent and _release(wheel).replace(".", "").isdecimal():
            return _release(wheel)
    from importlib import metadata

    # The likely ones first, as reading every RECORD is slow.
    folders = sorted(package.parent.glob(f"*{_METADATA}"), key=lambda f: package.name not in f.name)
    for found in map(metadata.Distribution.at, folders):
        if f"\n{package.name}/__init__.py," in f"\n{found.read_text('RECORD')}":
            name = re.sub(r"[\W_]+", "_", found.name.lower())
            return found.version if name in usual_names else f"{found.version}-{name}"
    for name in usual_names:  # an editable install lies apart from its metadata
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    files = [package / "_version.py", package / "__init__.py"]
    text = "".join(file.read_text() for file in files if file.is_file())
    stated = re.search(r"""__version__ = ['"]([\w.+]+)""", text)
    return f"{stated[1] if stated else 0}-unpackaged"


def _file_of(wheel: Path, name: str) -> Path:
    from importlib import metadata

    for file in metadata.Distribution.at(wheel).files or ():
        if file.name.startswith(name):
            return Path(file.locate())
    raise FileNotFoundError(f"{wheel.stem} has no {name}; install it again")
