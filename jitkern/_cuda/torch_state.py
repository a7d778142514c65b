"""What torch is in the middle of, which decides whether work may be done or kept now."""

import sys
from collections.abc import Callable
from typing import TypeVar

import torch

R = TypeVar("R")

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def is_traced() -> bool:
    """Whether a compiler, a fake mode or another tracer is watching the calls."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()  # type: ignore[attr-defined,unused-ignore]
    )


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if device.index == torch._C._cuda_getDevice():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def outside_graph_pools(device: torch.device, make: Callable[[], R]) -> R:
    """`make()`, for a result that is to outlive the run of a compiled graph.

    While `mode="reduce-overhead"` warms a graph up, all that its thread allocates comes from the
    graph's pool, which later runs overwrite. Another thread's allocations do not.
    """
    if device.type != "cuda" or not _is_warming_a_graph_up(device):
        return make()
    from concurrent.futures import ThreadPoolExecutor

    stream = torch.cuda.current_stream(device)

    def on_that_stream() -> R:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            return make()

    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(on_that_stream).result()


def _is_warming_a_graph_up(device: torch.device) -> bool:
    trees, managers = sys.modules.get("torch._inductor.cudagraph_trees"), "tree_manager_containers"
    # Each thread has its own managers. torch 2.11 raises if asked in a thread that has none.
    if not trees or not (hasattr(trees.local, managers) or torch._C._is_key_in_tls(managers)):
        return False
    manager = trees.get_manager(device.index, False)
    return bool(manager and manager.in_warmup)
