"""Plans: an op works out its allocations and launches once, and replays them at each later call.

A planner is given stand-ins for the call's tensors, on the meta device. It takes views of them as
usual, and asks the `Plan` for new tensors and launches. It cannot read values, so the plan holds
for every call with the same dtypes, devices, shapes, strides, alignments and other arguments.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, TypeVarTuple, cast

import torch
from torch import Tensor

from jitkern._base.memo import Memo
from jitkern._cuda.arguments import Array, in_order
from jitkern._cuda.devices import device_info
from jitkern._declare.tuning.autotuner import autotuners
from jitkern._declare.variant import Variant, record_declared
from jitkern.ops._shared import implementations, tally
from jitkern.ops._shared.implementations import Declined

MAX_PLANS = 256  # of each op

_META = torch.device("meta")
_ALIGNMENT = 16
_USUAL_MULTIPROCESSORS = 132  # an H100's, for `explain` on an arch that was only named
# An allocation costs as much host time as a launch, so temporaries up to this size share one.
_SMALL_BYTES = 256 << 10
_WORKSPACE_ALIGNMENT = 128

R = TypeVar("R")
Ts = TypeVarTuple("Ts")
Sizes = Sequence[int]


class Plan:
    """The steps of one call. Each tensor has a numbered slot, and slot 0 is the null pointer."""

    def __init__(self, planner: Callable[..., Any], args: Sequence[Any]) -> None:
        self._inputs = [slot for slot, x in enumerate(args, 1) if isinstance(x, Tensor)]
        first = args[self._inputs[0] - 1]
        self.device, self._ordinal = first.device, first.get_device()
        self._explanation = implementations.explanation_for(first)
        self._answers: list[tuple[Callable[[], object], object]] = []  # on which the plan rests
        self._loaded: dict[Variant, bool] = {}
        self._forced: Variant | None = None
        # The slot that a step fills (none for a launch), its work, and the slots to free after it.
        self._steps: list[tuple[int, Callable[[Any], Any], list[int]]] = []
        self._last_use: dict[int, int] = {}
        self._small: dict[int, int] = {}  # the bytes of each slot that may lie in the workspace
        self._slots: dict[int, tuple[int, int, Tensor]] = {}  # by storage: slot, skew and stand-in
        stand_ins, self._slot_count = list(args), len(args) + 1
        for slot in self._inputs:
            x = args[slot - 1]
            like = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=_META)
            stand_ins[slot - 1] = self._stand_in(slot, like, x.data_ptr() % _ALIGNMENT)
        with tally.counting(Counter()) as choices:
            result = planner(self, *stand_ins)
        self.choices = list(choices) or [tally.Choice("", "portable")]
        self.unfilled = result if self._explanation else None  # for `explain`, in place of a run
        if self._explanation:
            return
        outputs = [self._use(x) for x in ([result] if isinstance(result, Tensor) else result)]
        self._result: Callable[[list[Any]], Any] = operator.itemgetter(*outputs)
        if isinstance(result, list):
            self._result = lambda tensors: [tensors[slot] for slot in outputs]
        self._offsets, self._workspace_bytes = {}, 0
        for slot, step in self._last_use.items():
            if slot in self._small and slot not in outputs:
                self._offsets[slot] = self._workspace_bytes
                self._workspace_bytes += self._small[slot]
            elif slot not in outputs:
                self._steps[step][2].append(slot)
        self._steps = [step for step in self._steps if step[0] not in self._offsets]
        self._slots.clear()

    def holds(self) -> bool:
        """False once another kernel would be chosen, as after a change of the settings."""
        for ask, answer in self._answers:  # noqa: SIM110 (a generator is slower)
            if ask() is not answer:
                return False
        return True

    def run(self, args: Sequence[Any]) -> Any:
        bases = [0] * self._slot_count
        tensors: list[Any] = bases.copy()
        for slot in self._inputs:
            tensors[slot] = x = args[slot - 1]
            bases[slot] = x.data_ptr() & -_ALIGNMENT
        if self._offsets:
            workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self.device)
            start = workspace.data_ptr()
            for slot, offset in self._offsets.items():
                bases[slot] = start + offset
        for slot, work, finished in self._steps:
            if slot:
                tensors[slot] = work(tensors)
                bases[slot] = tensors[slot].data_ptr()
            else:
                work(bases)
            for slot in finished:
                tensors[slot] = None
        return self._result(tensors)

    @property
    def multiprocessors(self) -> int:
        device = self._explanation.device if self._explanation else self._ordinal
        return _USUAL_MULTIPROCESSORS if device is None else device_info(device).multiprocessors

    @property
    def arch(self) -> int:
        return (self._explanation and self._explanation.arch) or device_info(self._ordinal).arch

    def require(self, specialised: Variant) -> None:
        """Decline the call unless this variant loads."""
        implementations.require(not self._forced, "a portable candidate is being measured")
        if self._explanation:
            self._loaded[specialised] = implementations.would_try_load(
                specialised, self._explanation
            )
        elif specialised not in self._loaded:  # so that `holds` asks only once
            ordinal = self._ordinal
            self._loaded[specialised] = self._ask(lambda: specialised.try_load(ordinal))
        if not self._loaded[specialised]:
            raise Declined(implementations.why_not_loaded(specialised, self.arch))

    def record(self, use: Mapping[str, Any]) -> None:
        """Have a recording ask for all of an op's kernels that agree with a use (see `Family`)."""
        if not self._explanation:
            record_declared(use, self.arch)

    def choose(self, default: Variant, key: Hashable) -> Variant:
        """What autotuning chose in place of a portable variant, or that variant."""
        if self._forced or self._explanation:
            return self._forced or default
        tuner, ordinal = autotuners[default.kernel], self._ordinal
        return self._ask(lambda: tuner.choose(default, key, ordinal))

    def force(self, candidate: Variant) -> None:
        """Use no specialised kernel, and choose this candidate, so that it can be measured."""
        self._forced = candidate

    def _ask(self, ask: Callable[[], R]) -> R:
        self._answers.append((ask, answer := ask()))
        return answer

    def launch(self, variant: Variant, grid: int, /, **named: Any) -> None:
        """Add a launch, with every argument named. A pointer that goes unused may be None."""
        if self._explanation:
            self._explanation.kernels += [variant] if grid else []
            return
        args = list(in_order(variant.kernel.op, variant.args, (), named))
        for i, (arg, x) in enumerate(zip(variant.args, args, strict=True)):
            if x is None:
                args[i] = Array(torch, self._ordinal, 0, arg.dtype, (0,), (0,))
            elif isinstance(x, Tensor):
                args[i] = self.array(x, x.shape, x.stride())
            elif isinstance(x, Array):
                self._last_use[x.base] = len(self._steps)
        self._steps.append((0, variant.bind(grid, args), []))

    def array(self, x: Tensor, shape: Sizes, steps: Sizes, box: tuple[int, ...] = ()) -> Array:
        """An argument that starts where `x` does. A tensor map's may have a `box` of its own."""
        dtype, size = str(x.dtype).removeprefix("torch."), x.element_size()
        layout = tuple(shape), tuple([step * size for step in steps])
        return Array(torch, self._ordinal, self.address(x), dtype, *layout, self._use(x), box)

    def made_by(
        self, function: Callable[..., Tensor], shape: Sizes, dtype: torch.dtype, *of: Tensor
    ) -> Tensor:
        """The result of `function(*of)` at each call, which must be contiguous and aligned."""
        views = [(self._use(x), x.shape, x.stride(), int(x.storage_offset())) for x in of]
        for slot, *_ in views:
            self._small.pop(slot, None)  # `function` needs a tensor, not just an address

        def work(tensors: Sequence[Tensor]) -> Tensor:
            real = []
            for slot, sizes, steps, offset in views:
                whole = tensors[slot]
                real.append(whole.as_strided(sizes, steps, whole.storage_offset() + offset))
            return function(*real)

        slot, self._slot_count = self._slot_count, self._slot_count + 1
        self._last_use[slot] = len(self._steps)
        self._steps.append((slot, work, []))
        return self._stand_in(slot, torch.empty(tuple(shape), dtype=dtype, device=_META))

    def empty(self, shape: Sizes, dtype: torch.dtype) -> Tensor:
        make = partial(torch.empty, tuple(shape), dtype=dtype, device=self.device)
        if (size := math.prod(shape) * dtype.itemsize) <= _SMALL_BYTES:
            self._small[self._slot_count] = size + -size % _WORKSPACE_ALIGNMENT
        return self.made_by(make, shape, dtype)

    def full(self, shape: Sizes, value: int) -> Tensor:
        make = partial(torch.full, tuple(shape), value, dtype=torch.int32, device=self.device)
        return self.made_by(make, shape, torch.int32)

    def zero(self, x: Tensor) -> Tensor:
        """Fill `x` in place."""
        self.made_by(Tensor.zero_, [0], x.dtype, x)
        return x

    def copy(self, x: Tensor) -> Tensor:
        clone = partial(Tensor.clone, memory_format=torch.contiguous_format)
        return self.made_by(clone, x.shape, x.dtype, x)

    def contiguous(self, x: Tensor) -> Tensor:
        return x if x.is_contiguous() else self.copy(x)

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        try:
            return x.view(shape)
        except RuntimeError:
            return self.copy(x).view(shape)

    def aligned(self, x: Tensor) -> Tensor:
        """`x` itself if its rows are dense and start on 16 bytes, and otherwise a copy."""
        starts = math.gcd(self.address(x), math.gcd(*outer_strides(x)) * x.element_size())
        return x if x.stride(-1) == 1 and starts % _ALIGNMENT == 0 else self.copy(x)

    def address(self, x: Tensor) -> int:
        """Where `x` starts, counted from some multiple of 16."""
        skew = self._slots[x.untyped_storage()._cdata][1]
        return skew + int(x.storage_offset()) * x.element_size()

    def _use(self, x: Tensor) -> int:
        """The slot of `x`, which the next step needs."""
        slot = self._slots[x.untyped_storage()._cdata][0]
        self._last_use[slot] = len(self._steps)
        return slot

    def _stand_in(self, slot: int, x: Tensor, skew: int = 0) -> Tensor:
        self._slots[x.untyped_storage()._cdata] = slot, skew, x
        return x


