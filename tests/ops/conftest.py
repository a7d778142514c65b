from types import SimpleNamespace

import pytest
import torch

from jitkern import Variant
from jitkern.ops._block_sparse import launch as _block_attention
from jitkern.ops._neighborhood import attention as _neighborhood
from jitkern.ops._shared import checks
from tests.support import emulator
from tests.support.devices import ON_GPU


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
    monkeypatch.setattr(Variant, "launch", emulator.launch)
    for module in (_block_attention, _neighborhood):
        monkeypatch.setattr(module, "device_info", lambda _: SimpleNamespace(multiprocessors=2))
    with torch.library._scoped_library("jitkern", "IMPL") as library:
        for name in list(torch.ops.jitkern):
            cuda = torch.library.get_kernel(getattr(torch.ops.jitkern, name).default, "CUDA")
            library.impl(name, cuda.call_boxed, "CPU", with_keyset=True)
        yield "cpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request):
    return request.param
