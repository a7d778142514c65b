import os
import runpy
import shutil
import signal
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from jitkern import CompileError, Kernel
from jitkern._compilers.process import CompilerProcess
from jitkern._compilers.toolchain import installed_version
from jitkern._model.arch import KNOWN
from tests.kernels import declared
from tests.support.manual import write_examples
from tests.support.processes import cli, cli_json
from tests.support.project import entries, write
from tests.support.sass import disassemble

TRITON = "import triton\nimport triton.language as tl\n"


@pytest.fixture(scope="module")
def compiler():
    with CompilerProcess() as process:
        yield process


@pytest.fixture
def build(compiler, tmp_path):
    """Compile the first of some files, whose kernel is `k(out)`."""

    def build(files, arch=90, **changes):
        source = write(tmp_path, files) / next(iter(files))
        options = {"threads": 32} if source.suffix == ".cu" else {}
        kernel = Kernel(
            "k", source=source, **{"args": {"out": "*i32"}, "options": options, **changes}
        )
        return compiler.compile(kernel.variant().key(arch))

    return build


@pytest.mark.parametrize("arch", KNOWN)
def test_the_manuals_examples_compile_for_every_arch(compiler, tmp_path, arch):
    module = runpy.run_path(str(write_examples(tmp_path) / "my_kernels.py"))
    for kernel in (module["SCALE"], module["ADD"]):
        entry = compiler.compile(kernel.variants()[0].key(arch))
        assert f"code for sm_{arch}" in disassemble(entry.cubin, tmp_path)


@pytest.mark.parametrize("kernel", declared.ALL, ids=repr)
def test_every_kind_of_argument_compiles_to_a_whole_elf(shared_entry, kernel):
    cubin = shared_entry(kernel.variant(), 90).cubin
    (programs,), (size, count) = (
        struct.unpack_from("<Q", cubin, 32),
        struct.unpack_from("<2H", cubin, 54),
    )
    assert cubin.startswith(b"\x7fELF")
    assert len(cubin) >= programs + size * count


def test_two_builds_in_different_places_give_the_same_bytes(tmp_path):
    here = write_examples(tmp_path / "here")
    there = shutil.copytree(here, tmp_path / "a longer path")
    meddling = {"TRITON_INTERPRET": 1, "TRITON_DEBUG": 1, "PTXAS_OPTIONS": "-O0", "PATH": ""}
    for folder, jobs, env in ((here, 1, {}), (there, 2, meddling)):
        words = ["--op", "scale,add", "--module", "my_kernels", "--cache-dir", "cache", "-j", jobs]
        cli("warm", "--arch", "sm_90", *words, cwd=folder, **env)
    first, second = ({p.relative_to(f): p.read_bytes() for p in entries(f)} for f in (here, there))
    assert len(first) == 6
    assert first == second
    assert not any(b"site-packages" in data or b"/jitkern-" in data for data in first.values())


