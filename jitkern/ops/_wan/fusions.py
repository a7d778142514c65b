"""The ops behind `enable_wan_fusions`, on `[B, tokens, channels]`. Ask `refuse` first."""

from typing import NamedTuple

import torch
from torch import Tensor

from jitkern._builtin import wan as kernels
from jitkern._cuda.torch_state import PLAIN_TENSORS
from jitkern.ops._shared import checks
from jitkern.ops._shared.checks import HALF_DTYPES, MAX_COUNT, check_gpu_inputs
from jitkern.ops._shared.plan import Plan, optional, strides
from jitkern.ops._shared.registration import allocate_like_first, like_first, register


def refuse(x: Tensor) -> str:
    """Why the kernels do not take these activations, if so."""
    is_plain = type(x) in PLAIN_TENSORS or torch.compiler.is_compiling()
    if not (is_plain and checks.on_gpu(x) and x.dim() == 3):
        return "it takes plain tensors on a CUDA device"
    if x.dtype not in HALF_DTYPES:
        return "it takes bfloat16 or float16"
    batch, tokens, width = x.shape
    if width % 8 or width > kernels.WIDTHS[-1] or not 0 < batch * tokens <= MAX_COUNT:
        return "it takes up to 8,192 channels in multiples of 8, and 1 to 2**31 - 1 tokens"
    return "grad mode is on" if torch.is_grad_enabled() else ""


class _ResidualNorm(NamedTuple):
    x: Tensor
    branch: Tensor | None
    gate: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    eps: float
    # In 16 bits, and added to those three. A modulation for each token is so never stored in fp32.
    more_gate: Tensor | None = None
    more_scale: Tensor | None = None
    more_shift: Tensor | None = None


class _NormRope(NamedTuple):
    x: Tensor
    weight: Tensor
    cos: Tensor
    sin: Tensor
    eps: float


def _check(args: _ResidualNorm | _NormRope) -> None:
    check_gpu_inputs(kernels.OP, *(x for x in args if isinstance(x, Tensor)))


def _width(x: Tensor) -> int:
    return next(width for width in kernels.WIDTHS if width >= x.shape[-1])


def _allocate(args: _ResidualNorm) -> tuple[Tensor, Tensor]:
    """The sum in fp32, which is empty unless there are a branch and a norm, and the last result."""
    x, branch = args.x, args.branch
    shape = [0] if branch is None or args.scale is None else x.shape
    return x.new_empty(shape, dtype=torch.float32), like_first(x if branch is None else branch)


def _plan_residual_norm(plan: Plan, args: _ResidualNorm) -> tuple[Tensor, Tensor]:
    shape, is_wide = args.x.shape, args.x.dtype == torch.float32
    given = {name: one for name, one in args._asdict().items() if name != "eps"}
    named = {n: None if x is None else plan.aligned(x.expand(shape)) for n, x in given.items()}
    total, out = (plan.empty(one.shape, one.dtype) for one in _allocate(args))
    x, maybe = named["x"], ("branch", "gate", "scale", "more_gate", "more_scale")
    plan.launch(
        kernels.RESIDUAL_NORM.variant(out.dtype, _width(out)),
        shape[0] * shape[1],
        x=None if is_wide else x,
        **optional(wide_x=x if is_wide else None, **{name: named[name] for name in maybe}),
        **strides(kernels.AXES, **{n: out if one is None else one for n, one in named.items()}),
        shift=named["shift"],
        more_shift=named["more_shift"],
        wide_total=total,
        out=out,
        tokens=shape[1],
        width=shape[2],
        eps=args.eps,
    )
    return total, out


def _plan_norm_rope(plan: Plan, args: _NormRope) -> Tensor:
    x, weight, cos, sin, eps = args
    (batch, tokens, width), dim = x.shape, cos.shape[-1]
    x, cos, sin = map(plan.aligned, (x, cos.expand(tokens, dim), sin.expand(tokens, dim)))
    plan.launch(
        kernels.NORM_ROPE.variant(x.dtype, _width(x), DIM=dim),
        batch * tokens,
        x=x,
        weight=plan.aligned(weight.expand(width)),
        cos=cos,
        sin=sin,
        out=(out := plan.empty(x.shape, x.dtype)),
        tokens=tokens,
        heads=width // dim,
        eps=eps,
        **strides(kernels.AXES, x=x),
        **strides(["token"], cos=cos, sin=sin),
    )
    return out


residual_norm = register("wan_residual_norm", _ResidualNorm, _check, _allocate, _plan_residual_norm)
norm_rope = register("wan_norm_rope", _NormRope, _check, allocate_like_first, _plan_norm_rope)
