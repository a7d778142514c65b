"""How sparse each layer is at each step.

A compiled block must not see the answer, or it would be compiled again for each. So it passes on a
schedule's `handle`, a tensor on the host, and a custom op looks the schedule up as it runs.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from jitkern._cuda import torch_state
from jitkern.integrations.diffusers._custom_op import NO_CUDA_GRAPH, op_if_compiled
from jitkern.integrations.diffusers._steps import Loop, current_step, is_in_backward, note_call
from jitkern.ops._block_sparse.keys import parse_precision
from jitkern.ops._block_sparse.video import sparsity_or_topk
from jitkern.ops._routed.attention import parse_threshold
from jitkern.ops._shared.checks import MAX_COUNT, Triple, whole_number

T = TypeVar("T")
Scheduled: TypeAlias = T | Callable[[int, int], T]  # or a function of the step and the layer

_schedules: "WeakValueDictionary[int, Schedule]" = WeakValueDictionary()
_numbers = itertools.count()


class Setting(NamedTuple):
    sparsity: float | None
    topk: int | None
    threshold: float | None
    precision: str

    @property
    def is_dense(self) -> bool:
        return self.sparsity == 0 or self.threshold == -math.inf


DENSE = Setting(0.0, None, None, "16bit")


def on_host(*values: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, device="cpu")


class Schedule:
    # Whether sparsity is a share of the tiles that the tokens would fill with no padding.
    counts_tokens = False

    def __init__(self, tile: Triple, layers: int) -> None:
        self.tile, self._layers, self.handle = tile, layers, on_host(0)
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the model has a schedule of its own."""
        vars(self).update(state)
        self._register()

    def _register(self) -> None:
        self.handle.fill_(number := next(_numbers))
        # Autograd saves this one, since each step claims to change the other.
        self.fixed_handle = on_host(number)
        _schedules[number] = self

    def set(
        self,
        values: tuple[Scheduled[Any], ...],
        dense_steps: int,
        dense_layers: Iterable[int],
    ) -> None:
        """Take the fields of a `Setting`, or change nothing."""
        count = self._layers
        steps = whole_number("dense_steps", dense_steps, 0, MAX_COUNT)
        layers = {whole_number("a dense layer", n, -count, count - 1) % count for n in dense_layers}
        for layer in set(range(count)) - layers:
            _checked(values, steps, layer)
        self._values, self._dense_steps, self._dense_layers = values, steps, layers
        self._loop = Loop() if steps > 0 or any(map(callable, values)) else None
        self._has_run = False

    def setting(self, layer: int, needs_gradient: bool) -> Setting:
        """Training stays at the first sparse step."""
        if not self._has_run and is_in_backward():
            raise RuntimeError("set_schedule() came between a forward pass and its backward pass")
        self._has_run = True
        if needs_gradient or (step := current_step()) is None:
            step = self._dense_steps
        if step < self._dense_steps or layer in self._dense_layers:
            return DENSE
        return _checked(self._values, step, layer)

    def note(self, timestep: Tensor, direction: int, is_training: bool) -> None:
        if self._loop and not is_training and torch_state.is_capturing(timestep.device):
            raise RuntimeError(
                "a CUDA graph would replay one step's settings at every step. Capture a graph for "
                "each schedule that does not depend on the step, or use mode='reduce-overhead'"
            )
        note_call(self._loop, timestep, direction, is_training)


def _checked(values: Iterable[Any], step: int, layer: int) -> Setting:
    sparsity, topk, threshold, precision = (x(step, layer) if callable(x) else x for x in values)
    if sparsity is not None and not 0 <= sparsity <= 1:
        raise ValueError(f"sparsity is the share of key tiles left out, 0 to 1, not {sparsity}")
    if [sparsity, topk, threshold].count(None) != 2:
        raise TypeError("sparse attention takes either sparsity or topk, or else threshold")
    if threshold is None:
        sparsity_or_topk("sparse attention", sparsity, topk)
    else:
        threshold = parse_threshold(threshold)
    return Setting(sparsity, topk, threshold, parse_precision(precision))


def schedule_of(handle: Tensor) -> Schedule:
    return _schedules[int(handle)]


# It claims to change the handle, so that a compiled graph keeps it ahead of the layers.
@op_if_compiled(
    "jitkern_diffusers::note_timestep", lambda *_: None, mutates_args=["handle"], tags=NO_CUDA_GRAPH
)
def note_timestep(handle: Tensor, timestep: Tensor, direction: int, is_training: bool) -> None:
    schedule_of(handle).note(timestep, direction, is_training)
