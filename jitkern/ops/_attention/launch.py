"""Dense attention's implementations, and which of them is the fastest for a call."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitkern._builtin import attention as kernels
from jitkern._builtin.attention import SLICE
from jitkern._builtin.block_sparse import TOKEN_AXES
from jitkern._builtin.common import DIMS, ceil_div
from jitkern.ops._attention.in_torch import attend_in_torch, log_sum_exp
from jitkern.ops._attention.keys import mask_rows, quantise, survey_mask
from jitkern.ops._block_sparse.launch import require_near_tokens
from jitkern.ops._block_sparse.pooling import INT8_VALUES
from jitkern.ops._shared.implementations import first_applicable, require
from jitkern.ops._shared.plan import Plan, base2_scale, optional, strides
from jitkern.ops._shared.tile_scheduler import planned_counter

# With fewer tokens, by `is_causal`, or fewer scores in all, quantising costs more than it saves.
LEAST_8BIT_TOKENS, LEAST_8BIT_SCORES = (4096, 8192), 1 << 28
# With fewer queries, by `is_causal`, PyTorch's FlashAttention-2 beats the `mma.sync` kernels.
LEAST_MMA_QUERIES = 2048, 8192
# cuDNN beats the Hopper kernel with fewer queries, as it splits their keys. On small heads it
# starts sooner, which shows up to so many tokens.
LEAST_HOPPER_QUERIES, MOST_SHORT_TOKENS = 16, 2048
# By DIM, the microseconds that a KV tile takes with one warpgroup at work, two or three.
_STEP_TIMES = {64: (0.77, 1.04, 1.44), 128: (0.96, 1.21)}


class Call(NamedTuple):
    """Checked BHSD tensors, of which none is empty."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    is_causal: bool
    scale: float | None
    precision: str
    has_lse: bool
    is_bshd: bool  # the output


def _out_shape(call: Call) -> tuple[int, ...]:
    batch, heads, queries, head_size = call.q.shape
    return (batch, queries, heads, head_size) if call.is_bshd else tuple(call.q.shape)


def _dim(call: Call) -> int:
    """The channels of a kernel's head, of which the last may be padding."""
    return next(dim for dim in DIMS if dim >= call.q.shape[3])


def allocate(call: Call) -> list[Tensor]:
    out = call.q.new_empty(_out_shape(call))
    return [out, out.new_empty(call.q.shape[:3], dtype=torch.float32)] if call.has_lse else [out]


def plan_attention(plan: Plan, call: Call) -> list[Tensor]:
    # Another length or mask takes other kernels, and must not be a miss.
    dtype = str(call.q.dtype).removeprefix("torch.")
    plan.record({"op": kernels.OP, "dtype": dtype, "values": {"DIM": _dim(call)}})
    ours = {"hopper": _hopper, "mma": _mma}
    ranked: dict[str, Callable[[Plan, Call], list[Tensor]]] = {}
    if call.precision == "8bit":
        ranked |= {f"{name}_8bit": partial(ours[name], is_8bit=True) for name in ours}
    ranked |= {name: partial(ours[name], is_8bit=False) for name in ours} | {"torch": _torch}
    return first_applicable(ranked, plan, call, op=kernels.OP)


