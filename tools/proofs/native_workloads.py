"""One small kernel of each library that builds, for `native.py`: `native_workloads.py NAME`.

Each workload imports its library, and returns a function that makes the first call. On a GPU that
gives the kernel's output. With none it only builds, for sm_90, and gives what can be compared.
"""

import gc
import hashlib
import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import torch

import jitkern

ON_GPU = torch.cuda.is_available()
DOUBLE = """
__global__ void twice(float* x, int n) { if (threadIdx.x < n) x[threadIdx.x] *= 2; }
void launch(long x, long n) { twice<<<1, 256>>>(reinterpret_cast<float*>(x), n); }
"""


def seeded(*shape, dtype=torch.float32):
    values = torch.randn(*shape, generator=torch.Generator().manual_seed(0))
    return values.to("cuda" if ON_GPU else "cpu", dtype)


def torch_extension():
    from torch.utils.cpp_extension import load_inline

    x, declared = seeded(256), "#include <torch/extension.h>\nvoid launch(long x, long n)"
    sources = {"cpp_sources": f"{declared};", "cuda_sources": DOUBLE}
    if not torch.version.cuda:
        sources = {"cpp_sources": declared + "{ while (n--) reinterpret_cast<float*>(x)[n] *= 2; }"}

    def call():
        module = load_inline("twice", **sources, functions="launch", no_implicit_headers=True)
        if torch.version.cuda and not ON_GPU:
            return module.launch.__doc__
        module.launch(x.data_ptr(), len(x))
        return x

    return call


def tvm_ffi():
    from tvm_ffi.cpp import load_inline

    x = seeded(256)

    def call():
        module = load_inline("twice", cuda_sources=DOUBLE, functions="launch")
        if ON_GPU:
            module.launch(x.data_ptr(), len(x))
        return x if ON_GPU else module.implements_function("launch")

    return call


def flashinfer():
    from flashinfer.quantization.packbits import get_quantization_module, packbits

    x = seeded(4096) > 0
    return lambda: (
        packbits(x) if ON_GPU else get_quantization_module().implements_function("packbits")
    )


def sglang():
    if not ON_GPU:
        torch.cuda.get_device_capability = lambda device=None: (9, 0)
    from sglang.kernels.ops.elementwise import add_constant as op

    x = seeded(4096).mul(100).int()
    if ON_GPU:
        return lambda: op.add_constant(x, 3)
    return lambda: op._jit_add_constant_module(3).implements_function("add_constant")


def tilelang():
    import tilelang
    import tilelang.language as T

    @T.prim_func
    def twice(x: T.Tensor((256,), "float32"), y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=256):
            for i in T.Parallel(256):
                y[i] = x[i] * 2

    x = seeded(256)

    def call():
        kernel = tilelang.compile(twice, out_idx=[1], target={"kind": "cuda", "arch": "sm_90a"})
        if ON_GPU:
            return kernel(x)
        kernel.adapter.get_exportable_executable()["twice"]  # builds the host code, as a launch
        return kernel.get_kernel_source()

    return call


def deep_gemm_command():
    """DeepGEMM's headers, built by its JIT's commands, since that JIT needs a GPU to start."""
    headers = Path(find_spec("deep_gemm").origin).with_name("include")
    nvcc = os.environ.get("DG_JIT_NVCC_COMPILER") or "nvcc"
    source = """
    #include <deep_gemm/impls/smxx_layout.cuh>
    static void instantiate() {
        auto ptr = reinterpret_cast<void*>(&deep_gemm::transpose_fp32<512, 64, 8, 128>);
    }
    """

    def call():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.cu").write_text(source)
            command = (
                f"{nvcc} --version | grep release && cd {folder} && {nvcc} {folder}/kernel.cu "
                f"--cubin --output-file {folder}/kernel.cubin --gpu-architecture=sm_90a -std=c++20 "
                "--compiler-options=-O3 --expt-relaxed-constexpr --expt-extended-lambda "
                f"--diag-suppress=39,161,174,177,186,940 --include-path {headers}"
            )
            assert os.system(command) == 0
            return machine_code(Path(folder, "kernel.cubin").read_bytes())

    return call


