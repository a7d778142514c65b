"""What the block-sparse ops share: checks on Q, K and V, and the launch of either kernel."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitkern._builtin import block_sparse as kernels
from jitkern._builtin.block_sparse import TOKEN_AXES
from jitkern._builtin.common import BLOCK_SIZES, ceil_div
from jitkern.ops._block_sparse.choices import Choices
from jitkern.ops._block_sparse.scheduler import SLICE, WORK_ROWS, schedule
from jitkern.ops._shared.checks import (
    HALF_DTYPES,
    INTEGERS,
    MAX_COUNT,
    MAX_SCALE,
    check_alike,
    check_head_size,
    check_tensor,
)
from jitkern.ops._shared.plan import Plan, optional, strides
from jitkern.ops._shared.tuning import bucket

LONG_KEYS = 4**8  # from here on, a head's K and V do not stay in L2
FULL_ROWS = 4**9  # of queries, over batch and heads: enough to fill any GPU many times


class Keys(NamedTuple):
    """Aligned BHSD keys and values, and int32 block sizes. With scales, they are in 8 bits."""

    k: Tensor
    v: Tensor
    sizes: Tensor
    key_scales: Tensor | None = None
    statistics: Tensor | None = None

    @property
    def scales(self) -> dict[str, Tensor | None]:
        return {"key_scales": self.key_scales, "statistics": self.statistics}


def check_qkv(op: str, layout: tuple[str, ...], q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(op, name, tensor, layout, HALF_DTYPES)
    check_alike(op, "k and v", k, v)
    check_head_size(op, q)
    heads, key_heads = (x.shape[layout.index("heads")] for x in (q, k))
    if (q.dtype, q.shape[0], q.shape[-1]) != (k.dtype, k.shape[0], k.shape[-1]):
        raise ValueError(
            f"{op}: q and k must agree in dtype, batch and head size, not "
            f"{list(q.shape)} {q.dtype} and {list(k.shape)} {k.dtype}"
        )
    if heads != key_heads and (key_heads == 0 or heads % key_heads):
        raise ValueError(f"{op}: q's {heads} heads must be a multiple of k's {key_heads}")


def check_sizes(op: str, name: str, sizes: Tensor) -> None:
    check_tensor(op, name, sizes, ("blocks",), INTEGERS)


def check_blocks(op: str, q: Tensor, k: Tensor, sizes: Tensor) -> int:
    """Check that BHSD tensors hold whole blocks, and return the block size."""
    check_sizes(op, "variable_block_sizes", sizes)
    queries, keys, key_blocks = q.shape[2], k.shape[2], sizes.shape[0]
    for block in BLOCK_SIZES:
        if key_blocks > 0 and keys == block * key_blocks:
            break
    else:
        raise ValueError(
            f"{op} takes blocks of 64, 128 or 256 tokens, but has {keys} keys and "
            f"{key_blocks} variable_block_sizes"
        )
    if queries % block:
        raise ValueError(f"{op}: {queries} queries are not whole blocks of {block}")
    check_rows(op, q.shape[0] * q.shape[1], queries)
    check_rows(op, k.shape[0] * k.shape[1], keys)
    return block


def check_rows(op: str, sequences: int, rows: int) -> None:
    if rows > MAX_COUNT // 2 or sequences * (rows // SLICE) > MAX_COUNT:
        raise ValueError(f"{op} takes at most 2**30 - 1 tokens a head, and 2**37 in all")


def as_int32(plan: Plan, indices: Tensor) -> Tensor:
    """Contiguous int32, in which an index that was out of range still is."""
    if indices.dtype == torch.int32:
        return plan.contiguous(indices)

    def narrow(x: Tensor) -> Tensor:
        return (x.clamp(-1, MAX_COUNT) if x.dtype == torch.int64 else x).int().contiguous()

    return plan.made_by(narrow, indices.shape, torch.int32, indices)


def attend(
    plan: Plan,
    q: Tensor,
    keys: Keys,
    out: Tensor,
    choices: Choices,
    scale: float | None = None,
    lse: Tensor | None = None,  # to fill: fp32 [batch, heads, rows]
    coarse: Tensor | None = None,  # to add to the result: fp32 [batch, heads, query blocks, dim]
    gate: Tensor | None = None,  # to multiply `coarse` by, of q's shape
    fine: Tensor | None = None,  # to fill with the result before `coarse`, laid out as `out`
    tokens: Tensor | None = None,  # int32 [rows]: each row's token in q, gate and out, or -1
) -> None:
    """Fill `out` from checked BHSD tensors that are not empty."""
    q, gate = plan.aligned(q), None if gate is None else plan.aligned(gate)
    batch, heads, rows, dim = q.shape
    rows, block = rows if tokens is None else len(tokens), keys.k.shape[2] // len(keys.sizes)
    scale = dim**-0.5 if scale is None else scale
    common = {
        "q": q,
        "out": out,
        "heads": heads,
        "key_heads": keys.k.shape[1],
        "query_rows": rows,
        "block_size": block,
        "scale": scale * math.log2(math.e),
        **optional(fine=fine, lse=lse, coarse=coarse, gate=gate, tokens=tokens),
        **strides(TOKEN_AXES, q=q, gate=q if gate is None else gate, out=out),
    }

    is_8bit = keys.key_scales is not None
    hopper = (kernels.HOPPER_8BIT if is_8bit else kernels.HOPPER).variant(q.dtype, DIM=dim)
    # That kernel scales after masking with -inf, which only a positive scale preserves.
    if scale > 1 / MAX_SCALE and plan.can_use(hopper):
        blocks = min(batch * heads * ceil_div(rows, WORK_ROWS), plan.multiprocessors)
        # A thread has DIM / 2 of the accumulator, and a max and a sum for each of two rows.
        sums, reuse = dim // 2 + 4, block / SLICE  # larger blocks share their loads
        work = schedule(plan, choices, keys.k, keys.sizes, batch * heads, sums, reuse)
        sources = {"k": keys.k, "v": keys.v, **keys.scales} if is_8bit else _boxes(keys)
        plan.launch(hopper, blocks, **common, **work, **sources)
    else:
        kernel = kernels.PORTABLE_8BIT if is_8bit else kernels.PORTABLE
        all_rows = batch * heads * rows
        default = kernel.variant(q.dtype, min(block, WORK_ROWS), DIM=dim)
        portable = plan.choose(default, tuning_key(block, keys.k.shape[2], all_rows))
        programs = all_rows // int(portable.constants["QUERIES"])
        plan.launch(portable, programs, **common, **_pieces(plan, keys, choices))


def tuning_key(block: int, keys: int, rows: int) -> tuple[object, ...]:
    return "block", block, "keys", bucket(keys, LONG_KEYS), "rows", bucket(rows, FULL_ROWS)


def _boxes(keys: Keys) -> dict[str, Any]:
    k, v = (x.unflatten(2, (len(keys.sizes), -1)) for x in (keys.k, keys.v))
    return {"k_tall": k, "k_short": k, "v_tall": v, "v_short": v}


def _pieces(plan: Plan, keys: Keys, choices: Choices) -> dict[str, Any]:
    k, v, sizes = keys.k, keys.v, keys.sizes
    *rows, most_blocks = choices.shape
    block = k.shape[2] // len(sizes)
    capacity = most_blocks * (block // 64 + 1)
    pieces, counts = (plan.empty((*rows, n), torch.int32) for n in (capacity, 2))
    lists = {"pieces": pieces, "piece_counts": counts, "capacity": capacity}
    scratch = {}
    if choices.to_pieces is kernels.LISTS_TO_PIECES:
        scratch["bits"] = plan.full((*rows, ceil_div(len(sizes), 32)), 0)
    choices.convert(plan, choices.to_pieces, **lists, **scratch, sizes=sizes, block_size=block)
    in_rows = {name: step // 2 for name, step in strides(("batch", "head"), pieces=counts).items()}
    return {"k": k, "v": v, **strides(TOKEN_AXES, k=k, v=v), **keys.scales, **lists, **in_rows}
