"""Gives ops their backward passes, which are ops too, so that tracers see them."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from jitkern.ops._shared.plan import Plan
from jitkern.ops._shared.registration import A, P, R, is_floating, like_first, register

Function = Callable[..., Any]
# From a plan, the outputs' gradients followed by what was saved, and the op's arguments.
BackwardPlanner = Callable[[Plan, Sequence[Tensor], A], list[Tensor]]


def differentiable(
    name: str,
    forward: Callable[[A], tuple[R, Sequence[Tensor], Sequence[Any]]],
    backward: Callable[..., list[Tensor]],
) -> Callable[[A], R]:
    """An op's `train`. `forward` gives the result, tensors to save, and other arguments to save.

    `backward` takes a list of the result's gradients and those tensors, and then the others. It
    gives a gradient for each floating-point tensor among the op's arguments.
    """

    def refuse(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(f"{name} has no second derivative")

    def run_forward(ctx: Any, args: A, *flat: Any) -> R:
        result, tensors, others = forward(args)
        ctx.save_for_backward(*tensors, *(x if isinstance(x, Tensor) else None for x in others))
        ctx.others = [None if isinstance(x, Tensor) else x for x in others]
        ctx.are_floating = [False, *map(is_floating, flat)]
        return result

    def run_backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        given = [*d_results, *ctx.saved_tensors]
        count = len(given) - len(ctx.others)
        pairs = zip(given[count:], ctx.others, strict=True)
        args = given[:count], *(other if x is None else x for x, other in pairs)
        found = iter(once(args, *given) if torch.is_grad_enabled() else backward(*args))
        return tuple([next(found) if is_one else None for is_one in ctx.are_floating])

    def applied(forward: Function, backward: Function) -> Function:
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(name, (torch.autograd.Function,), methods)
        return function.apply  # type: ignore[no-any-return]

    # Autograd sees only the tensors that are arguments of their own, so each is given twice.
    once = applied(lambda ctx, args, *_: tuple(backward(*args)), refuse)
    apply = applied(run_forward, run_backward)

    def train(args: A) -> Any:
        first = args[:1] if isinstance(args[0], Tensor) else args[0]
        return apply(args, *first, *args[1:])

    return train


class Kept(NamedTuple, Generic[A]):
    """Tensors that a forward pass fills beside its one output, when gradients are needed."""

    allocate: Callable[[A], list[Tensor]]
    plan: Callable[[Plan, A, Sequence[Tensor]], Tensor]  # which fills them
    saved: Callable[..., Sequence[Tensor]] = lambda *results: results  # from the output and those


def register_backward(
    name: str, arguments: Callable[..., A], check: Callable[[A], None], backward: BackwardPlanner[A]
) -> Callable[..., list[Tensor]]:
    """Define `<name>_backward` for an attention op. The op's arguments follow a list of tensors."""

    def plan_gradients(plan: Plan, both: tuple[Any, ...]) -> list[Tensor]:
        given, args = both[0], arguments(*both[1:])
        if not given[0].numel():
            return [plan.zero(plan.empty(x.shape, x.dtype)) for x in filter(is_floating, args)]
        return backward(plan, given, args)

    define: Function = NamedTuple
    return register(
        f"{name}_backward",
        define("Arguments", [("given", list[Tensor]), *arguments.__annotations__.items()]),
        check=lambda both: check(arguments(*both[1:])),
        allocate=lambda both: [like_first(x) for x in filter(is_floating, both)],
        plan=plan_gradients,
    )


def register_attention(
    name: str,
    arguments: Callable[P, A],
    check: Callable[[A], None],
    allocate: Callable[[A], R],
    plan: Callable[[Plan, A], R],
    backward: BackwardPlanner[A],
    kept: Kept[A] | None = None,
) -> Callable[P, R]:
    """`register` and `register_backward`. The outputs are what is saved, unless there is `kept`.

    Then `<name>_forward` is defined too, which returns those tensors after the output.
    """

    def plan_forward(steps: Plan, args: A) -> list[Tensor]:
        assert kept
        tensors = [steps.empty(x.shape, x.dtype) for x in kept.allocate(args)]
        return [kept.plan(steps, args, tensors), *tensors]

    def allocate_forward(args: A) -> list[Any]:
        assert kept
        return [allocate(args), *kept.allocate(args)]

    def forward(args: A) -> tuple[Any, Sequence[Tensor], A]:
        results = for_training(*args)
        return (results[0], kept.saved(*results), args) if kept else (results, results, args)

    train = differentiable(name, forward, register_backward(name, arguments, check, backward))
    call = register(name, arguments, check, allocate, plan, train, autocasts=True)
    for_training: Function = call
    if kept:
        for_training = register(f"{name}_forward", arguments, check, allocate_forward, plan_forward)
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
