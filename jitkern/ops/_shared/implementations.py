"""An op takes the first of its ranked implementations that does not decline the call.

An implementation is a function. It starts with a `require` for each thing that it needs, before it
plans or launches anything, and those give the reasons that `explain` shows.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar, TypeVarTuple

import torch
from torch import Tensor

from jitkern._base.memo import Memo
from jitkern._base.settings import current_settings, forces_portable, log
from jitkern._declare.variant import Variant
from jitkern._model.arch import arch_name
from jitkern.ops._shared import tally

R = TypeVar("R")
Ts = TypeVarTuple("Ts")

_logged: Memo[tuple[str, str], None] = Memo()


class Declined(Exception):
    """Why an implementation does not apply. It names no sizes, so that there are few to log."""


@dataclass
class Explanation:
    """What `explain` found. Print it, or read its fields."""

    function: str
    arch: int | None
    device: torch.device | None  # None for an arch that was only named
    implementation: str = ""
    rejected: dict[str, str] = field(default_factory=dict)  # the reason for each of higher rank
    kernels: list[Variant] = field(default_factory=list)  # in the order of their launches
    backward: "Explanation | None" = None

    def __str__(self) -> str:
        where = f" on {arch_name(self.arch)}" if self.arch else ""
        lines = [f"{self.function}{where} takes {self.implementation}"]
        lines += (f"  not {name}: {reason}" for name, reason in self.rejected.items())
        for kernel in dict.fromkeys(variant.kernel for variant in self.kernels):
            lines.append(f"  launches {kernel.function.split('::')[-1]} ({kernel.source.name})")
        return "\n".join([*lines, str(self.backward)] if self.backward else lines)


# While one is being filled in, meta tensors pass for the GPU's, and nothing is launched on them.
explaining: ContextVar[Explanation | None] = ContextVar("explaining", default=None)


def explanation_for(x: Tensor) -> Explanation | None:
    return explaining.get() if x.is_meta else None


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def first_applicable(ranked: Mapping[str, Callable[[*Ts], R]], *args: *Ts, op: str = "") -> R:
    rejected = {}
    for name, implementation in ranked.items():
        try:
            result = implementation(*args)
        except Declined as reason:
            rejected[name] = str(reason)
        else:
            note_choice(name, rejected, op)
            return result
    reasons = "; ".join(f"{name}: {reason}" for name, reason in rejected.items())
    raise ValueError(f"no implementation takes this call ({reasons})")


def note_choice(name: str, rejected: dict[str, str], op: str = "") -> None:
    """Tell `explain` or a tally. With `op`, the log hears of a call that is left to torch."""
    if torch.compiler.is_compiling():  # where only a tally does not break the graph
        tally.count(op, name, tuple(rejected.items()))
        return
    if explanation := explaining.get():
        explanation.implementation, explanation.rejected = name, rejected
        return
    tally.count(op, name, tuple(rejected.items()))
    if op and name == "torch":
        reasons = "; ".join(rejected.values())
        _logged.once((op, reasons), lambda: _log_left(op, reasons))


def _log_left(op: str, reasons: str) -> None:
    current_settings()  # applies JITKERN_LOG, which no look-up may have done yet
    log.debug("%s leaves the work to PyTorch: %s", op, reasons)


def would_load(variant: Variant, explanation: Explanation) -> bool:
    """`Variant.loads`, for `explain`. An arch that was only named compiles nothing."""
    if explanation.device is not None:
        return variant.loads(explanation.device.index)
    # A strict miss is an error, and so no reason to take another implementation.
    arch, is_strict = explanation.arch or 0, current_settings().strict
    return arch in variant.kernel.archs and (is_strict or variant.is_available(arch))


def would_try_load(variant: Variant, explanation: Explanation) -> bool:
    return not forces_portable() and would_load(variant, explanation)


def why_not_loaded(variant: Variant, arch: int | None) -> str:
    """Why `try_load` was false."""
    if arch is None or arch not in variant.kernel.archs:
        return f"it runs only on {variant.kernel.arch_text()}"
    if forces_portable():
        return "the portable setting is on"
    if explaining.get() and not variant.is_available(arch):  # which may ask the shared tier
        return f"{variant.kernel.source.name} is not cached, and its compiler is missing"
    return f"{variant.kernel.source.name} failed to build or load, as a warning has said"
