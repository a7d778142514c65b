"""Makes an op visible to tracers and autograd, and leaves plain calls a direct path to the kernel.

`torch.library.custom_op` would import Dynamo and Triton at its first call and slow every call.
"""

from collections.abc import Callable, Sequence
from functools import cache
from types import NoneType
from typing import Any, ParamSpec, TypeVar, cast, get_args, get_origin

import torch
from torch import Tensor
from torch.autograd import forward_ad

from jitkern._cuda.torch_state import PLAIN_TENSORS, is_traced
from jitkern.ops._shared.checks import HALF_DTYPES, needs_gradient
from jitkern.ops._shared.plan import Plan, planned

P = ParamSpec("P")
A = TypeVar("A", bound=tuple[Any, ...])  # an op's arguments
R = TypeVar("R")

_LIBRARY = torch.library.Library("jitkern", "FRAGMENT")
_BELOW_AUTOGRAD: Any = torch._C._after_autograd_keyset
_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_floating(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def like_first(first: Tensor, *others: object) -> Tensor:
    """A contiguous tensor shaped like the first."""
    return first.new_empty(first.shape)


def allocate_like_first(args: Sequence[Any]) -> Tensor:
    return like_first(args[0])


def _schema_type(kind: Any) -> str:
    if kind in _SCHEMA_TYPES:
        return _SCHEMA_TYPES[kind]
    return _schema_type(get_args(kind)[0]) + ("?" if NoneType in get_args(kind) else "[]")


def _derived_schema(name: str, arguments: Any, result: Any) -> str:
    defaults = {field: f"={value!r}" for field, value in arguments._field_defaults.items()}
    fields = arguments.__annotations__.items()
    listed = ", ".join(f"{_schema_type(kind)} {x}{defaults.get(x, '')}" for x, kind in fields)
    results = get_args(result) if get_origin(result) is tuple else [result]
    return f"{name}({listed}) -> ({', '.join(map(_schema_type, results))})"


@cache
def _is_cuda_next(keys: int) -> bool:
    """Whether nothing lies between autograd and the kernel, for a set of dispatch keys."""
    below = torch._C.DispatchKeySet.from_raw_repr(keys) & _BELOW_AUTOGRAD
    return bool(below.highestPriorityTypeId() == torch._C.DispatchKey.CUDA)


def autocast(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """In autocast's dtype, unless they share a 16-bit one already."""
    dtypes = {x.dtype for x in args if is_floating(x)}
    if len(dtypes) == 1 and dtypes.pop() in HALF_DTYPES:
        return args
    dtype = torch.get_autocast_dtype("cuda")
    return tuple([x.to(dtype) if is_floating(x) else x for x in args])


def register(
    name: str,
    arguments: Callable[P, A],
    check: Callable[[A], None],
    allocate: Callable[[A], R],
    plan: Callable[[Plan, A], R],
    train: Callable[[A], R] | None = None,
    autocasts: bool = False,
) -> Callable[P, R]:
    """Define `torch.ops.jitkern.<name>`, and return the function that the public op calls.

    `arguments` is a `NamedTuple`, of which only the first field may be a list of tensors. Its
    fields and the return type of `plan` make the schema. `allocate` is the fake kernel: it gives
    the outputs without filling them. `train` takes the op's place when an input needs a gradient
    (see gradients.py). The returned function takes every field, by position: building the tuple
    would slow a call that has a plan.
    """
    _LIBRARY.define(_derived_schema(name, arguments, plan.__annotations__["return"]))
    op: Any = getattr(torch.ops.jitkern, name).default
    make: Callable[..., A] = arguments
    defaults = tuple(parameter.default_value for parameter in op._schema.arguments)
    kinds = [str(parameter.type) for parameter in op._schema.arguments]
    takes_list, rest = kinds[0] == "List[Tensor]", len(kinds) - 1
    # Counted from the end, where a list's length makes no difference.
    tensors = [i - len(kinds) for i, kind in enumerate(kinds) if "Tensor" in kind]

    def typed(flat: Sequence[Any]) -> A:
        listed = len(flat) - rest
        return make(flat[:listed], *flat[listed:]) if takes_list else make(*flat)

    def flatten(given: tuple[Any, ...]) -> list[Any]:
        given += defaults[len(given) :]  # the dispatcher leaves out what equals its default
        given = (*given[0], *given[1:]) if takes_list else given
        return [tuple(x) if isinstance(x, list) else x for x in given]

    run = planned(
        lambda steps, *flat: plan(steps, typed(flat)), lambda *flat: check(typed(flat)), name
    )

    def refuse_tangents(args: Sequence[Any]) -> None:
        if forward_ad._current_level >= 0 and any(is_floating(x) and has_tangent(x) for x in args):
            raise RuntimeError(f"{name} has no forward-mode derivative, but an input has a tangent")

    def at_autograd(keys: Any, *given: Any) -> Any:
        refuse_tangents(flat := flatten(given))
        if needs_gradient(*flat):
            check(args := typed(flat))
            if train is None:
                raise RuntimeError(
                    f"{name} has no backward pass, but an input requires a gradient; "
                    "call it under torch.no_grad() or detach the input"
                )
            return train(args)
        if _is_cuda_next(keys.raw_repr()):
            return run(*flat)  # a second trip through the dispatcher would cost as much as this
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & _BELOW_AUTOGRAD, *given)

    _LIBRARY.impl(name, at_autograd, "Autograd", with_keyset=True)
    _LIBRARY.impl(name, lambda *given: run(*flatten(given)), "CUDA")
    _LIBRARY.impl(name, lambda *given: allocate(typed(flatten(given))), "Meta")

    def call(*args: Any) -> R:
        if autocasts and torch.is_autocast_enabled("cuda"):
            args = autocast(args)
        flat = (*args[0], *args[1:]) if takes_list else args
        if not is_traced() and forward_ad._current_level < 0:
            is_recorded = torch.is_grad_enabled()
            for i in [*range(len(args[0])), *tensors[1:]] if takes_list else tensors:
                # The dispatcher resolves subclasses, and views whose memory holds their negation.
                if (x := flat[i]) is not None and (
                    type(x) not in PLAIN_TENSORS or x.is_neg() or (is_recorded and x.requires_grad)
                ):
                    break
            else:
                return run(*flat)
        check(make(*args))
        refuse_tangents(flat)
        result: R = op(*args)
        return result

    return cast(Callable[P, R], call)
