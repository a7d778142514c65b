"""The toolchain is what is there, whatever it is called and wherever it lies."""

import importlib.metadata
import shutil

import pytest

from jitkern import CompileError, Kernel
from jitkern._compilers.nvrtc import standard_headers
from jitkern._compilers.process import CompilerProcess
from jitkern._compilers.toolchain import toolchain, version_of
from tests.support.processes import cli, cli_json, python
from tests.support.project import entries, write

WARM = ["warm", "--arch", "90", "--op", "ltx2_residual_add3"]


@pytest.fixture
def compile_cuda(tmp_path):
    def compile_cuda(text, out="*f32"):
        source = write(tmp_path, {"k.cu": text}) / "k.cu"
        kernel = Kernel("k", source=source, args={"out": out}, options={"threads": 32})
        return kernel.variant().compile(90)

    return compile_cuda


def test_the_usual_installation_keeps_the_version_that_stored_entries_name():
    pytest.importorskip("cupy")
    cuda_12 = toolchain("nvrtc").version.startswith("12.")
    names = "nvidia-cuda-nvrtc{}", "cupy-cuda{1}x", "nvidia-cuda-runtime{}"
    names = [name.format(*(("-cu12", 12) if cuda_12 else ("", 13))) for name in names]
    assert toolchain("nvrtc").version == "_".join(map(importlib.metadata.version, names))
    assert next(toolchain("triton").versions()) == importlib.metadata.version("triton")


def test_a_package_is_known_by_the_distribution_that_installed_it(tmp_path):
    package = write(tmp_path, {"cupy/__init__.py": "__version__ = '14.3.0'"}) / "cupy"
    assert version_of(package, {}, "absent") == "14.3.0-unpackaged"
    metadata = {"METADATA": "Name: Vendor_Build\nVersion: 7.1\n", "RECORD": "cupy/__init__.py,,\n"}
    write(tmp_path / "vendor_build-7.1.dist-info", metadata)
    assert (
        version_of(package, {}, "absent") == version_of(package, {}, "pytest") == "7.1-vendor_build"
    )


def test_a_toolkit_serves_where_there_are_no_wheels(
    jitkern_cache, tmp_path, monkeypatch, compile_cuda
):
    pytest.importorskip("cupy")
    wheels = toolchain("nvrtc")
    (libraries := tmp_path / "targets/any/lib").mkdir(parents=True)
    for file in wheels.library_file().parent.glob("libnvrtc-builtins.so*"):
        (libraries / file.name).symlink_to(file)
    (libraries / "libnvrtc.so.13.0.1").symlink_to(wheels.library_file())
    (libraries.parent / "include").symlink_to(wheels.include_dirs()[-1])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr("jitkern._compilers.nvrtc.installed_wheels", lambda *folders: {})
    jitkern_cache.clear_memory()
    assert toolchain("nvrtc").version.startswith("13.0.1_")
    assert compile_cuda("__global__ void k(__half* out) { *out = 1; }", "*f16")


def test_a_triton_with_no_ptxas_takes_the_one_that_is_named(jitkern_cache, tmp_path):
    real, slim = toolchain("triton").home / "triton", tmp_path / "triton"
    for part, left_out in (("", "backends"), ("backends", "nvidia"), ("backends/nvidia", "bin")):
        (slim / part).mkdir()
        for item in (real / part).iterdir():
            if item.suffix == ".py":
                shutil.copy(item, slim / part)
            elif item.name not in (left_out, "__pycache__"):
                (slim / part / item.name).symlink_to(item)
    ptxas = tmp_path / "ptxas"
    for comment in ("one", "another"):
        ptxas.write_text(f'#!/bin/sh\n# {comment}\nexec {real}/backends/nvidia/bin/ptxas "$@"')
        ptxas.chmod(0o755)
        assert cli_json(*WARM, PYTHONPATH=tmp_path, TRITON_PTXAS_PATH=ptxas)["compiled"] == 1
    assert len(entries(jitkern_cache.path)) == 2
    assert "Cannot find ptxas" in cli("doctor", status=1, PYTHONPATH=tmp_path).stdout


def test_a_plug_in_that_shadows_modules_does_not_reach_the_compiler(project, tmp_path):
    names = ("types", "logging", "json", "jitkern")
    plugin = write(tmp_path / "plugin", {f"{name}.py": "1 / 0" for name in names})
    code = f"""
        import sys, declared
        sys.path.insert(0, {str(plugin)!r})
        declared.FILL.variant("float32", 32).compile(90)
    """
    python(code, cwd=project.folder)


def test_standard_headers_and_tensor_cores(compile_cuda):
    includes = "".join(f"#include <{name}>\n" for name in [*standard_headers.HEADERS, "mma.h"])
    body = """
    static_assert(sizeof(std::uint64_t) == 8 && sizeof(int16_t) == 2 && INT32_MAX == INT_MAX);
    static_assert(std::is_same_v<std::size_t, size_t> && std::numeric_limits<int>::is_signed);
    __global__ void k(float* out) {
      nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> sum;
      nvcuda::wmma::fill_fragment(sum, std::exp(out[0]) + FLT_MAX * M_PI + fmaxf(-INFINITY, NAN));
      nvcuda::wmma::store_matrix_sync(out, sum, 16, nvcuda::wmma::mem_row_major);
    }
    """
    assert compile_cuda(includes + body)


@pytest.mark.exhaustive
@pytest.mark.parametrize("header", standard_headers.HEADERS)
def test_each_standard_header_stands_alone(compile_cuda, header):
    assert compile_cuda(f"#include <{header}>\n__global__ void k(float*) {{}}")


def test_a_source_that_compiled_without_them_still_does_not_see_them(compile_cuda):
    assert compile_cuda(
        "#if __has_include(<cstdint>)\n#error\n#endif\n__global__ void k(float*) {}"
    )


@pytest.mark.parametrize(
    ("vector", "element"),
    [("const float2", "f32"), ("__half2", "f16"), ("__nv_bfloat162", "bf16"), ("int4", "i32")],
)
def test_a_vector_pointer_takes_an_array_of_its_elements(compile_cuda, vector, element):
    source = f"__global__ void k({vector}* __restrict__ out) {{}}"
    assert compile_cuda(source, f"*{element}:16")
    if element in ("f32", "i32"):
        with pytest.raises(CompileError, match="argument out is declared as"):
            compile_cuda(source, "*i64")


def test_two_compiles_of_internal_names_give_the_same_bytes(tmp_path):
    text = "namespace { __device__ int n; }\nstatic __device__ __noinline__ int f() { return n++; }"
    source = (
        write(tmp_path, {"k.cu": f"{text}\n__global__ void k(int* x) {{ *x = f(); }}"}) / "k.cu"
    )
    kernel = Kernel("k", source=source, args={"x": "*i32"}, options={"threads": 1})
    with CompilerProcess() as one, CompilerProcess() as another:
        key = kernel.variant().key(90)
        assert one.compile(key) == another.compile(key)
