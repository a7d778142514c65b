"""Which step of which request a call of the model is. Each thread has its own answer."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor


class Loop:
    """Stands for a thread's request, where only the timesteps' values tell one from the next."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.step: int | None = 0  # of the call under way, or None if it trains
        self.context: tuple[int | None, Any] = None, None  # `cache_context`'s step and timestep
        self.requests: WeakKeyDictionary[object, tuple[float, int]] = WeakKeyDictionary()


_thread = _Thread()


def current_step() -> int | None:
    """None in training, whose timesteps come in no order."""
    return None if is_in_backward() or _is_in_reentrant_checkpoint() else _thread.step


def is_in_backward() -> bool:
    """Checkpointing runs a block again there, on any thread and after any other calls."""
    return torch._C._current_graph_task_id() != -1


def note_call(loop: Loop | None, timestep: Tensor, direction: int, is_training: bool) -> None:
    """Find the step of the call that begins. With no `loop`, nothing waits for the GPU."""
    step, unrounded = _thread.context
    if is_training:
        step = None
    elif step is None and loop is None:
        step = 0
    elif step is None:
        now = torch.as_tensor(timestep if unrounded is None else unrounded)
        step = _count(loop, direction * float(now.max()))
    _thread.step = step


def _is_in_reentrant_checkpoint() -> bool:
    """An autograd function turns off forward gradients too, which `no_grad` does not."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _count(request: object, position: float) -> int:
    """A repeat is the same step, as under guidance, and going back starts again."""
    last, step = _thread.requests.get(request, (position, 0))
    step = 0 if position < last else step + (position > last)
    _thread.requests[request] = position, step
    return step


def with_step(
    cache_context: Callable[..., AbstractContextManager[None]], name: str, **fields: Any
) -> AbstractContextManager[None]:
    """Wraps a model's `cache_context`, through which a pipeline says where its loop stands."""
    context = cache_context(name, **fields)
    if torch.compiler.is_compiling():
        return context
    return _in_step(context, fields.get("step_index"), fields.get("timestep"))


@contextmanager
def _in_step(context: AbstractContextManager[None], step: Any, timestep: Any) -> Iterator[None]:
    if step is None and _is_view_of_timesteps(timestep):
        # Most pipelines give no index. But each request makes a new `scheduler.timesteps`, and
        # they pass an element of it. Its offset need not be the step: video-to-video skips some.
        step = _count(timestep.untyped_storage(), timestep.storage_offset())
    if step is not None:
        step = _thread.step = int(step)
    outer, _thread.context = _thread.context, (step, timestep)
    try:
        with context:
            yield
    finally:
        _thread.context = outer


def _is_view_of_timesteps(x: object) -> bool:
    return isinstance(x, Tensor) and x.dim() == 0 and x.untyped_storage().nbytes() > x.itemsize
