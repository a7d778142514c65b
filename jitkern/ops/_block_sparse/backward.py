"""The launches of block-sparse attention's backward pass, which works in slices of 64 rows.

It finds what each query brings, turns the chosen blocks into links between slices, and then runs
one kernel twice: for the queries' gradient, and for those of the keys and values.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitkern._builtin import block_sparse_backward as kernels
from jitkern._builtin.block_sparse import TOKEN_AXES
from jitkern._builtin.common import ceil_div
from jitkern.ops._block_sparse.choices import Bits, Choices, as_bits
from jitkern.ops._block_sparse.launch import as_int32, piece_maps
from jitkern.ops._block_sparse.links import link_slices, list_links, pack_slices
from jitkern.ops._block_sparse.scheduler import SLICE, schedule, sizes_step
from jitkern.ops._shared.implementations import first_applicable
from jitkern.ops._shared.plan import Plan, optional, strides

_SHORT_PIECE = 16  # rows; the Hopper kernel loads their lse and delta in one copy
_REUSE = 1.6  # a step has three or four matmuls, where the forward pass has two


class Side(NamedTuple):
    """Q and dO, or K and V, as aligned BHSD tensors, with what becomes of their gradients."""

    qk: Tensor
    ov: Tensor
    gradients: Sequence[Tensor]  # to fill, with Q's heads and like strides: dQ, or dK and dV
    sizes: Tensor | None = None  # of the blocks. Queries without end where their gradients do.
    d_means: Sequence[Tensor] = ()  # to share among each block's real rows, over the block size

    @property
    def is_keys(self) -> bool:
        return len(self.gradients) == 2


class Backward(NamedTuple):
    """Both sides, and the forward pass's results. Its rows are tokens as in the gradients."""

    queries: Side
    keys: Side
    chosen: Bits
    out: Tensor  # with no coarse term
    lse: Tensor
    d_lse: Tensor | None = None
    scale: float | None = None
    tokens: Tensor | None = None  # as for `attend`, of dO and the gradients; not of Q, K and V


def both_sides(
    plan: Plan, tensors: Sequence[Tensor], gradients: list[Tensor], choices: Choices, sizes: Tensor
) -> tuple[Side, Side, Bits]:
    """A `Backward`'s first fields, from Q, dO, K and V."""
    q, d_out, k, v = map(plan.aligned, tensors)
    keys = Side(k, v, gradients[1:], as_int32(plan, sizes))
    return Side(q, d_out, gradients[:1]), keys, as_bits(plan, choices, len(sizes))


def attend_backward(plan: Plan, call: Backward) -> None:
    """Fill both sides' gradients."""
    first_applicable({"hopper": _hopper, "portable": _portable}, plan, call)


def _hopper(plan: Plan, call: Backward) -> None:
    q, (batch, heads, _, dim) = call.queries.qk, call.queries.qk.shape
    variants = [kernels.HOPPER.variant(q.dtype, DIM=dim, FOR_KEYS=x) for x in (False, True)]
    for variant in variants:
        plan.require(variant)
    for own, other, sizes, links, args in _each_side(plan, call, _SHORT_PIECE):
        block, sums = args["block_size"], dim // 2 * len(own.gradients)
        most = sizes.shape[-1] if own.is_keys else call.chosen.most * block // SLICE
        quarters, joint_links = pack_slices(plan, Bits(links, most), args["own_sizes"], block)
        reuse = _REUSE * block / SLICE
        args |= schedule(plan, joint_links, other.qk, sizes, SLICE, batch * heads, sums, reuse)
        args |= piece_maps(plan, SLICE, qk=other.qk, ov=other.ov)
        blocks = min(batch * heads * ceil_div(links.shape[2], 2), plan.multiprocessors)
        plan.launch(variants[own.is_keys], blocks, quarters=quarters, links=links, **args)


def _portable(plan: Plan, call: Backward) -> None:
    slices = call.queries.qk.shape[:3].numel() // SLICE
    for own, other, sizes, links, args in _each_side(plan, call, 1):
        most_links = slices * call.chosen.most * args["block_size"] // SLICE
        _launch_portable(plan, own, other, args | list_links(plan, links, sizes, most_links))


