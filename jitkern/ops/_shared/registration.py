"""Makes an op visible to tracers and autograd, and leaves plain calls a direct path to the kernel.

`torch.library.custom_op` would import Dynamo and Triton at its first call and slow every call.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from jitkern._cuda.torch_state import PLAIN_TENSORS, is_traced
from jitkern.ops._shared.checks import HALF_DTYPES, needs_gradient
from jitkern.ops._shared.plan import planned

R = TypeVar("R")

_LIBRARY = torch.library.Library("jitkern", "FRAGMENT")
_BELOW_AUTOGRAD: Any = torch._C._after_autograd_keyset


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_floating(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def like_first(first: Tensor, *others: object) -> Tensor:
    """The `allocate` of an op whose one output is contiguous, and shaped like its first input."""
    return first.new_empty(first.shape)


@cache
def _is_cuda_next(keys: int) -> bool:
    """Whether nothing lies between autograd and the kernel, for a set of dispatch keys."""
    below = torch._C.DispatchKeySet.from_raw_repr(keys) & _BELOW_AUTOGRAD
    return bool(below.highestPriorityTypeId() == torch._C.DispatchKey.CUDA)


def _autocast(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """In autocast's dtype, unless they share a 16-bit one already."""
    dtypes = {x.dtype for x in args if is_floating(x)}
    if len(dtypes) == 1 and dtypes.pop() in HALF_DTYPES:
        return args
    dtype = torch.get_autocast_dtype("cuda")
    return tuple([x.to(dtype) if is_floating(x) else x for x in args])


def register(
    schema: str,
    *,
    check: Callable[..., None],
    allocate: Callable[..., R],
    plan: Callable[..., R],
    train: Callable[..., R] | None = None,
    autocasts: bool = False,
) -> Callable[..., R]:
    """Define `torch.ops.jitkern.<name>`, and return the function that the public op calls.

    The functions take the op's arguments, `plan` after a `Plan`. `allocate` is the fake kernel: it
    gives the outputs without filling them. `train` takes the op's place when an input needs a
    gradient (see gradients.py). If the first parameter is a list of tensors, they and the returned
    function take its items as their first arguments.
    """
    run, name = planned(plan, check), _LIBRARY.define(schema)
    op: Any = getattr(torch.ops.jitkern, name).default
    parameters = op._schema.arguments
    defaults = tuple(x.default_value for x in parameters)
    takes_list = isinstance(parameters[0].type, torch.ListType)
    # Counted from the end, where a list's length makes no difference.
    tensors = [i - len(parameters) for i, x in enumerate(parameters) if "Tensor" in str(x.type)]
    rest = len(parameters) - 1

    def flat(args: tuple[Any, ...]) -> list[Any]:
        args += defaults[len(args) :]  # the dispatcher leaves out what equals its default
        args = (*args[0], *args[1:]) if takes_list else args
        return [tuple(x) if isinstance(x, list) else x for x in args]

    def refuse_tangents(args: Sequence[Any]) -> None:
        if forward_ad._current_level >= 0 and any(is_floating(x) and has_tangent(x) for x in args):
            raise RuntimeError(f"{name} has no forward-mode derivative, but an input has a tangent")

    def at_autograd(keys: Any, *given: Any) -> Any:
        refuse_tangents(args := flat(given))
        if needs_gradient(*args):
            check(*args)
            if train is None:
                raise RuntimeError(
                    f"{name} has no backward pass, but an input requires a gradient; "
                    "call it under torch.no_grad() or detach the input"
                )
            return train(*args)
        if _is_cuda_next(keys.raw_repr()):
            return run(*args)  # a second trip through the dispatcher would cost as much as this
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & _BELOW_AUTOGRAD, *given)

    _LIBRARY.impl(name, at_autograd, "Autograd", with_keyset=True)
    _LIBRARY.impl(name, lambda *given: run(*flat(given)), "CUDA")
    _LIBRARY.impl(name, lambda *given: allocate(*flat(given)), "Meta")

    def call(*args: Any) -> R:
        if autocasts and torch.is_autocast_enabled("cuda"):
            args = _autocast(args)
        if not is_traced() and forward_ad._current_level < 0:
            is_recorded = torch.is_grad_enabled()
            for i in [*range(len(args) - rest), *tensors[1:]] if takes_list else tensors:
                # The dispatcher resolves subclasses, and views whose memory holds their negation.
                if (x := args[i]) is not None and (
                    type(x) not in PLAIN_TENSORS or x.is_neg() or (is_recorded and x.requires_grad)
                ):
                    break
            else:
                return run(*args)
        check(*args)
        refuse_tangents(args)
        listed = len(args) - rest
        result: R = op(list(args[:listed]), *args[listed:]) if takes_list else op(*args)
        return result

    return call
