"""Block-sparse attention, from a bool map or from index lists."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitkern.ops._block_sparse.backward import Results, Side, attend_backward
from jitkern.ops._block_sparse.choices import (
    MAP_AXES,
    Choices,
    as_bits,
    from_lists,
    from_map,
    with_all_axes,
    without_repeats,
)
from jitkern.ops._block_sparse.keys import check_precision, parse_precision, prepare_keys
from jitkern.ops._block_sparse.launch import as_int32, attend, check_blocks, check_qkv
from jitkern.ops._shared.checks import (
    BHSD,
    INTEGERS,
    MAX_COUNT,
    check_gpu_inputs,
    check_scale,
    check_tensor,
    whole_number,
)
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


def _check_map(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_map: Tensor,
    sizes: Tensor,
    scale: float | None,
    precision: str,
) -> None:
    op = "block_sparse_attn"
    check_qkv(op, BHSD, q, k, v)
    block = check_blocks(op, q, k, sizes)
    check_tensor(op, "block_map", block_map, MAP_AXES, [torch.bool])
    check_gpu_inputs(op, q, k, v, block_map, sizes)
    check_choices(op, "block_map", block_map, q, [q.shape[2] // block, sizes.shape[0]])
    check_scale(op, scale)
    check_precision(op, precision, q, k, v)


def _check_lists(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    idx: Tensor,
    num: Tensor,
    sizes: Tensor,
    scale: float | None,
    precision: str,
) -> None:
    op = "block_sparse_attn_from_indices"
    check_qkv(op, BHSD, q, k, v)
    block = check_blocks(op, q, k, sizes)
    check_tensor(op, "q2k_idx", idx, (*MAP_AXES[:3], "entries"), INTEGERS)
    check_tensor(op, "q2k_num", num, MAP_AXES[:3], INTEGERS)
    check_gpu_inputs(op, q, k, v, idx, num, sizes)
    check_choices(op, "q2k_idx", idx, q, [q.shape[2] // block, idx.shape[3]])
    if num.shape != idx.shape[:3]:
        raise ValueError(f"{op}: q2k_num must be {list(idx.shape[:3])}, not {list(num.shape)}")
    whole_number("the length of a list in q2k_idx", idx.shape[3], 0, MAX_COUNT // 8)
    check_scale(op, scale)
    check_precision(op, precision, q, k, v)


def _allocate(q: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return like_first(q), q.new_empty(q.shape[:3], dtype=torch.float32)


def _choices_of_map(plan: Plan, block_map: Tensor, sizes: Tensor) -> Choices:
    return from_map(plan, *without_repeats(block_map))


def _choices_of_lists(plan: Plan, idx: Tensor, num: Tensor, sizes: Tensor) -> Choices:
    idx, num = (as_int32(plan, x) for x in without_repeats(idx, num))
    return from_lists(idx, num, len(sizes))


def _plan(choose: Callable[..., Choices], plan: Plan, *args: Any) -> tuple[Tensor, Tensor]:
    q, k, v, *choice, sizes, scale, precision = args
    choices = choose(plan, *choice, sizes)
    out, lse = plan.empty(q.shape, q.dtype), plan.empty(q.shape[:3], torch.float32)
    if out.numel():
        attend(plan, q, prepare_keys(plan, k, v, sizes, precision), out, choices, scale, lse=lse)
    return out, lse


def _plan_backward(
    choose: Callable[..., Choices], plan: Plan, given: Sequence[Tensor], *args: Any
) -> list[Tensor]:
    (d_out, d_lse, out, lse), (q, k, v, *choice, sizes, scale, _) = given, args
    dq, dk, dv = gradients = [for_each_head(plan, x, q.shape[1], 1) for x in (q, k, v)]
    choices, results = choose(plan, *choice, sizes), Results(out, lse, d_lse)
    fill_gradients(plan, (q, d_out, k, v), gradients, results, choices, sizes, scale)
    return [dq, sum_groups(plan, dk, k, 1), sum_groups(plan, dv, v, 1)]


def fill_gradients(
    plan: Plan,
    tensors: Sequence[Tensor],
    gradients: Sequence[Tensor],
    results: Results,
    choices: Choices,
    sizes: Tensor,
    scale: float | None = None,
) -> None:
    q, d_out, k, v = map(plan.aligned, tensors)
    queries, keys = Side(q, d_out, gradients[:1]), Side(k, v, gradients[1:], as_int32(plan, sizes))
    attend_backward(plan, queries, keys, results, as_bits(plan, choices, len(sizes)), scale)


_with_map = register_attention(
    "block_sparse_attn(Tensor q, Tensor k, Tensor v, Tensor block_map, "
    "Tensor variable_block_sizes, float? scale, str precision='16bit') -> (Tensor, Tensor)",
    check=_check_map,
    allocate=_allocate,
    plan=partial(_plan, _choices_of_map),
    backward=partial(_plan_backward, _choices_of_map),
)
_with_lists = register_attention(
    "block_sparse_attn_from_indices(Tensor q, Tensor k, Tensor v, Tensor q2k_idx, Tensor q2k_num, "
    "Tensor variable_block_sizes, float? scale, str precision='16bit') -> (Tensor, Tensor)",
    check=_check_lists,
    allocate=_allocate,
    plan=partial(_plan, _choices_of_lists),
    backward=partial(_plan_backward, _choices_of_lists),
)
