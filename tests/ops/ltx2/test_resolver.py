"""The capability table and its guards, with the driver's answers stood in for."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

import jitkern
from jitkern._builtin import ltx2 as kernels
from jitkern._builtin.neighborhood import HOPPER_TILED
from jitkern._compilers import toolchain
from jitkern._cuda import torch_state
from jitkern._declare import variant as _variant
from jitkern._storage.store import Store
from jitkern.ops import fna3d, ltx2
from jitkern.ops._shared import checks
from jitkern.ops.ltx2 import _guards, _resolver
from tests.support.ltx2 import FUSIONS
from tests.support.processes import python
from tests.support.project import entries

PROBE = SimpleNamespace(is_cuda=True, device=torch.device("cuda:0"))


@pytest.fixture
def machine(monkeypatch, jitkern_cache):
    """Two devices of the capabilities in `archs`, and the list of those that were asked about."""
    machine = SimpleNamespace(archs=[90, 80], asked=[])

    def device_info(device):
        machine.asked.append(device.index)
        return SimpleNamespace(arch=machine.archs[device.index])

    monkeypatch.setenv("JITKERN_CACHE_DIR", str(jitkern_cache.path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch_state, "is_capturing", lambda device: False)
    monkeypatch.setattr(_guards, "device_info", device_info)
    return machine


def eligibility():
    return ltx2.is_ltx2_fusion_eligible(PROBE), ltx2.is_ltx2_fna_eligible(PROBE)


def uninstall(monkeypatch, *compilers):
    for name in compilers:
        monkeypatch.setitem(toolchain._installed, name, None)


@pytest.mark.parametrize("arch", [75, 80, 86, 89, 90, 100, 103, 110, 120, 121])
def test_the_capability_table(machine, jitkern_cache, warned, arch):
    machine.archs[0] = arch
    operators = ltx2.resolve_ltx2_vae_operators(torch.device("cuda:0"))
    assert eligibility() == (arch in (90, 100, 103), arch == 90)
    if arch in (90, 100, 103):
        expected = [*(fusion.fused for fusion in FUSIONS.values()), fna3d if arch == 90 else None]
        assert operators == ltx2.LTX2VAEOperatorSet(*expected)
        with pytest.raises(dataclasses.FrozenInstanceError):
            operators.fna = None
    else:
        assert operators is None
    assert (jitkern_cache.compiles, warned()) == (0, [])


def test_each_device_is_asked_once_by_any_name(machine, monkeypatch):
    for current in (0, 1, 0, 1):
        monkeypatch.setattr(torch.cuda, "current_device", lambda current=current: current)
        for name in ("cuda", torch.device("cuda"), f"cuda:{current}", current):
            assert (ltx2.resolve_ltx2_vae_operators(name) is None) == (current == 1)
    assert machine.asked == [0, 1]


def test_without_an_nvidia_gpu_nothing_is_asked(machine, monkeypatch):
    assert ltx2.resolve_ltx2_vae_operators("cpu") is ltx2.resolve_ltx2_vae_operators("mps") is None
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert ltx2.resolve_ltx2_vae_operators("cuda:0") is None
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert ltx2.resolve_ltx2_vae_operators("cuda") is None
    assert machine.asked == []


def test_nothing_is_resolved_in_grad_mode_or_while_compiling(monkeypatch):
    monkeypatch.setattr(_resolver, "resolve_ltx2_vae_operators", None)
    assert not ltx2.is_ltx2_fusion_eligible(torch.ones(1))
    with torch.enable_grad():
        assert eligibility() == (False, False)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert eligibility() == (False, False)


@pytest.mark.parametrize("obstacle", ["no compiler", "strict mode"])
def test_where_nothing_compiles_the_cache_decides(
    machine, monkeypatch, jitkern_cache, shared_entry, obstacle
):
    def after_warming(*variants):
        for variant in variants:
            Store(jitkern_cache.path).publish(shared_entry(variant, 90))
        jitkern_cache.clear_memory()
        compiles = jitkern_cache.compiles
        with monkeypatch.context() as patch:
            if obstacle == "strict mode":
                patch.setenv("JITKERN_STRICT", "1")
            else:
                uninstall(patch, "triton", "nvrtc")
            eligible = eligibility()
        assert jitkern_cache.compiles == compiles
        return eligible

    *most, last = (kernel.variant() for kernel in _resolver._FUSION_KERNELS)
    assert after_warming(*most) == (False, False)
    assert after_warming(last) == (True, False)
    fna = HOPPER_TILED.variant("bf16", (7, 14), DIM=64, SQUARE_PATCH=True)
    assert after_warming(fna) == (True, True)
    assert len(entries(jitkern_cache.path)) == 5


def test_missing_kernels_are_warned_of_once(machine, monkeypatch, warned):
    uninstall(monkeypatch, "triton")
    assert eligibility() == (False, False)
    [warning] = warned()
    assert "jitkern warm" in warning


def test_triton_alone_is_enough(machine, monkeypatch):
    uninstall(monkeypatch, "nvrtc")
    assert eligibility() == (True, True)
    assert not kernels.HOPPER_SWIGLU.variant().is_available(90)


def test_a_variant_is_not_available_outside_its_archs():
    assert not kernels.HOPPER_SWIGLU.variant().is_available(100)


@pytest.mark.parametrize("fusion", FUSIONS.values(), ids=FUSIONS)
def test_a_fusion_raises_a_strict_miss(machine, monkeypatch, fusion):
    monkeypatch.setattr(checks, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(_guards, "nvidia_arch", lambda device: 90)
    monkeypatch.setattr(_variant, "cuda_ordinal", lambda device: 0)
    monkeypatch.setattr(_variant, "device_facts", lambda ordinal: SimpleNamespace(arch=90))
    args = fusion.inputs(fusion.small, "cpu")
    monkeypatch.setenv("JITKERN_STRICT", "1")
    with pytest.raises(jitkern.CacheMiss):
        fusion.fused(*args)
    monkeypatch.delenv("JITKERN_STRICT")
    uninstall(monkeypatch, "triton")
    assert fusion.fused(*args) is None


def test_resolving_imports_no_compiler():
    code = """
        import sys, types, torch
        from jitkern._cuda import torch_state
        from jitkern.ops import ltx2
        torch.cuda.is_available = lambda: True
        torch_state.is_capturing = lambda device: False
        ltx2._guards.device_info = lambda device: types.SimpleNamespace(arch=90)
        fna = ltx2.resolve_ltx2_vae_operators("cuda:0").fna
        print(fna.__name__, {"triton", "cupy", "diffusers"} & set(sys.modules))
    """
    assert python(code).stdout == "fna3d set()\n"