def _each_side(
    plan: Plan, call: Backward, multiple: int
) -> Iterator[tuple[Side, Side, Tensor, Tensor, dict[str, Any]]]:
    """Each side, the other side, that one's slice sizes, their links, and a launch's arguments."""
    assert call.keys.sizes is not None
    block = call.keys.qk.shape[2] // len(call.keys.sizes)
    d_out, lse, delta, query_sizes = _prepare(plan, call, block, multiple)
    *links, key_sizes = link_slices(plan, call.chosen, query_sizes, call.keys.sizes, block)
    sides = (call.queries._replace(ov=d_out), query_sizes), (call.keys, key_sizes)
    for (own, sizes), (other, other_sizes) in (sides, sides[::-1]):
        args = _own_arguments(own, other, lse, delta, call.scale, call.tokens)
        args |= {"own_sizes": sizes, "own_sizes_step": sizes_step(sizes), "block_size": block}
        yield own, other, other_sizes, links[own.is_keys], args


def attend_all_backward(plan: Plan, queries: Side, keys: Side, lse: Tensor, delta: Tensor) -> None:
    """`attend_backward` for dense attention over any rows, given `lse` in base 2 and delta."""
    for own, other in ((queries, keys), (keys, queries)):
        args = _own_arguments(own, other, lse, delta, None, None)
        args |= {"own_sizes": None, "own_sizes_step": 0, "block_size": SLICE}
        _launch_portable(plan, own, other, args | {"entries": None, "spans": None})


def _prepare(plan: Plan, call: Backward, block: int, multiple: int) -> tuple[Tensor, ...]:
    """dO in the order of the rows, each row's lse and delta, and each slice's size."""
    q, d_out, out, tokens = call.queries.qk, call.queries.ov, plan.aligned(call.out), call.tokens
    batch, heads, rows, dim = q.shape
    row_lse, row_delta = (plan.empty((batch, heads, rows), torch.float32) for _ in range(2))
    slice_sizes = plan.empty((batch, heads, rows // SLICE), torch.int32)
    tiled = None if tokens is None else plan.empty(q.shape, q.dtype)
    d_lse = None if call.d_lse is None else plan.contiguous(call.d_lse)
    plan.launch(
        kernels.PREPARE.variant(q.dtype, DIM=dim),
        slice_sizes.numel(),
        row_lse=row_lse,
        row_delta=row_delta,
        slice_sizes=slice_sizes,
        tiled=tiled,
        d_out=d_out,
        out=out,
        lse=plan.contiguous(call.lse),
        heads=heads,
        slices=rows // SLICE,
        block_size=block,
        last_multiple=multiple,
        **optional(d_lse=d_lse, sizes=call.queries.sizes, tokens=tokens),
        **strides(TOKEN_AXES, d_out=d_out, out=out),
    )
    return d_out if tiled is None else tiled, row_lse, row_delta, slice_sizes


def _own_arguments(
    own: Side, other: Side, lse: Tensor, delta: Tensor, scale: float | None, tokens: Tensor | None
) -> dict[str, Any]:
    _, own_heads, rows, dim = own.qk.shape
    d_means: Sequence[Tensor | None] = own.d_means or [None]
    return {
        "own_qk": own.qk,
        "own_ov": own.ov,
        "d_qk": own.gradients[0],
        "d_v": own.gradients[-1],
        "d_qk_means": d_means[0],
        "d_v_means": d_means[-1],
        "has_means": int(bool(own.d_means)),
        "block_sizes": own.sizes,
        "lse": lse,
        "delta": delta,
        "heads": own.gradients[0].shape[1],
        "own_heads": own_heads,
        "other_heads": other.qk.shape[1],
        "own_slices": ceil_div(rows, SLICE),
        "scale": dim**-0.5 if scale is None else scale,
        **optional(tokens=tokens),
        **strides(TOKEN_AXES, own_qk=own.qk, own_ov=own.ov, d=own.gradients[0]),
    }


def _launch_portable(plan: Plan, own: Side, other: Side, args: dict[str, Any]) -> None:
    batch, _, rows, dim = own.qk.shape
    plan.launch(
        kernels.PORTABLE.variant(own.qk.dtype, DIM=dim, FOR_KEYS=own.is_keys),
        batch * args["heads"] * args["own_slices"],
        qk=other.qk,
        ov=other.ov,
        has_links=int(args["spans"] is not None),
        own_rows=rows,
        other_rows=other.qk.shape[2],
        **strides(TOKEN_AXES, qk=other.qk, ov=other.ov),
        **args,
    )
