"""What the block-sparse ops share: checks on Q, K and V, and the launch of either kernel."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from jitkern._builtin import block_sparse as kernels
from jitkern._builtin.attention import BLOCK_SIZES
from jitkern._cuda.devices import device_info
from jitkern.ops._block_sparse.choices import Choices
from jitkern.ops._shared.checks import (
    HALF_DTYPES,
    INTEGERS,
    MAX_COUNT,
    MAX_SCALE,
    check_alike,
    check_head_size,
    check_tensor,
)
from jitkern.ops._shared.strides import aligned, outer_strides

BHSD = ("batch", "heads", "tokens", "dim")
BSHD = ("batch", "tokens", "heads", "dim")

_SLICE = 64  # the queries of one Hopper warpgroup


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
    """Of BHSD tensors. Returns the block size."""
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
    if rows > MAX_COUNT // 2 or sequences * (rows // _SLICE) > MAX_COUNT:
        raise ValueError(f"{op} takes at most 2**30 - 1 tokens a head, and 2**37 in all")


def as_int32(indices: Tensor) -> Tensor:
    """Dense, and with what is out of range still out of range."""
    if indices.dtype == torch.int64:
        indices = indices.clamp(-1, MAX_COUNT)
    return indices.to(torch.int32).contiguous()


class Extras(NamedTuple):
    lse: Tensor | None = None  # to fill: fp32 [batch, heads, rows]
    coarse: Tensor | None = None  # to add to the result: fp32 [batch, heads, query blocks, dim]
    gate: Tensor | None = None  # to multiply `coarse` by, of q's shape
    tokens: Tensor | None = None  # int32 [rows]: each row's token in q, gate and out, or -1


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    choices: Choices,
    sizes: Tensor,
    scale: float | None,
    extras: Extras,
) -> None:
    """Fill `out` from checked BHSD tensors."""
    if out.numel() == 0:
        return
    batch, heads, rows, dim = q.shape
    rows = rows if extras.tokens is None else len(extras.tokens)
    scale = dim**-0.5 if scale is None else scale
    q, k, v, sizes = aligned(q), aligned(k), aligned(v), as_int32(sizes)
    block = k.shape[2] // len(sizes)

    # An extra that is absent still needs a pointer of its type, which is never followed.
    no_floats = q.new_empty(0, dtype=torch.float32)
    gate = q if extras.gate is None else aligned(extras.gate)
    common = (
        *(q, gate, out),
        *(no_floats if x is None else x for x in (extras.lse, extras.coarse)),
        sizes if extras.tokens is None else extras.tokens,
        *(int(x is not None) for x in extras),
        *(heads, heads // k.shape[1], rows, block, scale * math.log2(math.e)),
        *(stride for x in (q, gate, out) for stride in outer_strides(x)),
    )

    hopper = kernels.HOPPER.variant(q.dtype, DIM=dim)
    # That kernel scales after masking with -inf, which only a positive scale preserves.
    if scale > 1 / MAX_SCALE and hopper.try_load(q.device):
        jobs = batch * heads * -(-rows // (2 * _SLICE))
        blocks = min(jobs, device_info(q.device).multiprocessors)
        hopper.launch(blocks, *common, *_hopper_keys(k, v, choices, sizes))
    else:
        queries = min(block, 2 * _SLICE)
        kernels.PORTABLE.variant(q.dtype, queries, DIM=dim).launch(
            batch * heads * rows // queries, *common, *_portable_keys(k, v, choices, sizes, block)
        )


def _hopper_keys(k: Tensor, v: Tensor, choices: Choices, sizes: Tensor) -> tuple[object, ...]:
    shape = torch.Size((*choices.shape[:3], -(-len(sizes) // 32)))
    words = sizes.new_zeros(shape.numel() + 1)
    bits, jobs_drawn = words[:-1].view(shape), words[-1:]
    choices.convert(choices.to_bits, bits)
    k, v = k.unflatten(2, (len(sizes), -1)), v.unflatten(2, (len(sizes), -1))
    return k, k, v, v, bits, *outer_strides(bits)[:2], sizes, len(sizes), len(k), jobs_drawn


def _portable_keys(
    k: Tensor, v: Tensor, choices: Choices, sizes: Tensor, block: int
) -> tuple[object, ...]:
    *rows, most_blocks = choices.shape
    capacity = most_blocks * (block // 64 + 1)
    pieces, counts = sizes.new_empty(*rows, capacity), sizes.new_empty(*rows, 2)
    choices.convert(choices.to_pieces, pieces, counts, sizes, capacity, block)
    row_strides = [stride // 2 for stride in outer_strides(counts)[:2]]
    return k, v, *outer_strides(k), *outer_strides(v), pieces, counts, *row_strides, capacity