def machine_code(cubin):
    """Its executable sections. The others hold names that nvcc makes from the source's path."""
    table, size, count = struct.unpack_from("<Q10xHH", cubin, 40)
    sections = (struct.unpack_from("<8xQ8xQQ", cubin, table + n * size) for n in range(count))
    code = b"".join(cubin[start : start + length] for flags, start, length in sections if flags & 4)
    assert code
    return code


def deep_gemm():
    import deep_gemm

    a, b = seeded(128, 256, dtype=torch.bfloat16), seeded(256, 256, dtype=torch.bfloat16)
    out = torch.empty_like(a)
    return lambda: (deep_gemm.bf16_gemm_nt(a, b, out), out)[1]


def cute():
    import cutlass
    import cutlass.cute as cute

    @cute.kernel
    def kernel(x: cute.Tensor):
        i, _, _ = cute.arch.thread_idx()
        x[i] = cute.math.sin(x[i]) * 2

    @cute.jit
    def wave(x: cute.Tensor):
        kernel(x).launch(grid=(1, 1, 1), block=(256, 1, 1))

    x, like = seeded(256), cute.runtime.make_fake_compact_tensor(cutlass.Float32, (256,))

    def call():
        compiled = cute.compile(wave, like, options="--enable-tvm-ffi")
        if ON_GPU:
            compiled(x)
        return x if ON_GPU else str(compiled.ir_module)

    return call


def quack():
    import cutlass
    from quack.rmsnorm import _compile_rmsnorm_fwd, rmsnorm

    if ON_GPU:
        x, weight = seeded(8, 1024), seeded(1024)
        return lambda: rmsnorm(x, weight)
    f32 = cutlass.Float32
    arguments = f32, f32, None, f32, None, None, 1024, False, False, False, False
    return lambda: _compile_rmsnorm_fwd(*arguments) is not None


def flash_attention_4():
    from flash_attn.cute import interface
    from torch._subclasses import FakeTensorMode

    q = seeded(1, 256, 2, 64, dtype=torch.bfloat16)

    def compile_only():
        with FakeTensorMode():
            fake = torch.empty(q.shape, dtype=q.dtype, device="cuda")
            interface._flash_attn_fwd(fake, fake, fake)
        [compiled] = interface._flash_attn_fwd.compile_cache.cache.values()
        return str(compiled.ir_module)

    return (lambda: interface.flash_attn_func(q, q, q)[0]) if ON_GPU else compile_only


def cudnn_frontend():
    from cudnn.block_sparse_attention import BSA

    q = seeded(1, 2, 256, 128, dtype=torch.bfloat16)
    lists = torch.tensor([1, 2], dtype=torch.int32, device=q.device).repeat(1, 2, 4, 1)
    sizes = lists.new_full([4], 64)
    attend = BSA.block_sparse_attention_forward
    return lambda: attend(q, q, q, lists, 2, sizes, sparse_block_size=64)["o_tensor"]


WORKLOADS = {
    one.__name__: one
    for one in (
        *(torch_extension, tvm_ffi, flashinfer, sglang, tilelang),
        *(deep_gemm, deep_gemm_command),
        *(cute, quack, flash_attention_4, cudnn_frontend),
    )
}


def timed(holder, name, spent):
    """Add the time of each call to a list."""
    original = getattr(holder, name)

    def call(*args, **options):
        start = time.perf_counter()
        try:
            return original(*args, **options)
        finally:
            spent.append(time.perf_counter() - start)

    setattr(holder, name, call)


def main(name):
    call, spent = WORKLOADS[name](), []
    # All that a hit does lies inside these.
    timed(subprocess.Popen, "__init__", spent)
    timed(os, "system", spent)
    if compiler := sys.modules.get("cutlass.base_dsl.compiler"):
        timed(compiler.Compiler, "compile", spent)
    gc.collect()  # or the call may pay for a full collection of what the imports made
    before, start = os.times(), time.perf_counter()
    output = call()
    if launched := isinstance(output, torch.Tensor):
        output = output.cpu().view(torch.uint8).numpy().tobytes()
    result = {
        "seconds": time.perf_counter() - start,
        "cpu": sum(os.times()[:4]) - sum(before[:4]),
        "hit": sum(spent),
        "output": hashlib.sha256(repr(output).encode()).hexdigest(),
        "ran on": ("the GPU" if ON_GPU else "the CPU") if launched else "nothing",
    }
    print(json.dumps(result | jitkern.stats()))


if __name__ == "__main__":
    main(sys.argv[1])
