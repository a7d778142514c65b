"""Variable-length pack and scatter: between a padded batch and its kept rows."""

import math

import torch
from torch import Tensor

from jitkern._builtin.varlen import DTYPES, PACK, PACK_BLOCK, SCATTER, SCATTER_BLOCK
from jitkern.ops._shared.checks import check_alike, check_gpu_inputs, check_tensor, whole_number
from jitkern.ops._shared.registration import register

# Row numbers, and places inside a row, are 32-bit in the kernels.
MAX_ROWS = 2**31 - 1
MAX_ROW_ELEMENTS = 2**30

_DTYPES = tuple(getattr(torch, name) for name in DTYPES)
_INDEX_DTYPES = (torch.int32, torch.int64)
_BSHD = ("batch", "tokens", "heads", "dim")


Three = tuple[Tensor, Tensor, Tensor]


def build_inv_indices(indices: Tensor, total_rows: int) -> Tensor:
    """int32 `[total_rows]` holding p at `indices[p]` and -1 elsewhere, on any device.

    An index out of range is ignored. Of repeated ones, the last counts.
    """
    check_tensor("build_inv_indices", "indices", indices, ("n",), _INDEX_DTYPES)
    total_rows = whole_number("total_rows", total_rows, 0, MAX_ROWS)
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
    batch_size = whole_number("batch_size", batch_size, 0, MAX_ROWS)
    seqlen = whole_number("seqlen", seqlen, 0, MAX_ROWS)
    return _scatter(out_unpad, inv_indices, batch_size, seqlen)


def _check_size(op: str, rows: int, heads: int, dim: int) -> None:
    if rows > MAX_ROWS or heads * dim > MAX_ROW_ELEMENTS:
        raise ValueError(
            f"{op} takes at most {MAX_ROWS} rows of {MAX_ROW_ELEMENTS} elements, "
            f"not {rows} of {heads * dim}"
        )


def _in_units(*tensors: Tensor) -> tuple[list[Tensor], int, list[int]]:
    """The tensors with a dense last axis, the elements in a unit, and outer strides in units."""
    dense, strides, addresses = [], list[int](), 0
    for tensor in tensors:
        stride = tensor.stride()
        if stride[-1] != 1:
            tensor = tensor.contiguous()
            stride = tensor.stride()
        dense.append(tensor)
        strides += stride[:-1]
        addresses |= tensor.data_ptr()
    width = 16 // tensors[0].element_size()
    if addresses % 16 or math.gcd(tensors[0].shape[-1], *strides) % width:
        return dense, 1, strides
    return dense, width, [stride // width for stride in strides]


def _check_pack(q: Tensor, k: Tensor, v: Tensor, indices: Tensor) -> None:
    op = "fused_pack_qkv"
    check_tensor(op, "q", q, _BSHD, _DTYPES)
    check_tensor(op, "k", k, _BSHD, _DTYPES)
    check_tensor(op, "v", v, _BSHD, _DTYPES)
    check_tensor(op, "indices", indices, ("n",), _INDEX_DTYPES)
    check_gpu_inputs(op, q, k, v, indices)
    check_alike(op, "q, k and v", q, k, v)
    batch, seqlen, heads, dim = q.shape
    _check_size(op, batch * seqlen, heads, dim)


def _allocate_packed(q: Tensor, k: Tensor, v: Tensor, indices: Tensor) -> Three:
    _, _, heads, dim = q.shape
    packed = q.new_empty((indices.shape[0], heads, dim))
    return packed, torch.empty_like(packed), torch.empty_like(packed)


def _run_pack(q: Tensor, k: Tensor, v: Tensor, indices: Tensor) -> Three:
    outputs = _allocate_packed(q, k, v, indices)
    batch, seqlen, heads, dim = q.shape
    inputs, width, strides = _in_units(q, k, v)
    units = outputs[0].numel() // width
    PACK.variant(q.dtype, WIDE=width > 1, INDEX=indices.dtype).launch(
        -(-units // PACK_BLOCK),
        *inputs,
        *outputs,
        indices.contiguous(),
        units,
        heads * dim // width,
        dim // width,
        seqlen or 1,
        batch * seqlen,
        *strides,
    )
    return outputs


def _check_scatter(packed: Tensor, inverse: Tensor, batch: int, seqlen: int) -> None:
    op = "fused_scatter_to_padded"
    check_tensor(op, "out_unpad", packed, ("n", "heads", "dim"), _DTYPES)
    check_tensor(op, "inv_indices", inverse, ("batch_size * seqlen",), _INDEX_DTYPES)
    check_gpu_inputs(op, packed, inverse)
    if inverse.shape[0] != batch * seqlen:
        raise ValueError(
            f"{op}: inv_indices must have batch_size * seqlen = {batch * seqlen} entries, "
            f"not {inverse.shape[0]}"
        )
    _check_size(op, *packed.shape)


def _allocate_padded(packed: Tensor, inverse: Tensor, batch: int, seqlen: int) -> Tensor:
    return packed.new_empty((batch, seqlen, *packed.shape[1:]))


def _run_scatter(packed: Tensor, inverse: Tensor, batch: int, seqlen: int) -> Tensor:
    out = _allocate_padded(packed, inverse, batch, seqlen)
    rows, heads, dim = packed.shape
    (packed,), width, strides = _in_units(packed)
    units = out.numel() // width
    SCATTER.variant(packed.dtype, WIDE=width > 1, INDEX=inverse.dtype).launch(
        -(-units // SCATTER_BLOCK),
        packed,
        out,
        inverse.contiguous(),
        units,
        heads * dim // width,
        dim // width,
        rows,
        *strides,
    )
    return out


_pack = register(
    "fused_pack_qkv(Tensor q, Tensor k, Tensor v, Tensor indices) -> (Tensor, Tensor, Tensor)",
    check=_check_pack,
    allocate=_allocate_packed,
    run=_run_pack,
)
_scatter = register(
    "fused_scatter_to_padded(Tensor out_unpad, Tensor inv_indices, SymInt batch_size, "
    "SymInt seqlen) -> Tensor",
    check=_check_scatter,
    allocate=_allocate_padded,
    run=_run_scatter,
)
