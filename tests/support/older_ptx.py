"""Runs an older arch's code: the GPU passes for that arch, whose PTX is assembled for the real one.

All but ptxas's last step is then what such a GPU would get, its limit on shared memory included.
"""

import torch

from jitkern._compilers import process
from jitkern._cuda import driver
from jitkern._model.kinds import KINDS
from tests.support.resources import SHARED_KIB

# To start a program that has the `shared_cache` fixture's environment.
AS_SM_80 = """
import os, pytest
from tests.support import older_ptx
older_ptx.pass_for(80, pytest.MonkeyPatch(), os.environ["JITKERN_CACHE_DIR"])
"""


def pass_for(arch, monkeypatch, session_cache):
    real, info = "{}{}".format(*torch.cuda.get_device_capability()), driver.DeviceInfo

    def pretended(name, _, multiprocessors, shared_bytes):
        limit = min(shared_bytes, SHARED_KIB[arch] * 1024)
        return info(f"{name} as sm_{arch}", arch, multiprocessors, limit)

    monkeypatch.setattr(driver, "DeviceInfo", pretended)
    for compiler in ("triton", "nvrtc"):
        monkeypatch.setattr(KINDS[compiler], "backend", "tests.support.older_ptx_backend")
    monkeypatch.setattr(process, "_FIXED", {**process._FIXED, "REAL_ARCH": real})
    # These entries must never be taken for that arch's own.
    monkeypatch.setenv("JITKERN_CACHE_DIR", f"{session_cache}-older-ptx")