def _require_8_bits_to_pay(call: Call) -> None:
    (batch, heads, queries, size), (_, key_heads, keys, _) = call.q.shape, call.k.shape
    require(size >= 32, "in a head of under 32, too few errors average out")
    is_long = min(queries * (heads // key_heads), keys) >= LEAST_8BIT_TOKENS[call.is_causal]
    is_large = batch * heads * queries * keys >= LEAST_8BIT_SCORES
    require(is_long and is_large, "16 bits are faster with so few queries or keys")
    if call.mask is not None and heads != key_heads:
        is_shared = mask_rows(call.mask, keys).shape[1] == 1
        require(is_shared, "heads that share their keys need one mask")


def _require_to_beat_torch(call: Call, is_short: bool) -> None:
    """PyTorch is slow with a mask, has no lse, and lays its output out as the query is."""
    like_out = call.q.transpose(1, 2) if call.is_bshd else call.q
    suits_torch = call.mask is None and not call.has_lse and like_out.is_contiguous()
    require(not (is_short and suits_torch), "PyTorch is faster at this length")


def _arguments(
    plan: Plan, call: Call, values: torch.dtype | None
) -> tuple[list[Tensor], dict[str, Any]]:
    """The results to fill, and what every kernel takes, after the passes that come before it.

    `values` is their dtype in 8 bits, or None in 16.
    """
    q, k, v = map(plan.aligned, call[:3])
    (_, heads, queries, head_size), (_, key_heads, keys, _) = q.shape, k.shape
    rows = None if call.mask is None else mask_rows(call.mask, keys)
    mask = survey_mask(plan, rows, is_8bit=values is not None)
    operands = quantise(plan, q, k, v, _dim(call), mask, values) if values else {"k": k, "v": v}
    out = plan.empty(_out_shape(call), q.dtype)
    lse = plan.empty(q.shape[:3], torch.float32) if call.has_lse else None
    return [out] if lse is None else [out, lse], {
        "q": q,
        "out": out,
        "heads": heads,
        "key_heads": key_heads,
        "queries": queries,
        "keys": keys,
        "head_size": head_size,
        "is_causal": int(call.is_causal),
        "scale": base2_scale(call.scale, head_size),
        **strides(TOKEN_AXES, out=out.transpose(1, 2) if call.is_bshd else out),
        **optional(lse=lse),
        **operands,
        **mask,
    }


def _groups(sequences: int, queries: int, dim: int, multiprocessors: int) -> int:
    """The warpgroups that share a work tile. Fewer are slower, but may fill more of the GPU."""

    def time(groups: int) -> float:
        waves = ceil_div(sequences * ceil_div(queries, groups * SLICE), multiprocessors)
        return waves * _STEP_TIMES[dim][groups - 1]

    return min(range(kernels.CONSUMERS[dim], 0, -1), key=time)


def _hopper(plan: Plan, call: Call, is_8bit: bool) -> list[Tensor]:
    kernel = kernels.HOPPER_8BIT if is_8bit else kernels.HOPPER
    variant = kernel.variant(call.q.dtype, DIM=_dim(call))
    batch, heads, queries, _ = call.q.shape
    if is_8bit:
        _require_8_bits_to_pay(call)
    else:
        is_small = _dim(call) == 64 and max(queries, call.k.shape[2]) <= MOST_SHORT_TOKENS
        _require_to_beat_torch(call, is_small or queries < LEAST_HOPPER_QUERIES)
    plan.require(variant)
    results, args = _arguments(plan, call, torch.float8_e4m3fn if is_8bit else None)
    args |= {name: args[name][:, :, None] for name in ("q" if is_8bit else "qkv")}
    args["groups"] = groups = _groups(batch * heads, queries, _dim(call), plan.multiprocessors)
    args["query_tiles"] = ceil_div(queries, groups * SLICE)
    work_tiles = batch * heads * args["query_tiles"]
    blocks = min(work_tiles, plan.multiprocessors)
    counter = planned_counter(plan, work_tiles, blocks)
    plan.launch(variant, blocks, batch_size=batch, counter=counter, **args)
    return results


def _mma(plan: Plan, call: Call, is_8bit: bool) -> list[Tensor]:
    variant = (kernels.MMA_8BIT if is_8bit else kernels.MMA).variant(call.q.dtype, DIM=_dim(call))
    batch, heads, queries, _ = call.q.shape
    if is_8bit:
        _require_8_bits_to_pay(call)
    else:
        _require_to_beat_torch(call, queries < LEAST_MMA_QUERIES[call.is_causal])
        require_near_tokens(call.k, call.v)
    plan.require(variant)
    results, args = _arguments(plan, call, INT8_VALUES if is_8bit else None)
    args |= strides(TOKEN_AXES, **{name: args[name] for name in "qkv"})
    blocks = batch * heads * ceil_div(queries, int(variant.constants["QUERIES"]))
    plan.launch(variant, blocks, **{"key_scales": None, "statistics": None} | args)
    return results


def _torch(plan: Plan, call: Call) -> list[Tensor]:
    tensors = [x for x in call[:4] if x is not None]
    options = 0.0, call.is_causal, call.scale, call.q.shape[1] != call.k.shape[1]

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return attend_in_torch(q, k, v, mask, *options, False, call.is_bshd)[0]

    def sums(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return log_sum_exp(q, k, mask, call.is_causal, call.scale)

    out = plan.made_by(attend, _out_shape(call), call.q.dtype, *tensors)
    if not call.has_lse:
        return [out]
    return [out, plan.made_by(sums, call.q.shape[:3], torch.float32, *tensors)]
