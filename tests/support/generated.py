"""Inductor's runtime for Triton kernels, with no GPU. It generates none there, so one is given."""

import math
import os
from hashlib import sha256
from pathlib import Path

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.runtime.coordinate_descent_tuner import CoordescTuner
from torch._inductor.runtime.runtime_utils import triton_hash_to_path_key
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from tests.support.stand_ins import Tensor, become_gpu_machine

BEST_BLOCK = 4096  # among the user's configurations, and only found by descent for the other

_SOURCE = """
import triton
import triton.language as tl
from triton.language.extra import libdevice
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties

@triton_heuristics.{decorator},
    filename=__file__,
    triton_meta=dict(
        signature=dict(out="*fp32", xnumel="i32", XBLOCK="constexpr"),
        device=DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32),
        constants={{}},
        configs=[{{(0,): [["tt.divisibility", 16]]}}],
    ),
    inductor_meta=dict(
        grid_type="Grid1D", kernel_name="fill", mutated_arg_names=[], autotune_hints=set(),
        coordinate_descent_tuning={tunes}, use_fast_triton_launcher=False,
    ),
)
@triton.jit
def fill(out, xnumel, XBLOCK: tl.constexpr):
    index = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    tl.store(out + index, {value}, index < xnumel)
"""
_DECORATORS = {
    "pointwise": "pointwise(size_hints=dict(x=1 << 20), min_elem_per_thread=0",
    "user_autotune": f"user_autotune([dict(XBLOCK=n, num_warps=4) for n in (64, {BEST_BLOCK})]",
}


class _StaticLauncher:
    """Stands for torch's own launcher, which is in C++ and needs a GPU."""

    blocks, cubin = 0, b""

    def _load_kernel(self, path, *rest):
        self.cubin = cubin = Path(path).read_bytes()
        assert cubin.startswith(b"\x7fELF")
        if os.environ.get("JITKERN_STRICT"):  # so that no other binary can come to lie there
            assert Path(path).parent.name == triton_hash_to_path_key(sha256(cubin).hexdigest())
        return (1, 1, 40, 0)[torch.__version__ < "2.13" :]

    def _launch_kernel(self, function, blocks, *rest):
        self.blocks = blocks

    def _unload_kernel(self, module):
        pass


def launch_on_stand_in(kind):
    """Gives the blocks that torch's launcher ran, and those that reached the driver otherwise."""
    static, direct = _launch(_SOURCE.format(decorator=_DECORATORS[kind], value=1.0, tunes=True))
    return torch.tensor([static.blocks, direct])


def binary_on_stand_in(value):
    """A hash of the binary that runs, for a kernel of one configuration that stores `value`."""
    decorator = "pointwise(size_hints=dict(x=32), min_elem_per_thread=0"
    return sha256(
        _launch(_SOURCE.format(decorator=decorator, value=value, tunes=False))[0].cubin
    ).hexdigest()


def _launch(source):
    driver = become_gpu_machine(torch)
    driver.expect(*"QiQQ")
    torch._C._StaticCudaLauncher = static = _StaticLauncher()
    torch.cuda.get_device_name = lambda: f"Stand-in {os.environ.get('MODEL', 0)}"
    CudaInterface.exchange_device = CudaInterface.maybe_exchange_device = lambda index: 0
    CachingAutotuner.reset_to_zero_args = lambda *args, **options: None
    before, builder = driver["launches"], AsyncCompile()
    scope = {"fill": builder.triton("fill", source)}
    builder.wait(scope)
    scope["fill"].run(Tensor(), 1 << 20, stream=0)
    return static, driver.last_launch()["grid"][0] if driver["launches"] > before else 0


def _time(tuner, launcher, *args, **options):
    assert not os.environ.get("JITKERN_STRICT"), "a strict worker ran a benchmark"
    return 1 + abs(math.log2(launcher.config.kwargs["XBLOCK"] / BEST_BLOCK))


CachingAutotuner.bench = _time
CoordescTuner.get_warpsmax = lambda tuner: 32
