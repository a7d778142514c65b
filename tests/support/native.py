"""A small library that builds with ninja or nvcc, as the real ones do, and its differential trials.

It needs only `subprocess`, so most tests run it in their own process.
"""

import ctypes
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from jitkern import CacheMiss
from jitkern._adopt._shared.patching import temporary_adoptions
from jitkern._adopt.native import adoption, recipe
from jitkern._base.memo import set_aside
from tests.support.differential import verdict
from tests.support.project import write

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc on PATH")
needs_ninja = pytest.mark.skipif(not shutil.which("ninja"), reason="needs ninja on PATH")

HEADERS = """
#include "beside.h"
#include "../common/above.h"
#include <searched.h>
#include <system.h>
#if __has_include(<optional.h>)
#include <optional.h>
#endif
#ifndef EXTRA
#define EXTRA 0
#endif
#define SUM (BESIDE + ABOVE + SEARCHED + NESTED + SYSTEM + EXTRA)
"""
FILES = {
    "src/main.cpp": f'{HEADERS}\nint part(), archived();\nextern "C" int answer() '
    "{ return SUM + part() + archived() + 10; }",
    "src/kernel.cu": f"{HEADERS}\n__global__ void fill(int* x) {{ *x = SUM + 10; }}",
    "src/beside.h": "#define BESIDE 10",
    "common/above.h": "#define ABOVE 10",
    "first/.keep": "",
    "second/searched.h": '#include "deep/outer.h"\n#define SEARCHED 10',
    "second/deep/outer.h": '#include "nested.h"',
    "second/nested.h": "#define NESTED 10",
    "system/system.h": "#define SYSTEM 10",
    "wrapped.h": "int part() { return 10; }",
    "lib/archived.cpp": "int archived() { return 10; }",
    "exports": "{ global: *; };",
}
NINJA = """
# As torch writes it, with -MMD.
cxx = {cxx}
flags = -fPIC -I{root}/first -I {root}/second $
    -isystem {root}/system {flags}
rule compile
  command = $cxx -MMD -MF $out.d $flags -c $in -o $out
  depfile = $out.d
rule link
  command = $cxx -shared $in -L{root}/lib -larchived -Wl,--version-script=../exports -o $out
build main.o: compile {root}/src/main.cpp
build part.o: compile part.cpp
build answer.so: link main.o part.o
default answer.so
"""


class Checkout:
    def __init__(self, root):
        self.root, self.flags, self.cxx = Path(root), "", "c++"
        write(self.root, FILES)
        self.archive()

    def archive(self):
        commands = "c++ -fPIC -c archived.cpp && ar rcD libarchived.a archived.o"
        subprocess.run(commands, shell=True, cwd=self.root / "lib", check=True)

    def edit(self, name, text=None):
        """Make a 10 in it 11, or write it anew, and keep its size and time where that can be."""
        path = self.root / name
        before = path.stat() if path.exists() else None
        write(self.root, {name: text or path.read_text().replace("10", "11")})
        if before:
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        if name.startswith("lib/"):
            self.archive()

    def generate(self):
        """With a source that names a header by its whole path, as SGLang's do."""
        text = NINJA.format(root=self.root, flags=self.flags, cxx=self.cxx)
        wrapper = f'#include "{self.root}/wrapped.h"'
        write(self.root / "build", {"build.ninja": text, "part.cpp": wrapper})
        return self.root / "build"

    def ninja(self):
        """The answer of the shared library."""
        subprocess.run(["ninja", "-v"], cwd=self.generate(), check=True, capture_output=True)
        with tempfile.NamedTemporaryFile() as copy:  # a path that is loaded is not loaded again
            shutil.copy(self.root / "build/answer.so", copy.name)
            return ctypes.CDLL(copy.name).answer()

    def nvcc_command(self, nvcc="nvcc"):
        root = self.root
        folders = f"-I{root}/first --include-path {root}/second -isystem={root}/system"
        return f"{nvcc} {root}/src/kernel.cu --cubin -o {root}/kernel.cubin {folders} {self.flags}"

    def nvcc(self):
        """The cubin."""
        subprocess.run(self.nvcc_command().split(), check=True, capture_output=True)
        return (self.root / "kernel.cubin").read_bytes()


def without_tools(folder):
    """The variables of a machine with no ninja, nvcc or C++ compiler."""
    return {"PATH": str(folder / "absent"), "CUDA_HOME": str(folder / "absent")}


@contextmanager
def worker(**variables):
    """As in a new process that has adopted."""
    texts = {name: str(value) for name, value in variables.items()}
    with mock.patch.dict(os.environ, texts), set_aside(), temporary_adoptions():
        adoption.adopt(None)
        yield


def trials(folder, tool):
    """Each builds in another checkout than the recorded one, after one change."""
    cache = {"JITKERN_CACHE_DIR": folder / "cache"}
    with worker(**cache):
        getattr(Checkout(folder / "recorded"), tool)()

    def trial(change=lambda checkout: None, variables={}, hides_tools=True):  # noqa: B006
        checkout = Checkout(tempfile.mkdtemp(dir=folder))
        change(checkout)

        def report():
            try:
                return {"result": getattr(checkout, tool)()}
            except CacheMiss as miss:
                return {"miss": str(miss)}
            except subprocess.CalledProcessError as error:
                return {"error": error}

        def stock():
            shutil.rmtree(checkout.root / "build", ignore_errors=True)
            with mock.patch.dict(os.environ, variables):
                return report()

        hidden = without_tools(folder) if hides_tools else {}
        with worker(JITKERN_STRICT=1, **cache, **hidden, **variables):
            served = report()
        return verdict(served, stock)

    def through_script(checkout):
        """Of the same name and version as the compiler, but with another flag."""
        name = {"ninja": "c++", "nvcc": "gcc"}[tool]
        write(checkout.root, {name: f'#!/bin/sh\nexec {shutil.which(name)} -DEXTRA=1 "$@"'})
        (checkout.root / name).chmod(0o755)
        checkout.cxx, checkout.flags = (
            checkout.root / name,
            f"-ccbin {checkout.root}" * (name == "gcc"),
        )

    def editing(*edit):
        return partial(trial, lambda checkout: checkout.edit(*edit))

    def flagged(flag):
        return partial(trial, lambda checkout: setattr(checkout, "flags", flag))

    new = {"first/searched.h": "#define SEARCHED 1\n#define NESTED 1"}
    new |= {"second/deep/nested.h": "#define NESTED 1", "first/optional.h": "#define EXTRA 1"}
    new |= {"first/unrelated.h": "#error", "exports": "{ local: part; };"}
    values = dict.fromkeys(recipe.VARIABLES, "-DEXTRA=1") | {"LIBRARY_PATH": "/absent", "TZ": "UTC"}
    return {
        "nothing": trial,
        "nothing, with the tools": partial(trial, hides_tools=False),
        "compiler": partial(trial, through_script, hides_tools=False),
        **{f"edit {name}": editing(name) for name, text in FILES.items() if "10" in text},
        **{f"write {name}": editing(name, text) for name, text in new.items()},
        **{f"flag {flag}": flagged(flag) for flag in ("-DEXTRA=1", "-O2", "-I/absent", "-MP")},
        **{f"variable {n}": partial(trial, variables={n: value}) for n, value in values.items()},
    }
