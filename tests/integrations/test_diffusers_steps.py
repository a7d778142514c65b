"""Which step a call is taken for, in the loops that diffusers' pipelines and users run."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from jitkern import ops
from jitkern._cuda import torch_state
from jitkern.integrations.diffusers import enable_sparse_attention
from tests.support import video_models

# What a loop tells `cache_context`: WanPipeline the first, and the other pipelines the second.
CONTEXTS = {
    "index": lambda model, i, t: model.cache_context("cond", step_index=i),
    "timestep": lambda model, i, t: model.cache_context("cond", timestep=t),
    "value": lambda model, i, t: model.cache_context("cond", timestep=float(t)),
    "nothing": lambda model, i, t: nullcontext(),
}

_last = threading.local()


@pytest.fixture(autouse=True)
def the_op_only_notes_its_topk(monkeypatch):
    def note(q, k, v, topk, **_):
        _last.topk = topk
        return v.clone(memory_format=torch.contiguous_format)

    monkeypatch.setattr(ops, "joint_video_sparse_attn", note)


def patched():
    """A model whose top-k is the step, and whose first two steps are dense."""
    case = video_models.wan("cpu", num_layers=1)
    enable_sparse_attention(case.model, topk=lambda step, layer: step, dense_steps=2)
    return case


def timesteps(count, shift=5):
    scheduler = FlowMatchEulerDiscreteScheduler(shift=shift)
    scheduler.set_timesteps(count)
    return scheduler.timesteps


def step(case, context, i, t, dtype=torch.float32):
    _last.topk = "dense"
    with CONTEXTS[context](case.model, i, t):
        case.run(timestep=t.expand(1).to(dtype))
    return _last.topk


def request(case, context, times, **options):
    return [step(case, context, i, t, **options) for i, t in enumerate(times)]


FOUR = ["dense", "dense", 2, 3]


@pytest.mark.parametrize("context", CONTEXTS)
def test_a_warm_up_call_or_a_cancelled_request_is_not_counted(context):
    case = patched()
    case.run(timestep=torch.tensor([500]))
    assert request(case, context, timesteps(4)) == FOUR
    request(case, context, timesteps(10)[4:5])
    assert request(case, context, timesteps(4)) == FOUR


@pytest.mark.parametrize("context", ["index", "timestep"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_request_that_starts_where_the_last_one_stopped_has_its_own_steps(context, mode):
    case = patched()
    with mode():
        assert request(case, context, timesteps(8)[:4]) == FOUR
        assert request(case, context, timesteps(8)[4:]) == FOUR


@pytest.mark.parametrize("context", ["index", "timestep", "value"])
def test_timesteps_that_round_to_one_number_are_two_steps_and_guidance_is_one(context):
    case, times = patched(), timesteps(100, shift=9)[:4]
    assert len(times.bfloat16().unique()) < 4
    seen = [step(case, context, i, t, torch.bfloat16) for i, t in enumerate(times) for _ in "cu"]
    assert seen[::2] == seen[1::2] == FOUR


@pytest.mark.parametrize("context", CONTEXTS)
def test_two_threads_count_apart(context):
    case, seen = patched(), []
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for i, pair in enumerate(zip(timesteps(4), timesteps(20), strict=False)):
            for thread, t in zip((first, second), pair, strict=True):
                seen.append(thread.submit(step, case, context, i, t).result())
    assert seen[::2] == seen[1::2] == FOUR


def test_another_threads_call_does_not_change_the_step_of_one_under_way():
    case = patched()

    def interrupt(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as other:
            assert other.submit(step, case, "index", 0, torch.tensor(999.0)).result() == "dense"

    hook = case.model.blocks[0].register_forward_pre_hook(interrupt)
    assert step(case, "index", 7, torch.tensor(500.0)) == 7


@pytest.mark.parametrize("context", ["index", "timestep"])
def test_two_experts_that_are_patched_apart_share_a_requests_steps(context):
    experts = patched(), patched()
    assert [step(experts[i // 2], context, i, t) for i, t in enumerate(timesteps(4))] == FOUR


def test_a_compiled_model_takes_the_step_from_the_context_with_no_recompile():
    case = patched()
    torch.compiler.reset()
    case = case._replace(model=torch.compile(case.model, backend="eager", fullgraph=True))
    with torch._dynamo.config.patch(recompile_limit=1):
        for times in (timesteps(8)[:4], timesteps(8)[4:]):
            assert request(case, "timestep", times, dtype=torch.bfloat16) == FOUR


def test_a_cuda_graph_may_not_freeze_a_schedule_of_steps(monkeypatch):
    monkeypatch.setattr(torch_state, "is_capturing", lambda device: True)
    with pytest.raises(RuntimeError, match="one step's settings at every step"):
        request(patched(), "index", timesteps(4))
    case = video_models.wan("cpu", num_layers=1)
    enable_sparse_attention(case.model, topk=3)
    assert request(case, "index", timesteps(1)) == [3]
