"""Joins results of attention over disjoint keys."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitkern._builtin.common import ceil_div
from jitkern._builtin.neighborhood import MERGE, MERGE_CHUNKS, MERGE_PARTS
from jitkern._builtin.neighborhood_backward import MERGE_BACKWARD, MERGE_ROWS
from jitkern.ops._shared.checks import HALF_DTYPES, check_alike, check_gpu_inputs, check_tensor
from jitkern.ops._shared.gradients import differentiable
from jitkern.ops._shared.plan import Plan, optional
from jitkern.ops._shared.registration import like_first, register

_OP = "merge_attentions"
_CHUNK = 8  # channels


def merge_attentions(
    outputs: Sequence[Tensor],
    lse_tensors: Sequence[Tensor],
    torch_compile: bool = True,
    use_autograd_fix: bool = True,
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of attention over all the keys, from those over parts of them.

    Outputs are `[B, S, heads, D]`, and their log-sum-exps fp32 `[B, S, heads]`. A part whose
    log-sum-exp is -inf adds nothing. The last two parameters are NATTEN's, and have no effect.
    """
    if not 2 <= len(outputs) == len(lse_tensors):
        raise ValueError(
            f"{_OP} takes two or more outputs and as many lse_tensors, "
            f"not {len(outputs)} and {len(lse_tensors)}"
        )
    return _merge([x for part in zip(outputs, lse_tensors, strict=True) for x in part])


class _Arguments(NamedTuple):
    parts: Sequence[Tensor]  # each output, followed by its lse


def _check(args: _Arguments) -> None:
    parts = args.parts
    outputs, lse_tensors = parts[::2], parts[1::2]
    # The tokens may lie on several axes, as na2d and na3d leave them.
    rows = ("batch", *["tokens"] * max(getattr(parts[0], "ndim", 0) - 3, 1), "heads")
    for out, lse in zip(outputs, lse_tensors, strict=True):
        check_tensor(_OP, "each output", out, (*rows, "dim"), (*HALF_DTYPES, torch.float32))
        check_tensor(_OP, "each lse", lse, rows, (torch.float32,))
        if lse.shape != out.shape[:-1]:
            raise ValueError(
                f"{_OP}: the lse of an output {list(out.shape)} must be {list(out.shape[:-1])}, "
                f"not {list(lse.shape)}"
            )
    check_gpu_inputs(_OP, *parts)
    check_alike(_OP, "the outputs", *outputs)
    if (dim := parts[0].shape[-1]) % _CHUNK or dim == 0:
        raise ValueError(f"{_OP} takes a head size that is a multiple of {_CHUNK}, not {dim}")


def _allocate(args: _Arguments) -> tuple[Tensor, Tensor]:
    return like_first(args.parts[0]), like_first(args.parts[1])


def _plan(plan: Plan, call: _Arguments) -> tuple[Tensor, Tensor]:
    shape, dtype = call.parts[0].shape, call.parts[0].dtype
    parts = list(zip(call.parts[::2], call.parts[1::2], strict=True))
    chunks = shape.numel() // _CHUNK
    args: dict[str, Any] = {"earlier_lse": None, **optional(earlier=None)}
    while True:
        taken, parts = parts[:MERGE_PARTS], parts[MERGE_PARTS:]
        for i in range(MERGE_PARTS):
            args[f"part{i}"] = args[f"lse{i}"] = None
        for i, (part, part_lse) in enumerate(taken):
            args[f"part{i}"] = plan.aligned(plan.contiguous(part))
            args[f"lse{i}"] = plan.contiguous(part_lse)
        # Between launches the sums stay in fp32.
        out = plan.empty(shape, torch.float32 if parts else dtype)
        lse = plan.empty(shape[:-1], torch.float32)
        args |= {"out": None, "wide_out": out} if parts else {"out": out, "wide_out": None}
        args["is_last"] = int(not parts)
        args |= {"parts": len(taken), "chunks": chunks, "chunks_per_row": shape[-1] // _CHUNK}
        plan.launch(MERGE.variant(dtype), ceil_div(chunks, MERGE_CHUNKS), lse=lse, **args)
        if not parts:
            return out, lse
        args |= {"earlier_lse": lse, **optional(earlier=out)}


def _plan_backward(plan: Plan, args: _Arguments) -> list[Tensor]:
    tensors = args.parts  # the merged pair's gradients and that pair come first
    d_out, d_lse, out, lse, *parts = (plan.aligned(plan.contiguous(x).view(-1)) for x in tensors)
    gradients = [plan.empty(x.shape, x.dtype) for x in tensors[4:]]
    # Not from the merged lse, whose rounding would show in them if it is large.
    weights = plan.made_by(_softmax, (len(parts) // 2, len(lse)), torch.float32, *parts[1::2])
    for i in range(0, len(parts), 2):
        plan.launch(
            MERGE_BACKWARD.variant(out.dtype),
            ceil_div(lse.numel(), MERGE_ROWS),
            d_part=gradients[i],
            d_part_lse=gradients[i + 1],
            part=parts[i],
            part_lse=parts[i + 1],
            d_out=d_out,
            d_lse=d_lse,
            out=out,
            weights=weights[i // 2],
            rows=lse.numel(),
            dim=tensors[0].shape[-1],
        )
    return gradients


def _softmax(*lse_tensors: Tensor) -> Tensor:
    return torch.stack(lse_tensors).softmax(0)


def _forward(args: _Arguments) -> tuple[tuple[Tensor, Tensor], Sequence[Tensor], tuple[()]]:
    return (merged := _merge(args.parts)), (*merged, *args.parts), ()


def _allocate_gradients(args: _Arguments) -> list[Tensor]:
    return [like_first(x) for x in args.parts[4:]]


_backward = register(f"{_OP}_backward", _Arguments, _check, _allocate_gradients, _plan_backward)
_train = differentiable(_OP, _forward, _backward)
_merge = register(_OP, _Arguments, _check, _allocate, _plan, _train)
