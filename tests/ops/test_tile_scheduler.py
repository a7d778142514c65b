"""Persistent kernels are right whichever blocks run their work tiles, and clear their counter."""

from functools import partial

import pytest
import torch

from jitkern import ops
from jitkern.ops import ltx2
from jitkern.ops._shared import tile_scheduler
from jitkern.ops._shared.tile_scheduler import work_counter
from tests.support.devices import half
from tests.support.neighborhood import (
    assert_accurate,
    from_tiles,
    inputs,
    masked_attention,
    tile_inputs,
)
from tests.support.processes import in_a_new_process

emulated = pytest.mark.parametrize("device", ["emulator"], indirect=True)


@pytest.fixture
def counter(monkeypatch):
    """It counts the launches that ask for it."""
    counter = torch.zeros(1, dtype=torch.int32)
    counter.uses = []
    monkeypatch.setattr(tile_scheduler, "work_counter", lambda _: counter.uses.append(1) or counter)
    return counter


# The emulator runs one block at a time, as a GPU with one free multiprocessor would.
@emulated
def test_the_general_kernel_with_one_block_running(device, counter):
    q, k, v = inputs(1, (470,), 1, 32, half(device), device)
    assert_accurate(ops.na1d(q, k, v, 9, scale=1), masked_attention(q, k, v, (9,), 1))
    assert (len(counter.uses), counter.item()) == (1, 0)


@emulated
def test_runs_of_one_kv_tile_wrap_the_queue_and_leave_groups_idle(device, counter):
    grid, window = (1, 4, 83), (1, 3, 3)
    tensors = inputs(1, grid, 1, 64, half(device), device)
    out = ops.fna3d(*tile_inputs(*tensors), shape=grid, window=window)
    assert_accurate(from_tiles(out, grid), masked_attention(*tensors, window, 1))
    assert (len(counter.uses), counter.item()) == (1, 0)


def persistent_calls():
    """Each has several work tiles for every multiprocessor."""
    normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    grid, window = (16, 64, 64), (3, 5, 5)
    video = inputs(1, grid, 4, 64, torch.bfloat16, "cuda")
    weights = normal(1024, 256) / 16, normal(1024, 256) / 16, normal(256, 1024) / 16
    return [
        partial(ops.neighborhood_attention_3d, *video, window),
        partial(ops.fna3d, *tile_inputs(*video), shape=grid, window=window),
        partial(ops.na3d, *video, 4),
        partial(ops.attention, *normal(3, 2, 16, 2100, 128)),
        partial(ops.attention, *normal(3, 2, 12, 4100, 64), precision="8bit"),
        partial(ops.na1d, *normal(3, 1, 40_000, 2, 128), 300),
        partial(ltx2.try_swiglu_tiled_exact, normal(1, 4 * 16384, 256), *weights),
    ]


@pytest.mark.gpu(arch=90)
@torch.no_grad()
def test_streams_and_graphs_at_once_do_not_share_a_counter(shared_cache):
    streams = [torch.cuda.Stream() for _ in range(3)]
    for call in persistent_calls():
        expected, results = call(), []
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[0]):
            call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=streams[0]):
            captured = call()
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(50_000_000)  # so that all have work queued when they start
        for _ in range(8):
            for stream in streams[:2]:
                with torch.cuda.stream(stream):
                    torch.full_like(expected, torch.nan)  # in the memory that the output gets
                    results.append(call())
            with torch.cuda.stream(streams[2]):
                captured.fill_(torch.nan)
                graph.replay()
                results.append(captured.clone())
        torch.cuda.synchronize()
        assert all(torch.equal(result, expected) for result in results)
    for stream in streams:
        with torch.cuda.stream(stream):
            assert work_counter(expected.device).item() == 0


@pytest.mark.gpu(arch=90)
@pytest.mark.usefixtures("shared_cache")
@in_a_new_process  # or torch's allocator would keep blocks of a stream that is gone
@torch.no_grad()
def test_fewer_multiprocessors_give_the_same_bits():
    from torch.cuda.green_contexts import GreenContext

    calls = persistent_calls()
    expected = [call() for call in calls]
    torch.cuda.synchronize()
    green = GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    try:
        assert all(torch.equal(call(), out) for call, out in zip(calls, expected, strict=True))
    finally:
        green.pop_context()
