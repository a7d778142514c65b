import pytest
import torch

from jitkern import Variant
from jitkern.ops._shared import checks
from tests.support import emulator
from tests.support.devices import ON_GPU
from tests.support.plans import run_on_the_cpu


@pytest.fixture(params=["interpreter", *ON_GPU])
def device(request, monkeypatch, jitkern_cache, shared_cache):
    """Where a GPU op runs: in Triton's interpreter, or on the GPU with or without tuned kernels.

    A test may also ask for "emulator", which is the interpreter with the Hopper kernels emulated.
    """
    if request.param != "best":
        tuned = request.param == "emulator"
        monkeypatch.setattr(Variant, "try_load", lambda variant, device: tuned)
    if request.param in ("best", "portable"):
        yield "cuda"
        assert jitkern_cache.fallbacks == 0
        return
    monkeypatch.setattr(checks, "on_gpu", lambda tensor: True)
    run_on_the_cpu(monkeypatch, emulator.launch)
    with torch.library._scoped_library("jitkern", "IMPL") as library:
        for name in list(torch.ops.jitkern):
            cuda = torch.library.get_kernel(getattr(torch.ops.jitkern, name).default, "CUDA")
            library.impl(name, cuda.call_boxed, "CPU", with_keyset=True)
        yield "cpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request):
    return request.param
