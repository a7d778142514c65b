import pytest

import jitkern
from jitkern import Variant
from jitkern.ops._shared import checks
from tests.support import emulator, older_ptx
from tests.support.devices import AS_OLDER_ARCHS, ON_GPU
from tests.support.plans import dispatched_on_the_cpu, run_on_the_cpu


@pytest.fixture(params=["interpreter", *ON_GPU, *AS_OLDER_ARCHS])
def device(request, monkeypatch, jitkern_cache, shared_cache, _session_cache):
    """Where an op runs: Triton's interpreter, or the GPU's best, portable or older arch's kernels.

    A test may also ask for "emulator", which is the interpreter with the Hopper kernels emulated,
    or for "mma_emulator", which is the same with sm_80's.
    """
    if request.param not in ("interpreter", "emulator", "mma_emulator"):
        jitkern.configure(portable=request.param == "portable")
        if request.param.startswith("sm_"):
            older_ptx.pass_for(int(request.param[3:]), monkeypatch, _session_cache)
        yield "cuda"
        assert jitkern_cache.fallbacks == 0
        return
    arch, is_emulated = 80 if "mma" in request.param else 90, request.param != "interpreter"
    monkeypatch.setattr(
        Variant, "try_load", lambda one, _: is_emulated and arch in one.kernel.archs
    )
    monkeypatch.setattr(checks, "on_gpu", lambda tensor: True)
    run_on_the_cpu(monkeypatch, emulator.launch, arch)
    with dispatched_on_the_cpu():
        yield "cpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request):
    return request.param
