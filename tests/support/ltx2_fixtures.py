import logging

import numpy as np
import pytest
import torch

from jitkern import Variant
from jitkern._builtin import ltx2 as kernels
from jitkern._cuda import torch_state
from jitkern.ops._shared import checks
from jitkern.ops.ltx2 import _guards, _qk_rope, _residual, _swiglu
from tests.support import cuda_arithmetic, interpreter
from tests.support.plans import run_on_the_cpu


@pytest.fixture(autouse=True)
def inference(caplog, shared_cache):
    caplog.set_level(logging.DEBUG, "jitkern")
    with torch.no_grad(), np.errstate(all="ignore"):
        yield


@pytest.fixture
def warned(caplog):
    return lambda: [r.getMessage() for r in caplog.get_records("call") if r.levelno > logging.INFO]


@pytest.fixture
def interpreted(monkeypatch):
    return pass_for_an_h100(monkeypatch)


def pass_for_an_h100(monkeypatch):
    """CPU tensors pass for an H100's, with self-checks and tiles that suit the interpreter."""
    from tests.support.ltx2 import stock  # a conftest must load without diffusers

    cuda_arithmetic.install(monkeypatch)
    monkeypatch.setattr(checks, "on_gpu", lambda tensor: tensor.device.type == "cpu")
    monkeypatch.setattr(_guards, "nvidia_arch", lambda device: 90)
    monkeypatch.setattr(torch_state, "is_capturing", lambda device: False)
    run_on_the_cpu(monkeypatch, interpreter.launch)
    monkeypatch.setattr(Variant, "try_load", lambda variant, device: False)
    monkeypatch.setattr(Variant, "loads", lambda variant, ordinal: True)
    monkeypatch.setattr(_qk_rope, "SAMPLE_SHAPE", (1, 2, 2, 3, 2, 64))
    monkeypatch.setattr(_residual, "SAMPLE_ROWS", 5)
    monkeypatch.setattr(_swiglu, "TILE", 512)
    monkeypatch.setattr(stock, "_SWIGLU_TILE_SIZE", 512)
    monkeypatch.setattr(_swiglu, "ACTIVATION_BLOCK", 2**18)
    monkeypatch.setattr(kernels.SILU_MULTIPLY.variant(), "constants", {"BLOCK": 2**18})
    return "cpu"


@pytest.fixture
def gpu(jitkern_cache):
    if _guards.nvidia_arch(torch.device("cuda")) not in _guards.FUSION_ARCHS:
        pytest.skip("needs sm_90, sm_100 or sm_103")
    yield "cuda"
    torch.cuda.empty_cache()
    assert jitkern_cache.fallbacks == 0


@pytest.fixture(params=["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)
