"""Residual sums in one pass, alone or followed by RMS norm and modulation."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from jitkern._builtin.common import ceil_div
from jitkern._builtin.ltx2 import ADD3_ROWS, NORM_ROWS, RESIDUAL_ADD3, RESIDUAL_NORM, WIDTH
from jitkern.ops._shared.implementations import require
from jitkern.ops._shared.plan import Plan, planned, strides
from jitkern.ops.ltx2._guards import fusion, require_known_norm, require_usable
from jitkern.ops.ltx2._self_check import Comparisons, Samples, require_exact

SAMPLE_ROWS = 10_007

_VECTOR = 8  # elements in 16 bytes


@fusion
def try_residual_rms_norm_modulate_exact(
    x: Tensor,
    residual_a: Tensor,
    residual_b: Tensor | None,
    norm_weight: Tensor,
    scale: Tensor,
    shift: Tensor,
    eps: float,
) -> Tensor:
    """`rms_norm(x + residual_a + residual_b) * (1 + scale) + shift`, or None to run eager.

    `x` is `[B, ..., 256]`, and `scale` and `shift` hold 256 values for each batch entry.
    """
    terms = (x, residual_a) if residual_b is None else (x, residual_a, residual_b)
    require_usable(RESIDUAL_NORM, *terms, norm_weight, scale, shift)
    require(x.dim() >= 2 and x.shape[-1] == WIDTH, "x is not [B, ..., 256]")
    _require_one_shape(terms)
    require(norm_weight.shape == (WIDTH,), "norm_weight is not [256]")
    require(
        scale.numel() == shift.numel() == x.shape[0] * WIDTH,
        "scale and shift do not hold 256 values for each batch entry",
    )
    require_known_norm(eps, norm_weight)
    require(not any(map(_may_be_channels_last, terms)), "a term is laid out channels-last")
    require_exact(x.device, _compare_norm, len(terms), eps)
    return _norm(eps, norm_weight, scale, shift, *terms)


@fusion
def try_residual_add3_exact(
    x: Tensor, residual_a: Tensor, residual_b: Tensor, residual_c: Tensor
) -> Tensor:
    """`x + residual_a + residual_b + residual_c`, all of one shape, or None to run eager."""
    terms = x, residual_a, residual_b, residual_c
    require_usable(RESIDUAL_ADD3, *terms)
    _require_one_shape(terms)
    require_exact(x.device, _compare_add3)
    return _add3(*terms)


def _require_one_shape(terms: Sequence[Tensor]) -> None:
    require(all(x.shape == terms[0].shape for x in terms), "a residual has another shape than x")


def _may_be_channels_last(x: Tensor) -> bool:
    """Whether eager's sum may be channels-last, for which `F.rms_norm` adds in another order."""
    return x.dim() in (4, 5) and 0 < x.stride(1) <= x.stride(-1) and not x.is_contiguous()


@planned
def _norm(
    plan: Plan, eps: float, weight: Tensor, scale: Tensor, shift: Tensor, *terms: Tensor
) -> Tensor:
    out, batch = plan.empty(terms[0].shape, terms[0].dtype), len(terms[0])
    x, a, *b = (plan.aligned(plan.reshape(term, batch, -1, WIDTH)) for term in terms)
    scale, shift = (plan.aligned(plan.reshape(row, batch, WIDTH)) for row in (scale, shift))
    views = {"x": x, "a": a, "b": b[0] if b else a, "scale": scale, "shift": shift}
    plan.launch(
        RESIDUAL_NORM.variant(),
        batch * ceil_div(x.shape[1], NORM_ROWS),
        weight=plan.aligned(weight),
        out=out,
        eps=eps,
        **{"has_b": len(b), "rows": x.shape[1], **views, **strides(("batch", "row"), **views)},
    )
    return out


@planned
def _add3(plan: Plan, *terms: Tensor) -> Tensor:
    out = plan.empty(terms[0].shape, terms[0].dtype)
    is_flat = (
        all(term.is_contiguous() for term in terms) or out.shape[-1] % _VECTOR or out.dim() < 2
    )
    width, shape = (WIDTH, [-1]) if is_flat else (out.shape[-1], [-1, out.shape[-1]])
    views = {n: plan.aligned(plan.reshape(x, *shape)) for n, x in zip("xabc", terms, strict=True)}
    steps = {f"{name}_row": width for name in views} | strides(["row"], **views)
    count, leftover = out.numel(), out.numel() % _VECTOR
    plan.launch(
        RESIDUAL_ADD3.variant(),
        ceil_div(count, width * ADD3_ROWS) * ceil_div(width, WIDTH),
        out=out,
        whole=count - leftover,
        leftover=leftover,
        width=width,
        **(views | steps),
    )
    return out


def _compare_norm(samples: Samples, count: int, eps: float) -> Comparisons:
    terms = [samples.activations(3, SAMPLE_ROWS, WIDTH) for _ in range(count)]
    weight, (scale, shift) = samples.normal(WIDTH), samples.normal(2, 3, 1, WIDTH)
    normed = F.rms_norm(sum(terms[1:], terms[0]), (WIDTH,), weight, eps)
    yield (
        f"the norm of a sum of {count} terms with eps {eps}",
        _norm(eps, weight, scale, shift, *terms),
        normed * (1 + scale) + shift,
    )


def _compare_add3(samples: Samples) -> Comparisons:
    x, a, b, c = terms = [samples.activations(SAMPLE_ROWS, 77) for _ in range(4)]
    yield "the sum of three residuals", _add3(*terms), x + a + b + c
