"""A plan is made once, and serves only the calls that it is right for."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from jitkern import Variant, ops
from jitkern.ops._shared import plan as plans
from jitkern.ops._shared.plan import MAX_PLANS, planned
from tests.support.devices import both_kernels, half
from tests.support.views import STRIDED


@pytest.fixture
def made(monkeypatch):
    """The plans that are made, for as long as something keeps them."""
    references = []

    class Watched(plans.Plan):
        def __init__(self, *args):
            super().__init__(*args)
            references.append(weakref.ref(self))

    monkeypatch.setattr(plans, "Plan", Watched)
    return references


def block_sparse(q, k, v):
    sizes = torch.tensor([37], device=q.device)
    block_map = torch.ones(1, 1, dtype=torch.bool, device=q.device)
    q, k, v = (x.flatten(1, 3) for x in (q, k, v))
    return ops.block_sparse_attn_bshd(q, k, v, block_map, sizes, 1)


CALLS = {
    "neighborhood": lambda q, k, v: ops.neighborhood_attention_3d(q, k, v, (3, 3, 3)),
    "block sparse": block_sparse,
    "video sparse": lambda q, k, v: ops.video_sparse_attn_3d(q, k, v, sparsity=0.5, gate=v),
}


@both_kernels
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_plan_made_for_one_tensor_thrice_serves_three_others(device, jitkern_cache, made, call):
    x, *qkv = torch.randn(4, 1, 4, 4, 4, 2, 64, device=device).to(half(device))
    call(x, x, x)
    replayed = call(*qkv)
    assert len(made) == 1
    jitkern_cache.clear_memory()
    assert torch.equal(replayed, call(*qkv)) and len(made) == 2


def pack(x, rows=(3, 0)):
    return ops.fused_pack_qkv(x, x, x, torch.tensor(rows, device=x.device))[0]


def test_each_layout_and_alignment_gets_its_own_plan(device, made):
    for _ in range(2):
        for view in (torch.clone, *STRIDED.values()):
            x = view(torch.randn(2, 2, 2, 64, device=device))
            assert torch.equal(pack(x), x.flatten(0, 1)[[3, 0]])
        assert len(made) == 1 + len(STRIDED)


def test_the_checks_hold_for_a_call_like_one_that_was_planned(device):
    x = torch.randn(2, 2, 2, 64, device=device)
    trained = x.clone().requires_grad_()
    pack(x)
    with torch.no_grad():
        pack(trained)
    assert pack(trained).requires_grad
    with pytest.raises(ValueError, match="must be bfloat16"):
        pack(x.view(torch.int32))
    with pytest.raises(TypeError, match="must be a tensor"):
        ops.fused_pack_qkv(x, x, x, [3, 0])
    assert torch.equal(pack(torch._neg_view(x)), -pack(x))


@pytest.mark.parametrize("device", ["emulator"], indirect=True)
def test_a_specialised_kernel_that_comes_back_is_used_again(device, monkeypatch):
    x, launched = torch.zeros(1, 4, 4, 4, 1, 64, dtype=torch.float16), []
    monkeypatch.setattr(Variant, "launch", lambda v, *_: launched.append(v.kernel.source.suffix))
    for usable in (False, False, True, True):
        monkeypatch.setattr(Variant, "try_load", lambda *_, usable=usable: usable)
        CALLS["neighborhood"](x, x, x)
    assert launched == [".py", ".py", ".cu", ".cu"]


def test_plans_are_bounded_under_threads_and_keep_no_tensor(made):
    copy = planned(plans.Plan.copy)
    inputs = [torch.arange(n) for n in range(2 * MAX_PLANS)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(copy, inputs * 2), inputs * 2))
    last = weakref.ref(inputs[-1])
    inputs.clear()
    gc.collect()
    assert sum(plan() is not None for plan in made) == MAX_PLANS and last() is None


@both_kernels
def test_small_temporaries_share_an_allocation_that_changes_no_result(
    device, jitkern_cache, monkeypatch
):
    qkv = torch.randn(3, 1, 3, 4, 7, 2, 64, device=device).to(half(device))
    empty, results, allocations = torch.empty, [], []

    def counted(*args, **options):
        x = empty(*args, **options)
        allocations[-1] += sys._getframe(1).f_globals is vars(plans) and not x.is_meta
        return x

    monkeypatch.setattr(torch, "empty", counted)
    for small_bytes in (plans._SMALL_BYTES, -1):
        monkeypatch.setattr(plans, "_SMALL_BYTES", small_bytes)
        jitkern_cache.clear_memory()
        allocations.append(0)
        results.append(CALLS["video sparse"](*qkv))
    assert allocations[0] == 2 < allocations[1]  # the workspace and the output
    assert torch.equal(*results)


def test_a_temporary_is_freed_after_its_last_use():
    temporaries, alive = [], []

    def double(x):
        alive.append([reference() is not None for reference in temporaries])
        temporaries.append(weakref.ref(result := 2 * x))
        return result

    @planned
    def octuple(plan, x):
        for _ in range(3):
            x = plan.made_by(double, x.shape, x.dtype, x)
        return x

    assert octuple(torch.arange(5)[2:]).tolist() == [16, 24, 32]
    assert alive[-1] == [False, True]
