"""The installed Triton: its release, its files, and the ptxas that it would run."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from jitkern._base.environment import AT_START
from jitkern._compilers.builds import build_of, file_sha256
from jitkern._compilers.toolchain import Toolchain, Tools, installed_wheels, package_of, version_of
from jitkern._model.entry import Entry
from jitkern._model.key import Key

PTXAS_VARIABLES = {"ptxas": "TRITON_PTXAS_PATH", "ptxas-blackwell": "TRITON_PTXAS_BLACKWELL_PATH"}
LIBDEVICE_VARIABLE = "TRITON_LIBDEVICE_PATH"
# What Triton's own key covers: its Python, its compiler, libdevice and ptxas.
_TRITON_FILES = (".py", "/libtriton.so", ".bc", *(f"/{program}" for program in PTXAS_VARIABLES))
_NOT_COMPILED_WITH = (
    *("include/", "profiler/", "backends/amd/", "language/extra/hip/"),
    *("backends/nvidia/include/", "backends/nvidia/lib/cupti", "experimental/gsan/"),
    *("experimental/gluon/amd/", "experimental/gluon/language/amd/", "tools/triton_to_gluon"),
)

_PROBE = "import triton\n@triton.jit\ndef probe(x):\n    triton.language.store(x, 1.0)\n"


class Triton(Toolchain):
    name, backend, probe = "triton", f"{__name__}.backend", ("probe.py", {}, _PROBE)

    def __init__(self, package: Path) -> None:
        self.home, self._programs = package.parent, package / "backends/nvidia/bin"
        wheels = installed_wheels([str(self.home)])
        self.release = version_of(package, wheels, "triton", "pytorch_triton")
        wheel = wheels.get("triton")
        self.build = build_of(package, _TRITON_FILES, _NOT_COMPILED_WITH, wheel, "language/extra/")
        self.import_path, self._hashes = (self.home,), dict[str, str]()

    @classmethod
    def find(cls) -> Self | None:
        return cls(package) if (package := package_of("triton")) else None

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

    def versions(self) -> Iterator[str]:
        if not self.build.is_edited:
            yield self._version(with_build=False)
        yield self._version(with_build=True)  # for when another build has taken the usual name

    def tools(self) -> Tools:
        """Asked each time, since a program may name another ptxas at any time."""
        libdevice = os.environ.get(LIBDEVICE_VARIABLE)
        files = {"ptxas": self.ptxas, "libdevice": libdevice and os.path.abspath(libdevice)}
        return super().tools() | {"build": self.build.digest, **files}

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

    def _would_assemble(self, entry: Entry) -> bool:
        """Whether Triton would run the same ptxas of its own here, or has none to run."""
        if program := entry.metadata.get("ptxas"):
            return PTXAS_VARIABLES.get(program) not in self.ptxas
        return not (self.ptxas or (self._programs / "ptxas").exists())

    def objection(self, entry: Entry) -> str | None:
        stated = entry.metadata.get("build")  # before 0.3.0, entries named only the release
        if stated == self.build.digest if stated else not self.build.is_edited:
            return None
        builds = f"{self.build.digest} wanted, {stated} cached"
        return f"Its entry is from another build of Triton {self.release} ({builds})."

    def may_stand_in(self, key: Key, entry: Entry, is_last_resort: bool) -> bool:
        is_ours = not self.objection(entry)
        if "triton" in key.options:  # an adopted kernel, which must be what Triton would build here
            return is_ours and (is_last_resort or self._would_assemble(entry))
        is_hot_fixed = self.build.is_edited and entry.compiler_version.startswith(self.release)
        return is_ours or not is_hot_fixed


def triton_release() -> str | None:
    """The version of Triton's runtime, whichever ptxas this process has."""
    return found.release if (found := Triton.installed()) else None


def triton_build() -> str | None:
    """A digest of the installed Triton's files, which an edit or another build of it changes."""
    return found.build.digest if (found := Triton.installed()) else None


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
