"""Makes an op visible to tracers, and leaves plain eager calls a direct path to the kernel.

`torch.library.custom_op` would import Dynamo and Triton at its first call and slow every call.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from jitkern._cuda.torch_state import PLAIN_TENSORS, is_traced
from jitkern.ops._shared.plan import planned

R = TypeVar("R")

_LIBRARY = torch.library.Library("jitkern", "FRAGMENT")


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def like_first(first: torch.Tensor, *others: object) -> torch.Tensor:
    """The `allocate` of an op whose one output is contiguous, and shaped like its first input."""
    return first.new_empty(first.shape)


def register(
    schema: str, *, check: Callable[..., None], allocate: Callable[..., R], plan: Callable[..., R]
) -> Callable[..., R]:
    """Define `torch.ops.jitkern.<name>`, and return the function that the public op calls.

    All three take the op's arguments, `plan` after a `Plan`. `allocate` is the fake kernel: it
    gives the outputs without filling them. If the op's one parameter is a list of tensors, they and
    the function take its items as their arguments.
    """
    run = planned(plan, check)

    def refuse_tangents(args: Sequence[Any]) -> None:
        if any(isinstance(x, torch.Tensor) and has_tangent(x) for x in args):
            raise RuntimeError(f"{name} has no forward-mode derivative, but an input has a tangent")

    def dispatched(*args: Any) -> R:
        refuse_tangents(args)
        args += defaults[len(args) :]  # the dispatcher leaves out what equals its default
        return run(*(tuple(x) if isinstance(x, list) else x for x in args))

    parameters = schema.partition("(")[2].partition(")")[0].split(", ")
    takes_list = parameters[0].startswith("Tensor[]")
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, (lambda items: dispatched(*items)) if takes_list else dispatched, "CUDA")
    _LIBRARY.impl(name, (lambda items: allocate(*items)) if takes_list else allocate, "Meta")
    op: Callable[..., R] = getattr(torch.ops.jitkern, name).default
    defaults = tuple(x.default_value for x in torch._C.parse_schema(schema).arguments)
    tensors = [i for i, parameter in enumerate(parameters) if parameter.startswith("Tensor")]

    def call(*args: Any) -> R:
        if not is_traced() and forward_ad._current_level < 0:
            for i in range(len(args)) if takes_list else tensors:
                # The dispatcher resolves subclasses, and views whose memory holds their negation.
                if (x := args[i]) is not None and (type(x) not in PLAIN_TENSORS or x.is_neg()):
                    break
            else:
                return run(*args)
        check(*args)
        refuse_tangents(args)
        return op(list(args)) if takes_list else op(*args)

    return call
