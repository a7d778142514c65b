"""The real tvm-ffi and CuTe DSL, each against itself alone. `.ci/run` installs them apart."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.native import needs_ninja, needs_nvcc, without_tools
from tests.support.processes import cli, cli_json, finish, python, start
from tests.support.project import write

pytestmark = pytest.mark.exhaustive

CUTE = """
import hashlib, json, sys, cutlass, cutlass.cute as cute, jitkern, numpy

@cute.kernel
def kernel(x: cute.Tensor):
    i, _, _ = cute.arch.thread_idx()
    x[i] = cute.math.sin(x[i]) * FACTOR

@cute.jit
def wave(x: cute.Tensor):
    kernel(x).launch(grid=(1, 1, 1), block=(32, 1, 1))

@cute.jit
def add(x: cute.Tensor):  # runs on the host
    x[0] = x[0] + 2

def report(factor=2, options="", size=32):
    global FACTOR
    FACTOR, x = factor, cute.runtime.make_fake_compact_tensor(cutlass.Float32, (size,))
    try:
        module = cute.compile(wave, x, options=options).ir_module
    except jitkern.CacheMiss as miss:
        return {"miss": str(miss)}
    return {"result": hashlib.sha256(str(module).encode()).hexdigest()}

reports = {name: report(**change) for name, change in json.loads(sys.argv[1]).items()}
add(cute.runtime.from_dlpack(numbers := numpy.array([40], "int32")))
print(json.dumps({**reports, "add": int(numbers[0]), **jitkern.stats()}))
"""
SAME = {"nothing": {}, "a wrapper": {"options": "--enable-tvm-ffi"}}
OTHER = {
    "a constant": {"factor": 3},
    "a size": {"size": 64},
    "an arch": {"options": "--gpu-arch sm_80"},
    "a flag": {"options": "--opt-level 1"},
    "a flag of ptxas": {"options": "--ptxas-options '--maxrregcount=32'"},
    "lines": {"options": "--generate-line-info"},
    "a dump": {"options": "--keep-ptx"},
}


def test_cute_dsl(tmp_path):
    pytest.importorskip("cutlass")

    def run(folder, changes, **env):
        write(tmp_path / folder, {"program.py": CUTE})
        env |= {"cwd": tmp_path / folder, "CUTE_DSL_ARCH": "sm_90a", "TMPDIR": tmp_path / folder}
        return json.loads(finish(start("program.py", json.dumps(changes), **env)).stdout)

    manifest, adopt = tmp_path / "kernels.json", {"JITKERN_ADOPT": "cute,others"}
    stock, recorded = run("stock", SAME), run("first", SAME, JITKERN_RECORD=manifest, **adopt)
    adopt |= {"JITKERN_CACHE_DIR": tmp_path / "new", **without_tools(tmp_path)}
    warm = "warm", "--manifest", manifest, "--arch"
    assert "Record for that arch too" in cli(*warm, 80, status=1, **adopt).stderr
    cli(*warm, 90, **adopt)
    assert cli_json(*warm, 90, "--check", **adopt)["cached"] == recorded["compiles"]
    served = run("elsewhere", SAME | OTHER, JITKERN_STRICT=1, **adopt)
    for name in (*SAME, "add"):
        assert stock[name] == recorded[name] == served[name]
    assert stock["nothing"] != stock["a wrapper"]
    assert [name for name in OTHER if "miss" not in served[name]] == []
    assert "the traced code" in served["a constant"]["miss"]
    assert "opt-level=1 wanted, opt-level=3 cached" in served["a flag"]["miss"]
    assert [served[name] for name in ("add", "compiles", "uncached")] == [42, 0, 1]


@needs_ninja
@needs_nvcc
def test_tvm_ffi(tmp_path):
    package = Path(pytest.importorskip("tvm_ffi").__file__).parent
    code = """
    import hashlib, jitkern, tvm_ffi.cpp
    source = "__global__ void fill(int* x) { *x = 1; }\\nint add(int a) { return a + 2; }"
    more = {"functions": "add", "embed_cubin": {"other": b"cubin"}}
    path = tvm_ffi.cpp.build_inline("add", cuda_sources=source, **more)
    print(jitkern.stats()["compiles"], hashlib.sha256(open(path, "rb").read()).hexdigest())
    """
    # It links the CUDA runtime, which NVIDIA's wheels have only under its versioned name.
    subprocess.run(
        ["cc", "-shared", "-xc", os.devnull, "-o", tmp_path / "libcudart.so"], check=True
    )
    env = {"JITKERN_ADOPT": "native", "TVM_FFI_CUDA_ARCH_LIST": "9.0"}
    built = python(code, HOME=tmp_path / "first", LIBRARY_PATH=tmp_path, **env).stdout.split()
    moved = shutil.copytree(package, tmp_path / "site/tvm_ffi")
    for metadata in package.parent.glob("apache_tvm_ffi-*"):
        shutil.copytree(metadata, moved.parent / metadata.name)
    env |= {"HOME": tmp_path / "second", "PYTHONPATH": moved.parent, "JITKERN_STRICT": 1}
    served = python(code, **env, **without_tools(tmp_path)).stdout.split()
    assert (built[0], served) == ("1", ["0", built[1]])
    with open(moved / "include/tvm/ffi/function.h", "a") as header:
        header.write("// edited\n")
    assert "function.h (edited)" in python(code, 1, **env).stderr
