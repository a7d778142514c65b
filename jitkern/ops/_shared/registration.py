"""Makes an op visible to tracers, and leaves plain eager calls a direct path to the kernel.

`torch.library.custom_op` would import Dynamo and Triton at its first call and slow every call.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

R = TypeVar("R")

_LIBRARY = torch.library.Library("jitkern", "FRAGMENT")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_traced() -> bool:
    """Whether a compiler, a fake mode or another tracer is watching the calls."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()  # type: ignore[attr-defined,unused-ignore]
    )


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def like_first(first: torch.Tensor, *others: object) -> torch.Tensor:
    """The `allocate` of an op whose one output is contiguous, and shaped like its first input."""
    return first.new_empty(first.shape)


def register(
    schema: str, *, check: Callable[..., None], allocate: Callable[..., R], run: Callable[..., R]
) -> Callable[..., R]:
    """Define `torch.ops.jitkern.<name>`, and return the function that the public op calls.

    All three take the op's arguments. `allocate` gives the outputs without filling them, and so
    serves as the fake kernel too.
    """

    def checked(*args: Any) -> R:
        check(*args)
        refuse_tangents(args)
        return run(*args)

    def refuse_tangents(args: Sequence[Any]) -> None:
        if any(isinstance(x, torch.Tensor) and has_tangent(x) for x in args):
            raise RuntimeError(f"{name} has no forward-mode derivative, but an input has a tangent")

    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, checked, "CUDA")
    _LIBRARY.impl(name, allocate, "Meta")
    op: Callable[..., R] = getattr(torch.ops.jitkern, name).default
    parameters = schema.partition("(")[2].partition(")")[0].split(", ")
    tensors = [i for i, parameter in enumerate(parameters) if parameter.startswith("Tensor")]

    def call(*args: Any) -> R:
        check(*args)
        if forward_ad._current_level >= 0:
            refuse_tangents(args)
        if type(args[0]) not in _PLAIN or is_traced():
            return op(*args)
        for i in tensors:
            # Its memory holds the opposite of its values, which the dispatcher makes real.
            if args[i] is not None and args[i].is_neg():
                return op(*args)
        return run(*args)

    return call
