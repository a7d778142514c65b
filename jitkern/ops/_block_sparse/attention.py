"""Block-sparse attention, from a bool map or from index lists."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jitkern.ops._block_sparse.backward import Backward, attend_backward, both_sides
from jitkern.ops._block_sparse.choices import (
    MAP_AXES,
    Choices,
    from_lists,
    from_map,
    with_all_axes,
    without_repeats,
)
from jitkern.ops._block_sparse.keys import check_precision, parse_precision, prepare_keys
from jitkern.ops._block_sparse.launch import Call, as_int32, attend, check_blocks, check_qkv
from jitkern.ops._shared import checks
from jitkern.ops._shared.checks import BHSD, INTEGERS, MAX_COUNT
from jitkern.ops._shared.gradients import for_each_head, register_attention, sum_groups
from jitkern.ops._shared.plan import Plan
from jitkern.ops._shared.registration import like_first


def block_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_map: Tensor,
    variable_block_sizes: Tensor,
    scale: float | None = None,
    *,
    precision: str = "16bit",
) -> tuple[Tensor, Tensor]:
    """`(out, lse)` of BHSD attention in which a query sees the real keys of its chosen blocks.

    `block_map` is bool `[B, H, Nq, Nk]`, and `variable_block_sizes` counts the real keys at the
    front of each block. A query that sees no key gives zeros, and an `lse` of -inf. With
    `precision="8bit"` the matmuls run in INT8 and FP8, which is faster and less accurate.
    """
    scale, precision = None if scale is None else float(scale), parse_precision(precision)
    return _with_map(q, k, v, with_all_axes(block_map), variable_block_sizes, scale, precision)


def block_sparse_attn_from_indices(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q2k_idx: Tensor,
    q2k_num: Tensor,
    variable_block_sizes: Tensor,
    scale: float | None = None,
    *,
    precision: str = "16bit",
) -> tuple[Tensor, Tensor]:
    """`block_sparse_attn` from lists `[B, H, Nq, M]` of distinct blocks, in any order.

    The first `q2k_num[b, h, i]` entries of a list count.
    """
    scale, precision = None if scale is None else float(scale), parse_precision(precision)
    return _with_lists(q, k, v, q2k_idx, q2k_num, variable_block_sizes, scale, precision)


def check_choices(op: str, name: str, x: Tensor, q: Tensor, rest: list[int]) -> None:
    batch, heads = q.shape[:2]
    if x.shape[0] not in (1, batch) or x.shape[1] not in (1, heads) or list(x.shape[2:]) != rest:
        raise ValueError(
            f"{op}: {name} must be {[batch, heads, *rest]}, or have 1 for batch or heads, "
            f"not {list(x.shape)}"
        )


class _WithMap(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    block_map: Tensor
    variable_block_sizes: Tensor
    scale: float | None
    precision: str = "16bit"

    def choices(self, plan: Plan) -> Choices:
        return from_map(plan, *without_repeats(self.block_map))


class _WithLists(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    q2k_idx: Tensor
    q2k_num: Tensor
    variable_block_sizes: Tensor
    scale: float | None
    precision: str = "16bit"

    def choices(self, plan: Plan) -> Choices:
        idx, num = (as_int32(plan, x) for x in without_repeats(self.q2k_idx, self.q2k_num))
        return from_lists(idx, num, len(self.variable_block_sizes))


def _check_map(args: _WithMap) -> None:
    op, (q, k, v, block_map, sizes, scale, precision) = "block_sparse_attn", args
    check_qkv(op, BHSD, q, k, v)
    block = check_blocks(op, q, k, sizes)
    checks.check_tensor(op, "block_map", block_map, MAP_AXES, [torch.bool])
    checks.check_gpu_inputs(op, q, k, v, block_map, sizes)
    check_choices(op, "block_map", block_map, q, [q.shape[2] // block, sizes.shape[0]])
    checks.check_scale(op, scale)
    check_precision(op, precision, q, k, v)


def _check_lists(args: _WithLists) -> None:
    op, (q, k, v, idx, num, sizes, scale, precision) = "block_sparse_attn_from_indices", args
    check_qkv(op, BHSD, q, k, v)
    block = check_blocks(op, q, k, sizes)
    checks.check_tensor(op, "q2k_idx", idx, (*MAP_AXES[:3], "entries"), INTEGERS)
    checks.check_tensor(op, "q2k_num", num, MAP_AXES[:3], INTEGERS)
    checks.check_gpu_inputs(op, q, k, v, idx, num, sizes)
    check_choices(op, "q2k_idx", idx, q, [q.shape[2] // block, idx.shape[3]])
    if num.shape != idx.shape[:3]:
        raise ValueError(f"{op}: q2k_num must be {list(idx.shape[:3])}, not {list(num.shape)}")
    checks.whole_number("the length of a list in q2k_idx", idx.shape[3], 0, MAX_COUNT // 8)
    checks.check_scale(op, scale)
    check_precision(op, precision, q, k, v)


def _allocate(args: _WithMap | _WithLists) -> tuple[Tensor, Tensor]:
    return like_first(args.q), args.q.new_empty(args.q.shape[:3], dtype=torch.float32)


def _plan(plan: Plan, args: _WithMap | _WithLists) -> tuple[Tensor, Tensor]:
    q, choices = args.q, args.choices(plan)
    out, lse = plan.empty(q.shape, q.dtype), plan.empty(q.shape[:3], torch.float32)
    if out.numel():
        keys = prepare_keys(plan, args.k, args.v, args.variable_block_sizes, args.precision)
        attend(plan, Call(q, keys, out, choices, args.scale, lse))
    return out, lse


def _plan_backward(
    plan: Plan, given: Sequence[Tensor], args: _WithMap | _WithLists
) -> list[Tensor]:
    (d_out, d_lse, out, lse), (q, k, v), sizes = given, args[:3], args.variable_block_sizes
    dq, dk, dv = gradients = [for_each_head(plan, x, q.shape[1], 1) for x in (q, k, v)]
    sides = both_sides(plan, (q, d_out, k, v), gradients, args.choices(plan), sizes)
    attend_backward(plan, Backward(*sides, out, lse, d_lse, args.scale))
    return [dq, sum_groups(plan, dk, k, 1), sum_groups(plan, dv, v, 1)]


_with_map = register_attention(
    "block_sparse_attn", _WithMap, _check_map, _allocate, _plan, _plan_backward
)
_with_lists = register_attention(
    "block_sparse_attn_from_indices", _WithLists, _check_lists, _allocate, _plan, _plan_backward
)
