"""Variable-length pack and scatter: between a padded batch and its kept rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitkern._builtin.common import ceil_div
from jitkern._builtin.varlen import DTYPES, PACK, PACK_BLOCK, SCATTER, SCATTER_BLOCK, SUM_ROWS
from jitkern.ops._shared import checks
from jitkern.ops._shared.checks import BSHD
from jitkern.ops._shared.gradients import differentiable
from jitkern.ops._shared.plan import Plan
from jitkern.ops._shared.registration import register

# Row numbers, and places inside a row, are 32-bit in the kernels.
MAX_ROWS = 2**31 - 1
MAX_ROW_ELEMENTS = 2**30

_DTYPES = tuple(getattr(torch, name) for name in DTYPES)
_INDEX_DTYPES = (torch.int32, torch.int64)

Three = tuple[Tensor, Tensor, Tensor]


def build_inv_indices(indices: Tensor, total_rows: int) -> Tensor:
    """int32 `[total_rows]` holding p at `indices[p]` and -1 elsewhere, on any device.

    An index out of range is ignored. Of repeated ones, the last counts.
    """
    checks.check_tensor("build_inv_indices", "indices", indices, ("n",), _INDEX_DTYPES)
    total_rows = checks.whole_number("total_rows", total_rows, 0, MAX_ROWS)
    # Bad indices go to a spare last slot, since finding them would wait for the device.
    slots = torch.where((indices >= 0) & (indices < total_rows), indices, total_rows).long()
    positions = torch.arange(indices.shape[0], dtype=torch.int32, device=indices.device)
    inverse = positions.new_full((total_rows + 1,), -1)
    return inverse.scatter_reduce_(0, slots, positions, "amax")[:total_rows]


def fused_pack_qkv(q: Tensor, k: Tensor, v: Tensor, indices: Tensor) -> Three:
    """Three contiguous `[n, H, D]` tensors whose row p is flat row `indices[p]` of a BSHD input.

    An index out of range gives a row of zeros.
    """
    return _pack(q, k, v, indices)


def fused_scatter_to_padded(
    out_unpad: Tensor, inv_indices: Tensor, batch_size: int, seqlen: int
) -> Tensor:
    """Contiguous BSHD whose flat row r is `out_unpad[inv_indices[r]]`, or else zeros."""
    batch_size = checks.whole_number("batch_size", batch_size, 0, MAX_ROWS)
    seqlen = checks.whole_number("seqlen", seqlen, 0, MAX_ROWS)
    return _scatter(out_unpad, inv_indices, batch_size, seqlen)


def _check_size(op: str, rows: int, heads: int, dim: int) -> None:
    if rows > MAX_ROWS or heads * dim > MAX_ROW_ELEMENTS:
        raise ValueError(
            f"{op} takes at most {MAX_ROWS} rows of {MAX_ROW_ELEMENTS} elements, "
            f"not {rows} of {heads * dim}"
        )


def _in_units(
    plan: Plan, out: Tensor, axes: Sequence[str], **inputs: Tensor
) -> tuple[bool, dict[str, Any]]:
    """Whether a unit is 16 bytes and not one element, and the arguments that count in units."""
    inputs = {name: x if x.stride(-1) == 1 else plan.contiguous(x) for name, x in inputs.items()}
    steps = {
        f"{name}_{axis}": step
        for name, x in inputs.items()
        for axis, step in zip(axes, x.stride(), strict=False)
    }
    *_, heads, dim = out.shape
    width = 16 // out.element_size()
    if math.gcd(*map(plan.address, inputs.values())) % 16 or math.gcd(dim, *steps.values()) % width:
        width = 1
    sizes = {"total_units": out.numel(), "row_units": heads * dim, "head_units": dim}
    return width > 1, inputs | {name: n // width for name, n in (sizes | steps).items()}


class _Pack(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    indices: Tensor


def _check_pack(args: _Pack) -> None:
    op, (q, k, v, indices) = "fused_pack_qkv", args
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        checks.check_tensor(op, name, tensor, BSHD, _DTYPES)
    checks.check_tensor(op, "indices", indices, ("n",), _INDEX_DTYPES)
    checks.check_gpu_inputs(op, q, k, v, indices)
    checks.check_alike(op, "q, k and v", q, k, v)
    batch, seqlen, heads, dim = q.shape
    _check_size(op, batch * seqlen, heads, dim)


def _allocate_packed(args: _Pack) -> Three:
    packed = args.q.new_empty((args.indices.shape[0], *args.q.shape[2:]))
    return packed, torch.empty_like(packed), torch.empty_like(packed)


def _plan_pack(plan: Plan, args: _Pack) -> Three:
    (q, k, v, indices), (batch, seqlen, heads, dim) = args, args.q.shape
    q_out, k_out, v_out = (plan.empty((len(indices), heads, dim), q.dtype) for _ in range(3))
    wide, units = _in_units(plan, q_out, ("batch", "token", "head"), q=q, k=k, v=v)
    plan.launch(
        PACK.variant(q.dtype, WIDE=wide, INDEX=indices.dtype),
        ceil_div(units["total_units"], PACK_BLOCK),
        q_out=q_out,
        k_out=k_out,
        v_out=v_out,
        indices=plan.contiguous(indices),
        seqlen=seqlen or 1,
        source_rows=batch * seqlen,
        **units,
    )
    return q_out, k_out, v_out


class _Scatter(NamedTuple):
    out_unpad: Tensor
    inv_indices: Tensor
    batch_size: int
    seqlen: int


def _check_scatter(args: _Scatter) -> None:
    op, (packed, inverse, batch, seqlen) = "fused_scatter_to_padded", args
    checks.check_tensor(op, "out_unpad", packed, ("n", "heads", "dim"), _DTYPES)
    checks.check_tensor(op, "inv_indices", inverse, ("batch_size * seqlen",), _INDEX_DTYPES)
    checks.check_gpu_inputs(op, packed, inverse)
    if inverse.shape[0] != batch * seqlen:
        raise ValueError(
            f"{op}: inv_indices must have batch_size * seqlen = {batch * seqlen} entries, "
            f"not {inverse.shape[0]}"
        )
    _check_size(op, *packed.shape)


def _allocate_padded(args: _Scatter) -> Tensor:
    return args.out_unpad.new_empty((args.batch_size, args.seqlen, *args.out_unpad.shape[1:]))


def _plan_scatter(plan: Plan, args: _Scatter) -> Tensor:
    packed, inverse, batch, seqlen = args
    out = plan.empty((batch, seqlen, *packed.shape[1:]), packed.dtype)
    wide, units = _in_units(plan, out, ("token", "head"), packed=packed)
    variant = SCATTER.variant(packed.dtype, WIDE=wide, INDEX=inverse.dtype)
    rows = {"inverse": plan.contiguous(inverse), "source_rows": len(packed)}
    plan.launch(variant, ceil_div(units["total_units"], SCATTER_BLOCK), out=out, **rows, **units)
    return out


class _Sums(NamedTuple):
    gradients: Sequence[Tensor]  # of the gathered rows
    indices: Tensor
    rows: tuple[int, ...]  # the shape of the source's


def _plan_sums(plan: Plan, args: _Sums) -> list[Tensor]:
    """Sorting keeps the sums right, and in a fixed order, where an index is repeated."""
    sources, indices, rows = args
    shape, dtype = (*rows, *sources[0].shape[-2:]), sources[0].dtype

    def sort(indices: Tensor) -> Tensor:
        ascending, order = indices.long().sort(stable=True)
        bounds = torch.arange(math.prod(rows) + 1, device=indices.device)
        return torch.cat([order, torch.searchsorted(ascending, bounds)])

    lengths = [len(indices), math.prod(rows) + 1]
    order, starts = plan.made_by(sort, [sum(lengths)], torch.int64, indices).split(lengths)
    sums = [plan.empty(shape, dtype) for _ in sources]
    for source, out in zip(sources, sums, strict=True):
        source = plan.reshape(source, len(indices), *shape[-2:])
        wide, units = _in_units(plan, out, ("token", "head"), source=source)
        programs = ceil_div(units["total_units"], SCATTER_BLOCK)
        variant = SUM_ROWS.variant(dtype, WIDE=wide)
        plan.launch(variant, programs, out=out, order=order, starts=starts, **units)
    return sums


_sums = register(
    SUM_ROWS.op,
    _Sums,
    check=lambda args: checks.check_gpu_inputs(SUM_ROWS.op, *args.gradients, args.indices),
    allocate=lambda args: [x.new_empty((*args.rows, *x.shape[-2:])) for x in args.gradients],
    plan=_plan_sums,
)


def _pack_forward(args: _Pack) -> tuple[Three, Sequence[Tensor], Sequence[Any]]:
    return _pack(*args), (), (args.indices, tuple(args.q.shape[:2]))


def _scatter_forward(args: _Scatter) -> tuple[Tensor, Sequence[Tensor], Sequence[Any]]:
    return _scatter(*args), (), (args.inv_indices, (args.out_unpad.shape[0],))


_train_pack = differentiable(PACK.op, _pack_forward, _sums)
_train_scatter = differentiable(SCATTER.op, _scatter_forward, _sums)
_pack = register(PACK.op, _Pack, _check_pack, _allocate_packed, _plan_pack, _train_pack)
_scatter = register(
    SCATTER.op, _Scatter, _check_scatter, _allocate_padded, _plan_scatter, _train_scatter
)
