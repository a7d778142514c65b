"""What happens when a kernel cannot be built, loaded or launched."""

import sys

import pytest

import jitkern
from jitkern._compilers.toolchain import installed_version
from jitkern._storage.store import Store
from tests.kernels import declared
from tests.support.project import entries, write
from tests.support.stand_ins import Tensor, torch

OUT_OF_MEMORY, NO_BINARY_FOR_GPU, ILLEGAL_ADDRESS, OUT_OF_RESOURCES = 2, 209, 700, 701


def specialised(folder, source="__global__ void k(int*) {}", **options):
    path = write(folder, {"k.cu": source}) / "k.cu"
    options = {"threads": 32, **options}
    return jitkern.Kernel(
        "k", source=path, args={"x": "*i32"}, archs="90", options=options
    ).variant()


def test_a_specialised_kernel_loads_on_its_arch_and_is_quietly_skipped_elsewhere(
    jitkern_cache, driver, tmp_path, caplog
):
    driver["capability"] = [90, 89]
    variant = specialised(tmp_path)
    assert [variant.try_load(device) for device in (0, "cuda:1", "cuda")] == [True, False, True]
    assert (driver["loads"], jitkern_cache.fallbacks, caplog.messages) == (1, 0, [])


def test_the_portable_setting_turns_it_off_and_on_again(
    jitkern_cache, driver, tmp_path, monkeypatch
):
    variant, manifest = specialised(tmp_path), tmp_path / "kernels.json"
    monkeypatch.setenv("JITKERN_PORTABLE", " Yes")
    jitkern.configure(record=manifest)
    assert not variant.try_load(0) and driver["loads"] == 0
    assert '"op": "k"' in manifest.read_text(), "a worker without the setting needs it"
    jitkern.configure(portable=False)
    assert variant.try_load(0)
    jitkern.configure(portable=None)
    assert not variant.try_load(0) and jitkern_cache.fallbacks == 0


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("source", "k.cu(1)"),
        ("compiler", "cu13 extra"),
        ("driver", "cannot load k"),
        ("shared", "needs 300016 bytes of shared memory"),
        ("threads", "needs 1024 threads"),
    ],
)
def test_a_failure_warns_once_and_is_counted(
    jitkern_cache, driver, tmp_path, caplog, monkeypatch, trouble, message
):
    jitkern.configure(cache_dir=jitkern_cache.path)
    changes = {
        "source": {"source": "!"},
        "shared": {"shared_bytes": 300_000},
        "threads": {"threads": 1024},
    }
    variant = specialised(tmp_path, **changes.get(trouble, {}))
    if trouble == "compiler":
        monkeypatch.setitem(sys.modules, "cupy", None)
    driver["load_error"] = NO_BINARY_FOR_GPU if trouble == "driver" else 0
    driver["most_threads"] = 512
    events = []
    jitkern.subscribe(events.append)
    assert [variant.try_load(0) for _ in range(3)] == [False] * 3
    assert [event.subject for event in events if event.name == "fallbacks"] == ["k"]
    [warning] = caplog.messages
    assert message in warning
    assert jitkern_cache.fallbacks == 1


def test_a_load_that_lacked_memory_is_tried_again(jitkern_cache, driver, tmp_path):
    variant, driver["load_error"] = specialised(tmp_path), OUT_OF_MEMORY
    assert not variant.try_load(0)
    driver["load_error"] = 0
    assert variant.try_load(0) and jitkern_cache.fallbacks == 1


@pytest.mark.parametrize("strict", [False, True])
def test_the_entry_that_the_driver_can_load_is_taken(jitkern_cache, driver, tmp_path, strict):
    jitkern.configure(cache_dir=jitkern_cache.path)
    variant, store = specialised(tmp_path), Store(jitkern_cache.path)
    variant.compile(90)
    entry = store.read(*entries(jitkern_cache.path))
    store.publish(entry._replace(cuda_version="13.0"))
    driver["version"] = 12080
    jitkern_cache.clear_memory()
    jitkern.configure(strict=strict)
    assert jitkern.warm(90, op=variant.kernel.op).cached == 1
    [problem] = jitkern.warm(90, op=variant.kernel.op, check=True).problems
    assert "the driver cannot load" in problem
    store.publish(entry._replace(compiler_version="12.1", cuda_version="12.9", cubin=b"older"))
    assert jitkern.warm(90, op=variant.kernel.op, check=True) and variant.compile(90) == b"older"


def test_a_strict_miss_is_not_a_fallback(jitkern_cache, driver, tmp_path):
    jitkern.configure(strict=True, cache_dir=jitkern_cache.path)
    with pytest.raises(jitkern.CacheMiss):
        specialised(tmp_path).try_load(0)
    assert jitkern_cache.fallbacks == 0


def test_a_device_fault_is_passed_on(jitkern_cache, driver, tmp_path):
    driver["load_error"] = ILLEGAL_ADDRESS
    with pytest.raises(torch.AcceleratorError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        specialised(tmp_path).try_load(0)
    assert jitkern_cache.fallbacks == 0


@pytest.mark.parametrize(
    ("status", "error"),
    [(ILLEGAL_ADDRESS, torch.AcceleratorError), (OUT_OF_RESOURCES, jitkern.DriverError)],
)
def test_a_failed_launch_raises(driver, status, error):
    variant = declared.WRITE_FAR_AWAY.variant()
    variant.launch(1, Tensor(dtype="int32"))
    driver["launch_error"] = status
    with pytest.raises(error, match="cannot launch write_far_away"):
        variant.launch(1, Tensor(dtype="int32"))


def test_a_driver_too_old_for_the_cubin_is_named_and_the_entry_stays(
    jitkern_cache, driver, project
):
    jitkern.configure(cache_dir=jitkern_cache.path)
    driver["version"], driver["load_error"] = 11040, NO_BINARY_FOR_GPU
    with pytest.raises(jitkern.DriverError, match=r"supports CUDA 11\.4\. Upgrade the") as error:
        project.variant().load(0)
    assert f"triton {installed_version('triton')} for CUDA 1" in str(error.value)
    driver["load_error"] = 0
    jitkern_cache.clear_memory()
    project.variant().load(0)
    assert (jitkern_cache.compiles, len(entries(jitkern_cache.path))) == (1, 1)
