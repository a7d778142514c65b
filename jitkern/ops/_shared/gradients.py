"""Gives ops their backward passes, which are ops too, so that tracers see them."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from jitkern.ops._shared.plan import Plan
from jitkern.ops._shared.registration import is_floating, like_first, register

Function = Callable[..., Any]
R = TypeVar("R")


def differentiable(name: str, forward: Function, backward: Function) -> Function:
    """An op's `train`. `forward(*args)` gives the result, and a sequence of anything to save.

    `backward` takes the result's gradients and then what was saved. It gives a gradient for each
    floating-point tensor among the arguments.
    """

    def refuse(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(f"{name} has no second derivative")

    def run_forward(ctx: Any, *args: Any) -> Any:
        result, saved = forward(*args)
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in saved))
        ctx.others = [None if isinstance(x, Tensor) else x for x in saved]
        ctx.are_floating = [is_floating(x) for x in args]
        return result

    def run_backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        args = *d_results, *(other if x is None else x for x, other in pairs)
        gradients = iter(once(*args) if torch.is_grad_enabled() else backward(*args))
        return tuple([next(gradients) if is_one else None for is_one in ctx.are_floating])

    def applied(forward: Function, backward: Function) -> Function:
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(name, (torch.autograd.Function,), methods)
        return function.apply  # type: ignore[no-any-return]

    once = applied(lambda ctx, *args: tuple(backward(*args)), refuse)
    return applied(run_forward, run_backward)


class Kept(NamedTuple):
    """Tensors that a forward pass fills beside its one output, when gradients are needed."""

    allocate: Callable[..., list[Tensor]]  # from the op's arguments
    saved: Callable[..., Sequence[Tensor]] = lambda *results: results  # from the output and those


def _name_and_parameters(schema: str) -> list[str]:
    """Without the defaults."""
    return re.sub(r"=[^,)]*", "", schema).partition(") ->")[0].split("(")


def register_backward(schema: str, check: Callable[..., None], backward: Function) -> Function:
    """Define `<name>_backward` for an attention op. Its arguments follow a list of tensors.

    Those are the gradients of the op's outputs, and then whatever was saved. `backward` takes a
    `Plan`, that list and the op's arguments, and gives their gradients.
    """
    name, parameters = _name_and_parameters(schema)
    count = parameters.count(",") + 1

    def plan_gradients(plan: Plan, *args: Any) -> list[Tensor]:
        given, args = args[:-count], args[-count:]
        if not given[0].numel():
            return [plan.zero(plan.empty(x.shape, x.dtype)) for x in filter(is_floating, args)]
        return list(backward(plan, given, *args))

    return register(
        f"{name}_backward(Tensor[] given, {parameters}) -> Tensor[]",
        check=lambda *args: check(*args[-count:]),
        allocate=lambda *args: [like_first(x) for x in filter(is_floating, args[-count:])],
        plan=plan_gradients,
    )


def register_attention(
    schema: str,
    *,
    check: Callable[..., None],
    allocate: Callable[..., R],
    plan: Callable[..., R],
    backward: Function,
    kept: Kept | None = None,
) -> Callable[..., R]:
    """`register` and `register_backward`. The outputs are what is saved, unless there is `kept`.

    Then `<name>_forward` is defined too, which gives `plan` those tensors to fill.
    """
    name, parameters = _name_and_parameters(schema)

    def plan_forward(steps: Plan, *args: Any) -> list[Any]:
        assert kept
        tensors = [steps.empty(x.shape, x.dtype) for x in kept.allocate(*args)]
        return [plan(steps, *args, kept=tensors), *tensors]

    def forward(*args: Any) -> tuple[Any, Sequence[Any]]:
        if kept is None:
            outputs: Any = call(*args)
            return outputs, (*outputs, *args)
        results = with_kept(*args)
        return results[0], (*kept.saved(*results), *args)

    if kept:
        with_kept = register(
            f"{name}_forward({parameters}) -> Tensor[]",
            check=check,
            allocate=lambda *args: [allocate(*args), *kept.allocate(*args)],
            plan=plan_forward,
        )
    train = differentiable(name, forward, register_backward(schema, check, backward))
    call = register(schema, check=check, allocate=allocate, plan=plan, train=train, autocasts=True)
    return call


def for_each_head(plan: Plan, k: Tensor, heads: int, axis: int) -> Tensor:
    """Room for the gradient that each of the queries' heads gives K or V."""
    shape = list(k.shape)
    shape[axis] = heads
    return plan.empty(shape, k.dtype)


def sum_groups(plan: Plan, gradient: Tensor, k: Tensor, axis: int) -> Tensor:
    """From `for_each_head`'s shape to that of `k`. torch adds in fp32, and in a fixed order."""
    if gradient.shape == k.shape:
        return gradient
    groups = gradient.unflatten(axis, (k.shape[axis], -1))
    within = axis % k.dim() + 1
    return plan.made_by(lambda x: x.sum(within, dtype=x.dtype), k.shape, k.dtype, groups)
