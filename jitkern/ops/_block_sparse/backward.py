"""The launches of block-sparse attention's backward pass, which works in slices of 64 rows.

It finds what each query brings, turns the chosen blocks into links between slices, and then runs
one kernel twice: for the queries' gradient, and for those of the keys and values.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitkern._builtin import block_sparse_backward as kernels
from jitkern._builtin.block_sparse import TOKEN_AXES
from jitkern._builtin.common import ceil_div
from jitkern._declare.variant import Variant
from jitkern.ops._block_sparse.choices import Bits
from jitkern.ops._block_sparse.links import link_slices, list_links, pack_slices
from jitkern.ops._block_sparse.scheduler import SLICE, schedule, sizes_step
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


class Results(NamedTuple):
    """Of the forward pass, with no coarse term. Rows are tokens as in the gradients."""

    out: Tensor
    lse: Tensor
    d_lse: Tensor | None = None


def attend_backward(
    plan: Plan,
    queries: Side,
    keys: Side,
    results: Results,
    chosen: Bits,
    scale: float | None = None,
    tokens: Tensor | None = None,  # as for `attend`, of dO and the gradients; not of Q, K and V
) -> None:
    """Fill both sides' gradients."""
    assert keys.sizes is not None
    batch, heads, rows, dim = queries.qk.shape
    dtype, block = queries.qk.dtype, keys.qk.shape[2] // len(keys.sizes)
    hoppers = [kernels.HOPPER.variant(dtype, DIM=dim, FOR_KEYS=x) for x in (False, True)]
    on_hopper = all(map(plan.can_use, hoppers))
    multiple = _SHORT_PIECE if on_hopper else 1
    d_out, lse, delta, query_sizes = _prepare(plan, queries, results, block, multiple, tokens)
    queries = queries._replace(ov=d_out)
    *links, key_sizes = link_slices(plan, chosen, query_sizes, keys.sizes, block)
    sides = (queries, query_sizes), (keys, key_sizes)

    for for_keys in (False, True):
        (own, own_sizes), (other, other_sizes) = sides[for_keys], sides[not for_keys]
        args = _own_arguments(own, other, lse, delta, scale, tokens)
        args |= {
            "own_sizes": own_sizes,
            "own_sizes_step": sizes_step(own_sizes),
            "block_size": block,
        }
        if on_hopper:
            most = other_sizes.shape[-1] if for_keys else chosen.most * block // SLICE
            _hopper(plan, hoppers[for_keys], other, other_sizes, Bits(links[for_keys], most), args)
        else:
            most_links = batch * heads * rows // SLICE * chosen.most * block // SLICE
            lists = list_links(plan, links[for_keys], other_sizes, most_links)
            _portable(plan, own, other, for_keys, args | lists)


def attend_all_backward(plan: Plan, queries: Side, keys: Side, lse: Tensor, delta: Tensor) -> None:
    """The same for dense attention over any number of rows, given `lse` in base 2 and delta."""
    for for_keys, own, other in ((False, queries, keys), (True, keys, queries)):
        args = _own_arguments(own, other, lse, delta, None, None)
        args |= {"own_sizes": None, "own_sizes_step": 0, "block_size": SLICE}
        _portable(plan, own, other, for_keys, args | {"entries": None, "spans": None})


def _prepare(
    plan: Plan, queries: Side, results: Results, block: int, multiple: int, tokens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dO in the order of the rows, each row's lse and delta, and each slice's size."""
    q, d_out, out = queries.qk, queries.ov, plan.aligned(results.out)
    batch, heads, rows, dim = q.shape
    row_lse, row_delta = (plan.empty((batch, heads, rows), torch.float32) for _ in range(2))
    slice_sizes = plan.empty((batch, heads, rows // SLICE), torch.int32)
    tiled = None if tokens is None else plan.empty(q.shape, q.dtype)
    d_lse = None if results.d_lse is None else plan.contiguous(results.d_lse)
    plan.launch(
        kernels.PREPARE.variant(q.dtype, DIM=dim),
        slice_sizes.numel(),
        row_lse=row_lse,
        row_delta=row_delta,
        slice_sizes=slice_sizes,
        tiled=tiled,
        d_out=d_out,
        out=out,
        lse=plan.contiguous(results.lse),
        heads=heads,
        slices=rows // SLICE,
        block_size=block,
        last_multiple=multiple,
        **optional(d_lse=d_lse, sizes=queries.sizes, tokens=tokens),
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


def _hopper(
    plan: Plan, variant: Variant, other: Side, sizes: Tensor, links: Bits, args: dict[str, Any]
) -> None:
    sequences, slices = links.shape[:2].numel(), links.shape[2]
    sums = other.qk.shape[3] // 2 * (1 + int(variant.constants["FOR_KEYS"]))
    reuse = _REUSE * args["block_size"] / SLICE
    quarters, joint_links = pack_slices(plan, links, args["own_sizes"], args["block_size"])
    work = schedule(plan, joint_links, other.qk, sizes, sequences, sums, reuse)
    work |= {"quarters": quarters, "links": links.words}
    qk, ov = (x.unflatten(2, (-1, SLICE)) for x in (other.qk, other.ov))
    blocks = min(sequences * ceil_div(slices, 2), plan.multiprocessors)
    plan.launch(variant, blocks, qk_tall=qk, qk_short=qk, ov_tall=ov, ov_short=ov, **work, **args)


def _portable(plan: Plan, own: Side, other: Side, for_keys: bool, args: dict[str, Any]) -> None:
    batch, _, rows, dim = own.qk.shape
    plan.launch(
        kernels.PORTABLE.variant(own.qk.dtype, DIM=dim, FOR_KEYS=for_keys),
        batch * args["heads"] * args["own_slices"],
        qk=other.qk,
        ov=other.ov,
        has_links=int(args["spans"] is not None),
        own_rows=rows,
        other_rows=other.qk.shape[2],
        **strides(TOKEN_AXES, qk=other.qk, ov=other.ov),
        **args,
    )
