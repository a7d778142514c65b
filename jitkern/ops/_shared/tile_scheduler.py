"""The counter from which a persistent kernel draws its work tiles (hopper_tile_scheduler.cuh)."""

from functools import lru_cache, partial

import torch
from torch import Tensor

from jitkern._cuda import driver, torch_state
from jitkern.ops._shared.plan import Plan


def planned_counter(plan: Plan, work_tiles: int, workers: int) -> Tensor | None:
    """None where each worker has one work tile, and so draws none."""
    if work_tiles <= workers:
        return None
    return plan.made_by(partial(work_counter, plan.device), [1], torch.int32)


def work_counter(device: torch.device) -> Tensor:
    """A zero for the next launch on the current stream, which must leave it at zero.

    A stream's launches never overlap, so they share one, and need no launch to clear it. A graph
    may be replayed on any stream, so it clears one of its own.
    """
    if device.type == "cuda" and not torch_state.is_capturing(device):
        stream = driver.stream_id(torch._C._cuda_getCurrentRawStream(device.index))
        if stream is not None:
            return _kept_for(stream, device)
    return _zero(device)


@lru_cache(maxsize=256)
def _kept_for(stream: int, device: torch.device) -> Tensor:
    return torch_state.outside_graph_pools(device, partial(_zero, device))


def _zero(device: torch.device) -> Tensor:
    return torch.zeros(1, dtype=torch.int32, device=device)
