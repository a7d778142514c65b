"""All that decides a build and is known before it runs, with no word of where its files lie.

A folder that a command searches, or that holds an input, is called `<0>`, `<1>` and so on. Any
other path stays as it is, since it may be compiled in.
"""

import hashlib
import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

from jitkern._adopt.native.commands import (
    FOLDER_FLAGS,
    HOST_FLAGS,
    LIBRARY_FLAGS,
    SOURCE_ENDINGS,
    Build,
    Step,
    Word,
)
from jitkern._compilers.toolchain import package_of

# What gcc, ld and nvcc read. LIBRARY_PATH is left out: only images with a toolkit set it, and the
# archives that it leads to are among the files that a build has read.
HEADER_VARIABLES = "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "INCLUDES", "SYSTEM_INCLUDES"
VARIABLES = (
    *HEADER_VARIABLES,
    *("COMPILER_PATH", "GCC_EXEC_PREFIX", "SOURCE_DATE_EPOCH", "LD_RUN_PATH", "LIBRARIES"),
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CCC_OVERRIDE_OPTIONS"),
    *(f"{tool}_FLAGS" for tool in ("CUDAFE", "NVVM", "OCG", "PTXAS", "NVLINK", "LLVMC")),
)

_ABSOLUTE_INCLUDE = re.compile(rb'^([ \t]*#[ \t]*include[ \t]*")(/[^"\n]+)', re.MULTILINE)
_SHARED_LIBRARY = re.compile(r"\.so(\.\d+)*$")
_RUNTIME = re.compile(r"^-l:libcudart\.so[.\d]*$")  # SGLang's spelling, with NVIDIA's wheels


class Recipe:
    def __init__(self, build: Build) -> None:
        """Raises `Uncacheable`, or `OSError` if an input cannot be read."""
        self.build, self.steps = build, build.steps()
        self.folders: dict[str, str] = {}  # each one's name, by its path
        self.inputs: dict[str, str] = {}  # each one's digest, by its name
        self._outputs = {step.output: f"<output {n}>" for n, step in enumerate(self.steps)}
        self.commands = [self._command(step) for step in self.steps]

    def identity(self) -> dict[str, Any]:
        flags = [word for command in self.commands for word in command]
        given, needs = self.build.environment, installation()
        if "-ltorch" not in flags:
            del needs["torch"]
        if any("=native" in flag for flag in flags):
            needs["CPU"] = _processor()
        variables = {
            name: short_hash(os.fsencode(given[name])) for name in VARIABLES if given.get(name)
        }
        return {"flags": flags, "inputs": self.inputs, "variables": variables, "needs": needs}

    def path(self, name: str) -> str:
        """Where a name leads here."""
        number, _, rest = name[1:].partition(">")
        return [*self.folders][int(number)] + rest if name[0] == "<" else name

    def _command(self, step: Step) -> list[str]:
        program = "python" if step.program == sys.executable else os.path.basename(step.program)
        if not (self.build.through_ninja or step.is_nvcc):
            program = "c++"  # TVM takes the first that it finds, under any name
        for path in step.inputs:
            if path not in self._outputs:
                self._input(path)
        # nvcc's host compiler counts by its version, and is named only where there is one.
        words = (word for word in step.words if {word.text, word.flag}.isdisjoint(HOST_FLAGS))
        return [program, *(self._word(word, step) for word in words)]

    def _word(self, word: Word, step: Step) -> str:
        path = self.build.path(word.value)
        if word.flag in (*FOLDER_FLAGS, *LIBRARY_FLAGS):
            return word.text if "," in word.value else word.holding(self._folder(path))
        if path in self._outputs:
            return word.holding(self._outputs[path])
        if path in step.inputs or _is_read(path):
            return word.holding(self._input(path))
        for part in re.split("[=,@]", word.text)[1:]:  # as in -Wl,--version-script=exports
            if _is_read(named := self.build.path(part)):
                self._input(named)
        return _RUNTIME.sub("-lcudart", word.text)

    def _folder(self, path: str) -> str:
        return self.folders.setdefault(path, f"<{len(self.folders)}>")

    def _name(self, path: str) -> str:
        return f"{self._folder(os.path.dirname(path))}/{os.path.basename(path)}"

    def _input(self, path: str) -> str:
        name, content = self._name(path), Path(path).read_bytes()
        if path.endswith(SOURCE_ENDINGS):
            content = _ABSOLUTE_INCLUDE.sub(self._named_include, content)
            if path.endswith(".cu") and not self.build.through_ninja:  # often a temporary name
                name = f"{os.path.dirname(name)}/*.cu"
        self.inputs[name] = short_hash(content)
        return name

    def _named_include(self, match: re.Match[bytes]) -> bytes:
        return match[1] + os.fsencode(self._name(os.fsdecode(match[2])))


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def installation() -> dict[str, str]:
    """What a binary is tied to, beside its headers."""
    version = (package_of("torch") or Path(os.devnull)) / "version.py"
    stated = version.is_file() and re.search(r"__version__ = ['\"](.+)['\"]", version.read_text())
    return {"Python": sysconfig.get_config_var("SOABI"), "torch": stated[1] if stated else "none"}


def _is_read(path: str) -> bool:
    """Of a shared library, a binary holds only the path."""
    return os.path.isfile(path) and not _SHARED_LIBRARY.search(path)


def _processor() -> str:
    first = Path("/proc/cpuinfo").read_bytes().partition(b"\n\n")[0]
    return short_hash(b"".join(re.findall(rb"(?m)^(?:flags|Features).*", first)))
