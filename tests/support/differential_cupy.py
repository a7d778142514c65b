"""Records a CuPy kernel, changes one thing, and compares a strict worker's binary with CuPy's own.

The variables come from CuPy's sources, and the flags from the ways in which NVRTC takes an arch, a
folder or a choice of arithmetic.
"""

import itertools
import re
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import jitkern
from jitkern._compilers.toolchain import toolchain
from tests.support.differential import OUT_OF_BOUNDS, verdict
from tests.support.forks import Forks
from tests.support.project import write

# CuPy's own compiling code, as far as it runs with no GPU. The result is the machine code.
_PROGRAM = '''
import hashlib, io, re, struct, types
from cupy._core.core import compile_with_cache
from cupy.cuda import compiler

class Module(compiler.function.Module):
    def load(self, cubin): self.cubin = cubin

def machine_code(elf):
    start, size, count = *struct.unpack_from("<Q", elf, 40), *struct.unpack_from("<HH", elf, 58)
    sections = (struct.unpack_from("<IIQQQQ", elf, start + n * size) for n in range(count))
    return b"".join(elf[at : at + length] for _, _, flags, _, at, length in sections if flags & 4)

compiler.function = types.SimpleNamespace(Module=Module)
find_arch = compiler._get_arch_for_options_for_nvrtc.__wrapped__
compiler._get_arch_for_options_for_nvrtc = find_arch
source = """
#include <cuda_fp16.h>
#include "value.cuh"
extern "C" __global__ void mix(float* x, __half* h) {
  int forgotten;
  x[0] = x[1] * VALUE + x[2] / sqrtf(x[3]) + __half2float(h[0]) + WARP;
}
"""
options, log = (FLAGS"-DWARP=32", "-I", "headers"), io.StringIO()
cubin = compile_with_cache(source, options, arch="90", log_stream=log).cubin
result = [hashlib.sha256(machine_code(cubin)).hexdigest(), "forgotten" in log.getvalue()]
'''
_FLAGS = (
    *("-arch=sm_80", "--gpu-architecture=compute_80", "-ftz=false", "--fmad=false", "-lineinfo"),
    *("--use_fast_math", "--prec-div=false", "--maxrregcount=24", "-std=c++20", "-G"),
    *("-Xptxas=-O0", "-Ishadowing", "--include-path=shadowing", "-Itoolkit", "-Iother_toolkit"),
    *("-Iinner_toolkit", "-Iabsent"),
)
_FILES = {"headers/value.cuh": "#define VALUE 3\n", "shadowing/value.cuh": "#define VALUE 5\n"}
_DOUBLING = "\n#define __half2float(x) (2 * __half2float(x))\n"


class Workers(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self._numbers, self._forks = folder, itertools.count(), {}
        self.manifest, self.cache = folder / "kernels.json", folder / "warmed"

    def run(self, flag="", edit=("", ""), files=(), adopt="cupy", at_start=None, **env):
        folder = write(self.folder / f"run{next(self._numbers)}", _FILES | dict(files))
        _copy_toolkits(folder, flag)
        program = _PROGRAM.replace("FLAGS", flag and f"{flag!r}, ").replace(*edit)
        env = {f"{name}_CACHE_DIR": folder / name for name in ("JITKERN", "CUPY")} | env
        # CuPy reads the name of its folder as it is imported.
        start = partial(Forks, JITKERN_ADOPT=adopt, CUPY_CACHE_DIR=folder / "CUPY")
        if at_start or not adopt:
            with start(**at_start or {}) as forks:
                return forks(program, folder, **env)
        if not self._forks:
            self._forks = self.enter_context(start("import cupy"))
        return self._forks(program, folder, **env)

    def record(self, **change):
        report = self.run(JITKERN_RECORD=self.manifest, **change)
        assert "result" in report, report
        assert jitkern.warm(90, manifest=self.manifest, cache_dir=self.cache)

    def compare(self, **change):
        """A strict worker must agree with CuPy, and so must one that compiles the change itself."""
        stock = self.run(adopt=None, **change)
        verdict(self.run(**change), lambda: stock)
        served = self.run(JITKERN_STRICT=1, JITKERN_CACHE_LAYERS=self.cache, **change)
        return verdict(served, lambda: stock)


def _copy_toolkits(folder, flag):
    """The same headers in another folder, or with one changed: included by the source, or by it."""
    changed = {"toolkit": "", "other_toolkit": "cuda_fp16.h", "inner_toolkit": "cuda_fp16.hpp"}
    if (name := flag.removeprefix("-I")) in changed:
        (folder / name).mkdir()
        for header in toolchain("nvrtc").include_dirs()[-1].iterdir():
            if header.name == changed[name]:
                (folder / name / header.name).write_text(header.read_text() + _DOUBLING)
            else:
                (folder / name / header.name).symlink_to(header)


def trials(workers):
    """Each change by its name, and the function that tries it."""
    workers.record()
    changes = {f"flag {flag}": {"flag": flag} for flag in _FLAGS} | {
        "nothing": {},
        "edit source": {"edit": ("x[1] *", "x[1] +")},
        "edit macro": {"edit": ("WARP=32", "WARP=64")},
        "edit arch": {"edit": ('arch="90"', 'arch="80"')},
        "edit header": {"files": {"headers/value.cuh": "#define VALUE 4\n"}},
        "edit header in the current folder": {
            "files": {"value.cuh": "#define VALUE 6\n"},
            "CUPY_CACHE_IN_MEMORY": 1,
        },
    }
    package = Path(find_spec("cupy").origin).parent
    files = package / "_environment.py", *package.glob("cuda/*.py"), *package.glob("_core/*.py")
    text = "".join(file.read_text() for file in files)
    for name in sorted(set(re.findall(r"""['"](CUPY_[A-Z_]+)['"]""", text)) - {"CUPY_CACHE_DIR"}):
        changes[f"variable {name}"] = {"at_start": {name: 1}}
    return {
        name: partial(workers.compare, **change)
        for name, change in changes.items()
        if not OUT_OF_BOUNDS.search(name)
    }
