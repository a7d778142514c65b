"""Hides a function from `torch.compile` with no graph break, so that it decides at run time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jitkern.ops._shared.registration import like_first

Function = Callable[..., Any]

_LIBRARY = torch.library.Library("jitkern_diffusers", "FRAGMENT")
_excluding: Any = torch._C._SetExcludeDispatchKeyGuard


def opaque(schema: str, fake: Function, is_fixed: bool = True) -> Callable[[Function], Function]:
    """A compiled graph calls the function as one op. Unless `is_fixed`, no CUDA graph holds it."""

    def decorate(function: Function) -> Function:
        name = _LIBRARY.define(schema, tags=() if is_fixed else (torch.Tag.cudagraph_unsafe,))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{_LIBRARY.ns}::{name}", fake, lib=_LIBRARY)
        op = getattr(torch.ops.jitkern_diffusers, name).default
        return lambda *args: op(*args) if torch.compiler.is_compiling() else function(*args)

    return decorate


def opaque_with_gradients(name: str, parameters: str, count: int, function: Function) -> Function:
    """The same for a function of tensors and a last option, with a result like the first tensor.

    The first `count` get gradients. What those need is not known until the function runs, so a
    compiled backward pass runs it again.
    """

    def trained(args: Sequence[Any]) -> list[Tensor]:
        return [x for x in args[:count] if x is not None]

    @opaque(
        f"{name}_backward(Tensor d_out, {parameters}) -> Tensor[]",
        lambda d_out, *args: list(map(like_first, trained(args))),
        is_fixed=False,
    )
    def find_gradients(d_out: Tensor, *args: Any) -> list[Tensor]:
        # Inside an op, the dispatcher has turned autograd off.
        keys = torch._C.DispatchKey.AutogradFunctionality, torch._C.DispatchKey.ADInplaceOrView
        with torch.enable_grad(), _excluding(keys[0], False), _excluding(keys[1], False):
            leaves = [None if x is None else x.detach().requires_grad_() for x in args[:count]]
            found = torch.autograd.grad(function(*leaves, *args[count:]), trained(leaves), d_out)
        return [x.contiguous() for x in found]

    def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:-1])
        ctx.option = inputs[-1]

    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        args = *ctx.saved_tensors, ctx.option
        found = iter(getattr(torch.ops.jitkern_diffusers, f"{name}_backward")(d_out, *args))
        return tuple(
            next(found) if i < count and x is not None else None for i, x in enumerate(args)
        )

    call = opaque(f"{name}({parameters}) -> Tensor", like_first, is_fixed=False)(function)
    torch.library.register_autograd(
        f"{_LIBRARY.ns}::{name}", backward, setup_context=save, lib=_LIBRARY
    )
    return call
