import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

from jitkern import _driver
from jitkern._fast_launch import decline
from jitkern._tensor_map import encode
from tests.kernels import declared
from tests.support import stand_ins


@pytest.fixture(scope="session")
def driver_library(tmp_path_factory):
    runtime = next(d for d in distributions() if d.name.startswith("nvidia-cuda-runtime"))
    header = next(file for file in runtime.files if file.name == "cuda.h").locate()
    library = tmp_path_factory.mktemp("driver") / "stand_in.so"
    source = Path(stand_ins.__file__).with_name("driver.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-I", header.parent, source, "-o", library], check=True
    )
    return library


@pytest.fixture(scope="session")
def gpu_machine(driver_library):
    """The variables that make the stand-in a process's CUDA driver."""
    folder = driver_library.parent
    shutil.copy(driver_library, folder / "libcuda.so.1")
    return {"LD_LIBRARY_PATH": folder, "TRITON_LIBCUDA_PATH": folder}


@pytest.fixture
def driver(driver_library, shared_cache, tmp_path, monkeypatch):
    """A fresh copy of the stand-in driver, with the stand-in torch and CuPy."""
    path = shutil.copy(driver_library, tmp_path)
    monkeypatch.setattr(_driver, "LIBRARY", path)
    monkeypatch.setitem(sys.modules, "torch", stand_ins.torch)
    monkeypatch.setitem(sys.modules, "cupy", stand_ins.cupy)
    encode.cache_clear()
    for kernel in declared.ALL:  # the fast path is bound to the torch that it first met
        monkeypatch.setattr(kernel.variant(), "_fast", decline)
    return stand_ins.Driver(path)