def test_compiling_leaves_nothing_outside_the_cache(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    words = ["--module", write_examples(tmp_path) / "my_kernels.py", "--op", "scale,add"]
    places = dict.fromkeys(["HOME", "TMPDIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR"], home)
    assert cli_json("warm", "--arch", "80", *words, "--dtype", "fp32", **places)["compiled"] == 3
    assert list(home.iterdir()) == []


def test_multiplies_and_adds_are_fused_whatever_tritons_default(build, tmp_path):
    files = {
        "k.py": TRITON + "triton.knobs.language.default_fp_fusion = False\n"
        "@triton.jit\ndef k(out):\n  x = tl.load(out)\n  tl.store(out, x * x + 1)"
    }
    for options, fused in (({}, True), ({"enable_fp_fusion": False}, False)):
        entry = build(files, arch=80, args={"out": "*f32"}, options=options)
        assert ("FFMA" in disassemble(entry.cubin, tmp_path)) == fused


def test_headers_of_one_name_are_told_apart(build, tmp_path):
    files = {
        "k.cu": '#include "a/x.cuh"\n#include "b/x.cuh"\n#include "a/../a/x.cuh"\n'
        "__global__ void k(int* out) { *out = A + B; }",
        "a/x.cuh": '#pragma once\n#include "util.cuh"',
        "a/util.cuh": "constexpr int A = 0x1200;",
        "b/x.cuh": '#include "util.cuh"',
        "b/util.cuh": "constexpr int B = 0x34;",
    }
    assert "0x1234" in disassemble(build(files, arch=80).cubin, tmp_path)


def test_helpers_are_imported_in_every_style_and_never_remembered(build, tmp_path):
    def files(last):
        return {
            "pkg/copy.py": TRITON + "import pkg.a\nfrom . import b\nfrom c import C\n"
            "SUM = tl.constexpr(pkg.a.A + b.B + C)\n@triton.jit\ndef k(out):\n  tl.store(out, SUM)",
            "pkg/__init__.py": "import torch",
            "pkg/a.py": "A = 0x1000",
            "pkg/b.py": "import math\nB = math.isqrt(0x200**2)",
            "pkg/c.py": f"C = {last}",
        }

    assert "0x1234" in disassemble(build(files(0x34), arch=80).cubin, tmp_path)
    assert "0x1256" in disassemble(build(files(0x56), arch=80).cubin, tmp_path)


def test_file_names_stay_text_and_shadow_no_toolkit_header(build, tmp_path):
    files = {
        'a "b"\n#error.cu': '#include "info.h"\n#include <cooperative_groups.h>\n'
        "__global__ void k(int* out) { *out = N; }",
        "info.h": "constexpr int N = 0x1234;",
    }
    assert "0x1234" in disassemble(build(files, arch=80).cubin, tmp_path)


def test_odd_line_breaks_in_a_comment_do_not_shift_the_source(build, tmp_path):
    kernels = [
        f"@triton.jit\ndef {n}(out): tl.store(out, {x})\n" for n, x in (("j", 1), ("k", 0x1234))
    ]
    source = TRITON + "# 注释 \u2028 \f é\n" + "".join(kernels)
    assert "0x1234" in disassemble(build({"k.py": source}, arch=80).cubin, tmp_path)


def test_a_string_constant_stays_text(build):
    text = 'é"; \\\n#error no'
    source = (
        f"static_assert(sizeof(TEXT) == {len(text.encode()) + 1}); __global__ void k(int*) {{}}"
    )
    assert build({"k.cu": source}, constants={"TEXT": [text]}).recipe["constants"] == {"TEXT": text}


def test_hopper_instructions_are_allowed(build, tmp_path):
    source = 'extern "C" __global__ void k(void*) { asm volatile("wgmma.fence.sync.aligned;"); }'
    assert build({"k.cu": source}).launch.symbol == "k"
    with pytest.raises(CompileError, match="wgmma"):
        build({"k.cu": source}, arch=80)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"k.cu": '#include "h.cuh"', "h.cuh": "\n\nint x = y;"}, r'h\.cuh\(3\).*"y" is undefined'),
        ({"k.cu": "__global__ void k(float* out) {}"}, r"argument out is declared as int\*"),
        ({"k.cu": "__global__ void k(int* out, int n) {}"}, "k must take 1 arguments"),
        ({"k.cu": "__global__ void other(int* out) {}"}, '"k" is undefined'),
        (
            {"k.py": TRITON + "\n@triton.jit\ndef k(out):\n  tl.store(out, y)"},
            r"(?s)k\.py:6.*y is not",
        ),
        (
            {
                "k.py": TRITON + "from h import f\n@triton.jit\ndef k(out):\n  f()",
                "h.py": TRITON + "@triton.jit\ndef f():\n  pass\n  tl.arange(0, 3)",
            },
            r"(?s)h\.py:6.*power of 2",
        ),
        ({"k.py": "\n1 / 0"}, r"k\.py:2: ZeroDivisionError"),
        ({"k.py": "import numpy"}, r"k\.py:1: .*'numpy' is none of them"),
        ({"k.py": "def k(out): pass"}, "no function 'k' decorated"),
        ({"k.py": TRITON + "@triton.jit\ndef k(x): pass"}, r"takes \['x'\], but \['out'\]"),
        ({"k.py": TRITON + "@triton.jit\ndef k(out, N: tl.constexpr): pass"}, r"constants \['N'\]"),
        (
            {"k.py": "import os\nprint('last words', flush=True)\nos.abort()"},
            "(?s)crashed.*last words",
        ),
    ],
)
def test_a_kernel_that_does_not_compile_is_explained(build, files, message):
    with pytest.raises(CompileError, match=message):
        build(files)


def test_a_float_is_not_taken_for_an_int(build):
    with pytest.raises(CompileError, match="argument n is declared as int"):
        build({"k.cu": "__global__ void k(int*, float) {}"}, args={"out": "*i32", "n": "i32"})


def test_a_misspelt_constant_is_not_left_at_its_default(build):
    source = TRITON + "@triton.jit\ndef k(out, CAUSAL: tl.constexpr = False): pass"
    with pytest.raises(CompileError, match="CASUAL"):
        build({"k.py": source}, constants={"CASUAL": [True]})


@pytest.mark.parametrize(("source", "name"), [("k.py", "triton"), ("k.cu", "nvrtc")])
def test_a_compiler_too_old_for_the_arch_is_named(build, source, name):
    with pytest.raises(CompileError, match=r"not support sm_990, only .*sm_90.*Upgrade") as error:
        build({source: ""}, arch=990)
    assert f"{name} {installed_version(name)}" in str(error.value)


def test_a_killed_compiler_is_named_and_nothing_is_cached(jitkern_cache, project):
    with ThreadPoolExecutor() as pool:
        compiling = project.hold(lambda: pool.submit(project.variant().compile, 90))
        os.kill(project.compilers()[0], signal.SIGKILL)
        with pytest.raises(CompileError, match=r"fill \(float32, tile 32, sm_90\).*memory"):
            compiling.result()
    assert entries(jitkern_cache.path) == []
    assert project.variant().compile(90)


def test_more_tensor_memory_than_there_is_does_not_compile(tmp_path):
    source = """
import triton
import triton.language as tl

@triton.jit
def product(a, b, out):
    rows, inner, columns = tl.arange(0, 256)[:, None], tl.arange(0, 16), tl.arange(0, 512)[None, :]
    x, y = tl.load(a + rows * 16 + inner[None, :]), tl.load(b + inner[:, None] * 512 + columns)
    tl.store(out + rows * 512 + columns, tl.dot(x, y))
"""
    path = write(tmp_path, {"product.py": source}) / "product.py"
    args = {"a": "*f16:16", "b": "*f16:16", "out": "*f32:16"}
    kernel = Kernel("product", source=path, args=args, options={"num_warps": 8})
    # Triton 3.6 gives up by itself, and 3.9 leaves the check to its own launcher.
    with pytest.raises(CompileError, match=r"1024 columns of tensor memory|PassManager"):
        kernel.variant().compile("sm_100")