def planned(
    planner: Callable[[Plan, *Ts], R], check: Callable[[*Ts], None] | None = None, op: str = ""
) -> Callable[[*Ts], R]:
    """A function that runs the plan for its arguments, made with `planner(plan, *args)` if new.

    `check(*args)` runs before planning, so it too may look at nothing but what tells plans apart.
    """
    plans: Memo[Hashable, Plan] = Memo()

    def run(*args: *Ts) -> R:
        facts: list[Any] = []
        for x in args:
            if isinstance(x, Tensor):
                skew = x.data_ptr() % _ALIGNMENT
                facts += x.dtype, x.device, x.shape, x.stride(), skew
            else:
                facts.append(x.hex() if type(x) is float else x)  # which tells 0.0 from -0.0
        plan = plans.get(key := tuple(facts))
        if plan is None or not plan.holds():
            if check:
                check(*args)
            if (plan := Plan(planner, args)).unfilled is not None:
                return cast(R, plan.unfilled)
            with plans.lock():
                plans[key] = plan
                if len(plans) > MAX_PLANS:
                    del plans[next(iter(plans))]
        if (counts := tally.current.get()) is not None:
            counts.update(choice._replace(part=op) for choice in plan.choices)
        result: R = plan.run(args)
        return result

    return run


def optional(**tensors: Tensor | None) -> dict[str, Any]:
    """Each tensor, and the `has_<name>` by which a kernel knows whether it is there."""
    return tensors | {f"has_{name}": int(x is not None) for name, x in tensors.items()}


def outer_strides(x: Tensor) -> list[int]:
    """Every stride but the last. That of an axis of one element means nothing, and becomes 0."""
    return [step if n > 1 else 0 for n, step in zip(x.shape, x.stride()[:-1], strict=False)]


def strides(axes: Sequence[str], **tensors: Tensor) -> dict[str, int]:
    """The tensors' first strides, named as kernels declare them: `q_batch`, `q_head` and so on."""
    return {
        f"{name}_{axis}": step
        for name, x in tensors.items()
        for axis, step in zip(axes, outer_strides(x), strict=False)
    }


def base2_scale(scale: float | None, head_size: int) -> float:
    """From dots to logits, as the attention kernels take it."""
    return (head_size**-0.5 if scale is None else scale) * math.log2(math.e)
