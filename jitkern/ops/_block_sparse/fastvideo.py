"""Block-sparse attention as fastvideo-kernel has it: in either layout, with the lse in base 2."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jitkern.ops._block_sparse.attention import _check_lists, _check_map, _WithLists, _WithMap
from jitkern.ops._block_sparse.backward import Backward, attend_backward, both_sides
from jitkern.ops._block_sparse.keys import prepare_keys
from jitkern.ops._block_sparse.launch import Call, attend, check_qkv
from jitkern.ops._shared.checks import BHSD, BSHD
from jitkern.ops._shared.gradients import for_each_head, register_attention, sum_groups
from jitkern.ops._shared.plan import Plan
from jitkern.ops._shared.registration import like_first


class _Arguments(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    chosen: Tensor  # a map, or with `counts` lists
    counts: Tensor | None
    variable_block_sizes: Tensor
    is_bshd: bool

    def by_head(self, *tensors: Tensor) -> list[Tensor]:
        return [x.transpose(1, 2) if self.is_bshd else x for x in tensors]

    def as_ours(self) -> _WithMap | _WithLists:
        (q, k, v), sizes = self.by_head(self.q, self.k, self.v), self.variable_block_sizes
        if self.counts is None:
            return _WithMap(q, k, v, self.chosen, sizes, None)
        return _WithLists(q, k, v, self.chosen, self.counts, sizes, None)


def _check(args: _Arguments) -> None:
    check_qkv("block_sparse_attn", BSHD if args.is_bshd else BHSD, *args[:3])
    if isinstance(call := args.as_ours(), _WithMap):
        _check_map(call)
    else:
        _check_lists(call)


def _allocate(args: _Arguments) -> tuple[Tensor, Tensor]:
    return like_first(args.q), args.q.new_empty(args.as_ours().q.shape[:3], dtype=torch.float32)


def _plan(plan: Plan, args: _Arguments) -> tuple[Tensor, Tensor]:
    q, k, v = (call := args.as_ours())[:3]
    out, lse = plan.empty(args.q.shape, q.dtype), plan.empty(q.shape[:3], torch.float32)
    if out.numel():
        keys = prepare_keys(plan, k, v, call.variable_block_sizes, call.precision)
        attend(plan, Call(q, keys, args.by_head(out)[0], call.choices(plan), lse=lse), lse_base=2)
    return out, lse


def _plan_backward(plan: Plan, given: Sequence[Tensor], args: _Arguments) -> list[Tensor]:
    (d_out, d_lse, out, lse), call, axis = given, args.as_ours(), 2 if args.is_bshd else 1
    dq, dk, dv = (for_each_head(plan, x, call.q.shape[1], axis) for x in args[:3])
    d_out, out, *gradients = args.by_head(d_out, out, dq, dk, dv)
    tensors = call.q, d_out, call.k, call.v
    sides = both_sides(plan, tensors, gradients, call.choices(plan), call.variable_block_sizes)
    lse, d_lse = _times(plan, lse, math.log(2)), _times(plan, d_lse, 1 / math.log(2))
    attend_backward(plan, Backward(*sides, out, lse, d_lse))
    return [dq, sum_groups(plan, dk, args.k, axis), sum_groups(plan, dv, args.v, axis)]


def _times(plan: Plan, x: Tensor, factor: float) -> Tensor:
    return plan.made_by(lambda x: (x * factor).contiguous(), x.shape, x.dtype, x)


block_sparse_as_fastvideo = register_attention(
    "block_sparse_attn_as_fastvideo", _Arguments, _check, _allocate, _plan, _plan_backward
)
