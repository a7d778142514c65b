import pytest
import torch

from jitkern import Variant
from jitkern.ops import _checks
from tests.support import interpreter


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch, shared_cache):
    """Where a GPU op runs: on the GPU, or on CPU tensors in Triton's interpreter."""
    if request.param == "cuda":
        yield "cuda"
        return
    monkeypatch.setattr(_checks, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(Variant, "launch", interpreter.launch)
    monkeypatch.setattr(Variant, "try_load", lambda variant, device: False)
    with torch.library._scoped_library("jitkern", "IMPL") as library:
        for name in list(torch.ops.jitkern):
            cuda = torch.library.get_kernel(getattr(torch.ops.jitkern, name).default, "CUDA")
            library.impl(name, cuda.call_boxed, "CPU", with_keyset=True)
        yield "cpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request):
    return request.param
