"""What the block-sparse ops share: checks on Q, K and V, and attention's implementations."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitkern._builtin import block_sparse as kernels
from jitkern._builtin.block_sparse import TOKEN_AXES
from jitkern._builtin.common import BLOCK_SIZES, ceil_div
from jitkern._declare.variant import Variant
from jitkern.ops._block_sparse.choices import Bits, Choices, from_lists
from jitkern.ops._block_sparse.scheduler import SLICE, WORK_ROWS, schedule
from jitkern.ops._shared import checks
from jitkern.ops._shared.checks import HALF_DTYPES, INTEGERS, MAX_COUNT
from jitkern.ops._shared.implementations import first_applicable, require
from jitkern.ops._shared.plan import Plan, base2_scale, optional, outer_strides, strides
from jitkern.ops._shared.tuning import bucket

LONG_KEYS = 4**8  # from here on, a head's K and V do not stay in L2
FULL_ROWS = 4**9  # of queries, over batch and heads: enough to fill any GPU many times


class Keys(NamedTuple):
    """Aligned BHSD keys and values, and int32 block sizes. With scales, they are in 8 bits."""

    k: Tensor
    v: Tensor
    sizes: Tensor
    block: int
    key_scales: Tensor | None = None
    statistics: Tensor | None = None

    @property
    def scales(self) -> dict[str, Tensor | None]:
        return {"key_scales": self.key_scales, "statistics": self.statistics}


def check_qkv(op: str, layout: tuple[str, ...], q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        checks.check_tensor(op, name, tensor, layout, HALF_DTYPES)
    checks.check_alike(op, "k and v", k, v)
    checks.check_head_size(op, q)
    heads, key_heads = (x.shape[layout.index("heads")] for x in (q, k))
    if (q.dtype, q.shape[0], q.shape[-1]) != (k.dtype, k.shape[0], k.shape[-1]):
        raise ValueError(
            f"{op}: q and k must agree in dtype, batch and head size, not "
            f"{list(q.shape)} {q.dtype} and {list(k.shape)} {k.dtype}"
        )
    if heads != key_heads and (key_heads == 0 or heads % key_heads):
        raise ValueError(f"{op}: q's {heads} heads must be a multiple of k's {key_heads}")


def check_sizes(op: str, name: str, sizes: Tensor) -> None:
    checks.check_tensor(op, name, sizes, ("blocks",), INTEGERS)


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


class Call(NamedTuple):
    """Checked BHSD tensors that are not empty, and what to fill from them."""

    q: Tensor
    keys: Keys
    out: Tensor
    choices: Choices | Bits
    scale: float | None = None
    lse: Tensor | None = None  # to fill: fp32 [batch, heads, rows]
    coarse: Tensor | None = None  # to add to the result: fp32 [batch, heads, query blocks, dim]
    tail_logits: Tensor | None = None  # as `lse`, in base 2: makes `coarse` one more key's value
    gate: Tensor | None = None  # to multiply `coarse` by, of q's shape
    fine: Tensor | None = None  # to fill with the result before `coarse`, laid out as `out`
    tokens: Tensor | None = None  # int32 [rows]: each row's token in q, gate and out, or -1


def attend(plan: Plan, call: Call, lse_base: float = math.e) -> None:
    q, gate = plan.aligned(call.q), None if call.gate is None else plan.aligned(call.gate)
    _, heads, rows, dim = q.shape
    common = {
        "q": q,
        "out": call.out,
        "heads": heads,
        "key_heads": call.keys.k.shape[1],
        "query_rows": rows if call.tokens is None else len(call.tokens),
        "block_size": call.keys.block,
        "scale": base2_scale(call.scale, dim),
        "lse_factor": math.log(2, lse_base),
        **optional(fine=call.fine, lse=call.lse, coarse=call.coarse, gate=gate, tokens=call.tokens),
        **optional(tail_logits=call.tail_logits),
        **strides(TOKEN_AXES, q=q, gate=q if gate is None else gate, out=call.out),
    }
    first_applicable({"hopper": _hopper, "mma": _mma, "portable": _portable}, plan, call, common)


def _hopper(plan: Plan, call: Call, common: dict[str, Any]) -> None:
    (batch, heads, _, dim), keys = call.q.shape, call.keys
    kernel = kernels.HOPPER if keys.key_scales is None else kernels.HOPPER_8BIT
    checks.require_positive(call.scale)
    plan.require(variant := kernel.variant(call.q.dtype, DIM=dim))
    blocks = min(batch * heads * ceil_div(common["query_rows"], WORK_ROWS), plan.multiprocessors)
    # A thread has DIM / 2 of the accumulator, and a max and a sum for each of two rows.
    sums, reuse = dim // 2 + 4, common["block_size"] / SLICE  # larger blocks share their loads
    work = schedule(plan, call.choices, keys.k, keys.sizes, keys.block, batch * heads, sums, reuse)
    if keys.key_scales is None:
        work |= piece_maps(plan, keys.block, k=keys.k, v=keys.v)
    else:
        work |= {"k": keys.k, "v": keys.v, **keys.scales}
    plan.launch(variant, blocks, **common, **work)


def mma_variant(dtype: torch.dtype, dim: int, block: int, is_8bit: bool) -> Variant:
    kernel = kernels.MMA_8BIT if is_8bit else kernels.MMA
    return kernel.variant(dtype, min(block, WORK_ROWS), DIM=dim)


def require_near_tokens(*tensors: Tensor) -> None:
    """Of the BHSD keys and values that an `mma.sync` kernel reads."""
    is_near = all(outer_strides(x)[2] * x.element_size() < 2**32 for x in tensors)
    require(is_near, "it takes keys and values that lie under 4 GiB apart")


def _mma(plan: Plan, call: Call, common: dict[str, Any]) -> None:
    (batch, heads, _, dim), keys = call.q.shape, call.keys
    variant = mma_variant(call.q.dtype, dim, common["block_size"], keys.key_scales is not None)
    require_near_tokens(keys.k, keys.v)
    plan.require(variant)
    blocks = batch * heads * common["query_rows"] // int(variant.constants["QUERIES"])
    height = int(variant.constants["KEYS"])
    plan.launch(variant, blocks, **common, **_pieces(plan, keys, call.choices, height))


def _portable(plan: Plan, call: Call, common: dict[str, Any]) -> None:
    (batch, heads, _, dim), keys, block = call.q.shape, call.keys, common["block_size"]
    kernel = kernels.PORTABLE if keys.key_scales is None else kernels.PORTABLE_8BIT
    all_rows = batch * heads * common["query_rows"]
    default = kernel.variant(call.q.dtype, min(block, WORK_ROWS), DIM=dim)
    variant = plan.choose(default, tuning_key(block, keys.k.shape[2], all_rows))
    programs = all_rows // int(variant.constants["QUERIES"])
    plan.launch(variant, programs, **common, **_pieces(plan, keys, call.choices))


def tuning_key(block: int, keys: int, rows: int) -> tuple[object, ...]:
    return "block", block, "keys", bucket(keys, LONG_KEYS), "rows", bucket(rows, FULL_ROWS)


def piece_maps(plan: Plan, block: int, **tensors: Tensor) -> dict[str, Any]:
    """The Hopper kernels' tensor maps of BHSD tensors, one for each height of piece.

    A map may reach past a tensor that ends within a block, since no piece does.
    """
    maps: dict[str, Any] = {}
    for name, x in tensors.items():
        (batch, heads, rows, dim), steps = x.shape, outer_strides(x)
        shape, row = (
            (batch, heads, ceil_div(rows, block), block, dim),
            steps[2] or dim * (rows == 1),
        )
        array = plan.array(x, shape, (*steps[:2], block * row, row, 1))
        maps |= {f"{name}_tall": array, f"{name}_short": array}
    return maps


def _pieces(plan: Plan, keys: Keys, choices: Choices | Bits, height: int = 64) -> dict[str, Any]:
    k, v, sizes, block = keys[:4]
    *rows, most_blocks = choices.shape
    capacity = most_blocks * (block // height + 1)
    pieces, counts = (plan.empty((*rows, n), torch.int32) for n in (capacity, 2))
    lists = {"pieces": pieces, "piece_counts": counts, "capacity": capacity}
    scratch = {}
    if isinstance(choices, Bits):  # which are what lists come to, so these add empty ones
        scratch["bits"] = words = choices.words
        choices = from_lists(words[..., :0], words, len(sizes))
    elif choices.to_pieces is kernels.LISTS_TO_PIECES:
        scratch["bits"] = plan.full((*rows, ceil_div(len(sizes), 32)), 0)
    cut = {"sizes": sizes, "block_size": block, "height": height}
    choices.convert(plan, choices.to_pieces, **lists, **scratch, **cut)
    in_rows = {name: step // 2 for name, step in strides(("batch", "head"), pieces=counts).items()}
    return {"k": k, "v": v, **strides(TOKEN_AXES, k=k, v=v), **keys.scales, **lists, **in_rows}
