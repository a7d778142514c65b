import shutil

import pytest

import jitkern
from tests.support.stand_ins import Tensor
from tests.support.stock import counted

NO_BINARY_FOR_GPU = 209


@pytest.fixture
def fill(jitkern_cache, driver, project, monkeypatch):
    """A kernel of four variants, with one of them cached for sm_90; and no other declared."""
    jitkern.configure(cache_dir=jitkern_cache.path)
    kernel = project.variant().kernel
    monkeypatch.setattr("jitkern._declare.preload.known_kernels", lambda: [kernel])
    kernel.variant("f32", 32).compile(90)
    jitkern_cache.clear_memory()
    return kernel


def test_what_is_cached_is_loaded_once_and_nothing_is_compiled(jitkern_cache, driver, fill):
    assert jitkern.preload(device="cuda:1") == 1
    assert (driver["loads"], driver["load_device"]) == (1, 1)
    assert jitkern.preload("fill", fill, device=1) == 1
    before = counted()
    shutil.rmtree(jitkern_cache.path)
    fill.variant("f32", 32).launch(1, Tensor(device=1))
    assert (driver["loads"], driver["launches"], counted()) == (1, 1, before)
    assert (before["compiles"], before["misses"]) == (1, 1), "those of the fixture"


def test_the_shared_tier_counts_and_gaps_are_no_strict_miss(jitkern_cache, fill, tmp_path):
    jitkern.configure(cache_dir=tmp_path / "node", remote=jitkern_cache.path, strict=True)
    assert (jitkern.preload(), counted()["remote_hits"]) == (1, 1)


def test_a_strict_preload_asks_a_failed_tier_once_and_not_for_each_variant(fill):
    jitkern.configure(remote="nonesuch://tier", strict=True)
    assert (jitkern.preload(), counted()["remote_errors"]) == (1, 1)


def test_what_cannot_be_loaded_is_warned_of(driver, fill, caplog):
    driver["capability"], driver["load_error"] = [90, 89], NO_BINARY_FOR_GPU
    assert jitkern.preload(device=0) == jitkern.preload(device=1) == 0
    assert "cannot preload fill" in caplog.messages[0]
    assert "warmed for sm_89" in caplog.messages[-1]


def test_a_functions_name_stands_for_its_kernels(driver, jitkern_cache):
    jitkern.configure(cache_dir=jitkern_cache.path)
    assert jitkern.warm(90, op="ltx2_residual_add3").compiled == 1
    assert (jitkern.preload("try_residual_add3_exact"), jitkern.preload("na3d")) == (1, 0)


def test_mistakes_are_named(driver):
    with pytest.raises(ValueError, match=r"unknown op 'cuda:0'; choose from .*fused_pack_qkv"):
        jitkern.preload("cuda:0")
    with pytest.raises(TypeError, match="device="):
        jitkern.preload(0)
