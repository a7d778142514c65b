"""Block-sparse attention on BSHD tensors whose last blocks are padding."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from jitkern.ops._block_sparse.attention import check_choices
from jitkern.ops._block_sparse.backward import Backward, attend_backward, both_sides
from jitkern.ops._block_sparse.choices import MAP_AXES, from_map, with_all_axes, without_repeats
from jitkern.ops._block_sparse.keys import check_precision, parse_precision, prepare_keys
from jitkern.ops._block_sparse.launch import Call, attend, check_blocks, check_qkv
from jitkern.ops._shared.checks import BSHD, MAX_COUNT, check_gpu_inputs, check_tensor, whole_number
from jitkern.ops._shared.gradients import Kept, for_each_head, register_attention, sum_groups
from jitkern.ops._shared.plan import Plan
from jitkern.ops._shared.registration import allocate_like_first


def block_sparse_attn_bshd(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block_map: Tensor,
    variable_block_sizes: Tensor,
    logical_blocks: int,
    *,
    precision: str = "16bit",
) -> Tensor:
    """The output of `block_sparse_attn` on BSHD tensors, read in place.

    Blocks from `logical_blocks` on are padding: no query sees them, and their output is zero.
    """
    logical = whole_number("logical_blocks", logical_blocks, 0, MAX_COUNT)
    block_map, precision = with_all_axes(block_map), parse_precision(precision)
    return _bshd(query, key, value, block_map, variable_block_sizes, logical, precision)


class _Arguments(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    block_map: Tensor
    variable_block_sizes: Tensor
    logical_blocks: int
    precision: str = "16bit"


def _check(args: _Arguments) -> None:
    op, (q, k, v, block_map, sizes, logical, precision) = "block_sparse_attn_bshd", args
    check_precision(op, precision, q, k, v)
    if isinstance(q, FakeTensor):  # shapes are propagated through toy models on the CPU
        return
    check_qkv(op, BSHD, q, k, v)
    q, k = q.transpose(1, 2), k.transpose(1, 2)
    block = check_blocks(op, q, k, sizes)
    check_tensor(op, "block_map", block_map, MAP_AXES, [torch.bool])
    check_gpu_inputs(op, q, k, v, block_map, sizes)
    whole_number("logical_blocks", logical, 0, sizes.shape[0])
    # The map need not cover the padding.
    used = [min(logical, q.shape[2] // block), logical]
    check_choices(op, "block_map", block_map[..., : used[0], : used[1]], q, used)


def _unpadded(x: Tensor, rows: int) -> Tensor:
    """BHSD from BSHD."""
    return x[:, :rows].transpose(1, 2)


def _zero_padding(plan: Plan, x: Tensor, rows: int) -> Tensor:
    if (padding := x[:, rows:]).numel():
        plan.zero(padding)
    return _unpadded(x, rows)


def _allocate_lse(args: _Arguments) -> list[Tensor]:
    """Room for every row, of which those before the padding come first."""
    batch, tokens, heads, _ = args.query.shape
    return [args.query.new_empty([batch * tokens * heads], dtype=torch.float32)]


def _plan(plan: Plan, args: _Arguments, kept: Sequence[Tensor] = ()) -> Tensor:
    q, k, v, block_map, sizes, logical, precision = args
    out, block = plan.empty(q.shape, q.dtype), k.shape[1] // len(sizes)
    used = _zero_padding(plan, out, logical * block)
    q, k, v = (_unpadded(x, logical * block) for x in (q, k, v))
    choices = from_map(plan, *without_repeats(block_map[..., : q.shape[2] // block, :logical]))
    lse = plan.zero(kept[0]) if kept else None
    if used.numel():
        keys = prepare_keys(plan, k, v, sizes[:logical], precision)
        attend(plan, Call(q, keys, used, choices, lse=lse))
    return out


def _plan_backward(plan: Plan, given: Sequence[Tensor], args: _Arguments) -> list[Tensor]:
    (d_out, out, lse), (q, k, v, block_map, sizes, logical, _) = given, args
    block = k.shape[1] // len(sizes)
    dq, dk, dv = (for_each_head(plan, x, q.shape[2], 2) for x in (q, k, v))
    gradients = [_zero_padding(plan, x, logical * block) for x in (dq, dk, dv)]
    *tensors, out = (_unpadded(x, logical * block) for x in (q, d_out, k, v, out))
    if logical:
        used = block_map[..., : out.shape[2] // block, :logical]
        choices = from_map(plan, *without_repeats(used))
        sides = both_sides(plan, tensors, gradients, choices, sizes[:logical])
        attend_backward(plan, Backward(*sides, out, lse))
    return [dq, sum_groups(plan, dk, k, 2), sum_groups(plan, dv, v, 2)]


_kept = Kept(_allocate_lse, _plan)
_bshd = register_attention(
    "block_sparse_attn_bshd", _Arguments, _check, allocate_like_first, _plan, _plan_backward, _kept
)
