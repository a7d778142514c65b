import pytest
import torch

from jitkern import Variant
from jitkern.ops import _checks
from tests.support import interpreter

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("best", "portable")]


@pytest.fixture(params=["interpreter", *ON_GPU])
def device(request, monkeypatch, jitkern_cache, shared_cache):
    """Where a GPU op runs: in Triton's interpreter, or on the GPU with or without tuned kernels."""
    torch.manual_seed(0)
    if request.param != "best":
        monkeypatch.setattr(Variant, "try_load", lambda variant, device: False)
    if request.param != "interpreter":
        yield "cuda"
        assert jitkern_cache.fallbacks == 0
        return
    monkeypatch.setattr(_checks, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(Variant, "launch", interpreter.launch)
    with torch.library._scoped_library("jitkern", "IMPL") as library:
        for name in list(torch.ops.jitkern):
            cuda = torch.library.get_kernel(getattr(torch.ops.jitkern, name).default, "CUDA")
            library.impl(name, cuda.call_boxed, "CPU", with_keyset=True)
        yield "cpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request):
    return request.param
