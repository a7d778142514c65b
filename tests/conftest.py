import os
import random
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

from jitkern._base.settings import current_settings
from jitkern._cache.lookup import obtain
from jitkern._cache.tiers import Tiers
from jitkern._compilers.process import CompilerProcess
from jitkern._cuda import driver as _driver
from tests.support import hangs, stand_ins
from tests.support.optional import MISSING, pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401
from tests.support.processes import finish
from tests.support.project import Project

# For this process's own Triton, which runs kernels on the CPU. jitkern's compiler ignores it.
os.environ["TRITON_INTERPRET"] = "1"
# On tensors this small, further threads only spin, on cores that other tests need.
os.environ.setdefault("OMP_NUM_THREADS", "1")

if "hypothesis" not in MISSING:
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=40,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def never_the_users_cache(jitkern_cache, monkeypatch):
    monkeypatch.setenv(
        "JITKERN_NEIGHBORS", "0"
    )  # which would multiply the compiles of every `warm`


STDERR = pytest.StashKey()


def pytest_configure(config):
    config.stash[STDERR] = stderr = os.fdopen(os.dup(2), "w")  # no test's output is captured yet
    config.add_cleanup(stderr.close)


@pytest.fixture(autouse=True)
def watched_for_hangs(request, pytestconfig):
    """Only GPU tests get a thread to ask the streams, since others fork and count threads."""
    uses_gpu = bool(request.node.get_closest_marker("gpu"))
    with hangs.watched(pytestconfig.stash[STDERR], streams=uses_gpu):
        yield


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(scope="session")
def _session_cache(tmp_path_factory, pytestconfig):
    """One for all of xdist's workers, whose folders lie in one that is new for each run."""
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if hasattr(pytestconfig, "workerinput") else base) / "session-cache"
    cache.mkdir(exist_ok=True)
    return cache


@pytest.fixture
def shared_cache(jitkern_cache, _session_cache, monkeypatch):
    """For tests of what kernels do, which need not each compile them again."""
    monkeypatch.setenv("JITKERN_CACHE_DIR", str(_session_cache))


@pytest.fixture(scope="module")
def _compiler():
    with CompilerProcess() as compiler:
        yield compiler


@pytest.fixture
def shared_entry(jitkern_cache, _session_cache, _compiler):
    """Gives a variant's entry for an arch from the shared cache. The test keeps its own cache."""
    tiers = Tiers(current_settings(_session_cache))

    def entry(variant, arch):
        return obtain(tiers, variant.key(arch), _compiler.compile)[0]

    return entry


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        import torch

        count, arch = mark.kwargs.get("count", 1), mark.kwargs.get("arch")
        if torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} CUDA device(s)")
        if arch and torch.cuda.get_device_capability() != divmod(arch, 10):
            pytest.skip(f"needs sm_{arch}")
        since = 89 if mark.kwargs.get("fp8") else mark.kwargs.get("since", 0)
        if torch.cuda.get_device_capability() < divmod(since, 10):
            pytest.skip(f"needs sm_{since} or newer")
        gigabytes = mark.kwargs.get("gigabytes", 0)
        if torch.cuda.get_device_properties().total_memory < gigabytes * 1e9:
            pytest.skip(f"needs a device with {gigabytes} GB")


def pytest_runtest_teardown(item):
    if item.get_closest_marker("gpu"):
        sys.modules["torch"].cuda.empty_cache()  # other test processes share the device


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    yield project
    project.release()


@pytest.fixture(scope="session")
def _built(tmp_path_factory):
    project, cache = Project(tmp_path_factory.mktemp("built")), tmp_path_factory.mktemp("entries")
    finish(project.start_worker("fetch(32); fetch(64)", JITKERN_CACHE_DIR=cache))
    return project, cache


@pytest.fixture
def built(_built):
    """A project that tests share, and so must not edit."""
    return _built[0]


@pytest.fixture
def warmed(_built, tmp_path):
    """This test's own copy of a cache with both float32 variants of `built` for sm_90."""
    return shutil.copytree(_built[1], tmp_path / "warmed")


@pytest.fixture(scope="session")
def cuda_header():
    runtime = next(d for d in distributions() if d.name.startswith("nvidia-cuda-runtime"))
    return next(file for file in runtime.files if file.name == "cuda.h").locate()


@pytest.fixture(scope="session")
def driver_library(tmp_path_factory, cuda_header):
    library = tmp_path_factory.mktemp("driver") / "stand_in.so"
    source = Path(stand_ins.__file__).with_name("driver.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-I", cuda_header.parent, source, "-o", library], check=True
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
    return stand_ins.Driver(path)
