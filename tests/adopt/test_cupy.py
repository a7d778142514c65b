"""CuPy's own compiling code, as far as it runs with no GPU: what needs a device is a stand-in."""

import json
import shutil
import textwrap
from pathlib import Path

import pytest

import jitkern
from jitkern._storage.store import Store
from tests.support.processes import python
from tests.support.project import write

START = """
import json, types, pytest, jitkern
import cupy
from cupy._core.core import compile_with_cache
from cupy.cuda import compiler

class Module(compiler.function.Module):
    def load(self, cubin): self.cubin = cubin

compiler.function = types.SimpleNamespace(Module=Module)
compiler._get_arch_for_options_for_nvrtc = lambda arch: (f"-arch=sm_{arch}", "cubin")

SOURCE = '''
#include <cupy/carray.cuh>
#include <cuda_fp16.h>
#include "value.cuh"
template <class T> __global__ void __launch_bounds__(32) fill(T* x) { assert(x); *x = VALUE; }
'''

def build(*flags, source=SOURCE, folder="headers", **options):
    options = {"arch": "90", "name_expressions": ["fill<int>", "fill<float>"], **options}
    return compile_with_cache(source, (*flags, "-I", folder), prepend_cupy_headers=False, **options)
"""


@pytest.fixture
def run(tmp_path):
    write(tmp_path, {"headers/value.cuh": "#define VALUE 3\n"})

    def run(code, **env):
        settings = {"JITKERN_ADOPT": "cupy", "HOME": tmp_path, **env}
        return python(START + textwrap.dedent(code), cwd=tmp_path, **settings)

    return run


def test_a_recorded_kernel_is_warmed_with_no_path_and_served_with_no_compiler(run, tmp_path):
    manifest, cache = tmp_path / "kernels.json", tmp_path / "warmed"
    show = "print(m.mapping, m.cubin.hex())"
    recorded = run(f"m = build('-lineinfo'); {show}", JITKERN_RECORD=manifest).stdout
    assert "{'fill<float>': '_Z4fillIfEvPT_', 'fill<int>': '_Z4fillIiEvPT_'}" in recorded
    shutil.move(tmp_path / "headers", tmp_path / "moved")
    assert jitkern.warm([90, 80], manifest=manifest, cache_dir=cache).compiled == 2
    for path in manifest, *Store(cache).paths():
        assert not any(part in path.read_bytes() for part in (b"/tmp", b"site-packages"))

    code = f"""
    import subprocess
    compiler._NVRTCProgram = subprocess.Popen = None
    m = build(folder="moved"); {show}
    open("moved/value.cuh", "w").write("#define VALUE 4")
    with pytest.raises(jitkern.CacheMiss, match=r"source file value.cuh .edited"):
        build(folder="moved")
    """
    worker = {"JITKERN_CACHE_LAYERS": cache, "JITKERN_CACHE_DIR": tmp_path / "empty"}
    assert run(code, JITKERN_STRICT=1, CUPY_CACHE_IN_MEMORY=1, **worker).stdout == recorded

    manifest.write_text(manifest.read_text().replace('"cupy": "14', '"cupy": "13'))
    [problem] = jitkern.warm(90, manifest=manifest, check=True, cache_dir=cache).problems
    assert "fill was recorded with CuPy 13" in problem


def test_cupy_reports_a_faulty_source_and_compiles_what_cannot_be_cached(run, tmp_path):
    code = """
    with pytest.raises(compiler.CompileException, match="undefined"):
        build(source=SOURCE.replace("VALUE", "TYPO"))
    assert jitkern.stats()["uncached"] == 0
    assert build("--pre-include=value.cuh").cubin.startswith(b"\\x7fELF")
    jitkern.configure(strict=True)
    link = lambda: compiler._compile_module_with_cache(SOURCE, arch="90", to_ltoir=True)
    for call in lambda: build(jitify=True), lambda: build(arch="75"), link:
        with pytest.raises(jitkern.CacheMiss, match="forbids compiling CuPy's fill, and it cannot"):
            call()
    """
    log = run(code, JITKERN_RECORD=tmp_path / "kernels.json").stderr
    assert "CuPy's fill cannot be recorded or cached: it is compiled with --pre-include" in log
    assert len(json.loads((tmp_path / "kernels.json").read_text())["unrecorded"]) == 4


def test_a_cupy_with_an_unknown_argument_compiles_for_itself(run):
    code = """
    import inspect
    own = compiler._compile_with_cache_cuda.__wrapped__
    named = inspect.signature(own).parameters.values()
    new = inspect.Parameter("fast", inspect.Parameter.KEYWORD_ONLY, default=True)
    own.__signature__ = inspect.Signature([*named, new])
    assert build().cubin.startswith(b"\\x7fELF")
    assert (jitkern.stats()["uncached"], jitkern.stats()["compiles"]) == (1, 0)
    """
    assert "jitkern does not know this CuPy's argument fast" in run(code).stderr


def test_cupy_can_be_imported_with_no_home(run, tmp_path):
    code = "import os; print(os.environ['CUPY_CACHE_DIR'])"
    folder = run(code, HOME="/dev/null/home", TMPDIR=tmp_path, CUPY_CACHE_DIR=None).stdout
    assert Path(folder.strip()).parent == tmp_path
