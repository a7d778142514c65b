"""Neighbourhood attention in one, two and three dimensions, with NATTEN's interface."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitkern._builtin.neighborhood import HEAD_SIZES
from jitkern.ops._neighborhood.axis import Axis
from jitkern.ops._neighborhood.backward import attend_backward
from jitkern.ops._neighborhood.heads import attend_padded, fit_kernels, kernel_sizes
from jitkern.ops._neighborhood.launch import Call, attend, on_three_axes
from jitkern.ops._shared import checks
from jitkern.ops._shared.checks import BSHD, HALF_DTYPES, MAX_COUNT
from jitkern.ops._shared.gradients import differentiable, register_backward
from jitkern.ops._shared.plan import Plan
from jitkern.ops._shared.registration import autocast, like_first, register

Sizes = int | Sequence[int]
Flags = bool | Sequence[bool]

MAX_LENGTH = 2**30  # of an axis, so that the kernels can add two positions

_DTYPES = (*HALF_DTYPES, torch.float32)
_GRIDS = {1: ("tokens",), 2: ("H", "W"), 3: ("T", "H", "W")}
_TUNING_KEYWORDS = frozenset(
    {
        *("attention_kwargs", "backend", "kernel_schedule", "run_persistent_kernel"),
        *("q_tile_shape", "kv_tile_shape", "torch_compile", "backward_kv_splits"),
        *("backward_q_tile_shape", "backward_kv_tile_shape", "backward_use_pt_reduction"),
    }
)


def _for_rank(rank: int) -> Any:
    op, grid = f"na{rank}d", ", ".join(_GRIDS[rank])

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = 1,
        dilation: Sizes | None = 1,
        is_causal: Flags | None = False,
        scale: float | None = None,
        additional_keys: Tensor | None = None,
        additional_values: Tensor | None = None,
        *,
        return_lse: bool = False,
        **tuning: object,
    ) -> Any:
        for name in tuning:
            if name not in _TUNING_KEYWORDS:
                raise TypeError(f"{op}() got an unexpected keyword argument {name!r}")
        out, lse = (with_options if fit_kernels(query, value) else _with_any_heads)(
            *(
                query,
                key,
                value,
                *parse_options(op, rank, kernel_size, stride, dilation, is_causal),
            ),
            None if scale is None else float(scale),
            *(additional_keys, additional_values, bool(return_lse)),
        )
        return (out, lse) if return_lse else out

    attention.__name__ = attention.__qualname__ = op
    attention.__doc__ = f"""Neighbourhood attention on `[B, {grid}, heads, D]` tensors.

    Each of `kernel_size`, `stride`, `dilation` and `is_causal` is one value, or one for each axis.
    Every query also sees `additional_keys`, `[B, S, key heads, D]`. With `return_lse` the result is
    a pair, whose second is the softmax's log-sum-exp. NATTEN's tuning keywords have no effect.
    """
    return attention


na1d, na2d, na3d = map(_for_rank, _GRIDS)


def parse_options(
    op: str, rank: int, window: Sizes, stride: Sizes | None, dilation: Sizes | None, causal: Any
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], tuple[bool, ...]]:
    """With one value for each axis."""
    return (
        _sizes(op, "kernel_size", window, rank),
        _sizes(op, "stride", 1 if stride is None else stride, rank),
        _sizes(op, "dilation", 1 if dilation is None else dilation, rank),
        _flags(op, False if causal is None else causal, rank),
    )


def check_tensors(query: Tensor, key: Tensor, value: Tensor) -> None:
    """Whether any window takes these."""
    options = parse_options(_OP, min(max(query.ndim - 3, 1), 3), 1, 1, 1, False)
    _check_any_heads(_Arguments(query, key, value, *options, None, None, None, False))


def _per_axis(op: str, name: str, value: Any, rank: int) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(f"{op}: {name} must be one value or {rank}, not {value!r:.80}")
    return tuple(value)


def _sizes(op: str, name: str, value: Any, rank: int) -> tuple[int, ...]:
    if type(value) is int and value > 0:
        return (value,) * rank
    sizes = _per_axis(op, name, value, rank)
    return tuple([checks.whole_number(f"{op}: {name}", size, 1, MAX_LENGTH) for size in sizes])


def _flags(op: str, value: Any, rank: int) -> tuple[bool, ...]:
    flags = _per_axis(op, "is_causal", value, rank)
    for flag in flags:
        if flag not in (False, True):
            raise ValueError(f"{op}: is_causal must be True or False on each axis, not {flag!r}")
    return tuple([bool(flag) for flag in flags])


class _Arguments(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    is_causal: tuple[bool, ...]
    scale: float | None
    additional_keys: Tensor | None
    additional_values: Tensor | None
    return_lse: bool

    @property
    def lse_shape(self) -> Sequence[int]:
        return self.query.shape[:-1] if self.return_lse else (0,)

    def axes(self) -> list[Axis]:
        options = self.kernel_size, self.stride, self.dilation, self.is_causal
        return list(map(Axis, self.query.shape[1:-2], *options))


def _with_any_heads(*given: Any) -> tuple[Tensor, Tensor]:
    args = _Arguments(*(autocast(given) if torch.is_autocast_enabled("cuda") else given))
    _check_any_heads(args)

    def attend(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        options: Sequence[Any] = *args[3:7], *rest, args.return_lse
        return with_options(q, k, v, *options)

    return attend_padded(attend, *args[:3], *args[7:10])


def _check(args: _Arguments) -> None:
    _check_any_heads(args)
    checks.check_alike(_OP, "key and value", args.key, args.value)
    checks.check_head_size(_OP, args.query, kernel_sizes(args.query))


def _check_any_heads(args: _Arguments) -> None:
    query, key, value, kernel_size, stride, dilation, _, scale, more_k, more_v, _ = args
    op, names = f"na{len(kernel_size)}d", _GRIDS[len(kernel_size)]
    for name, x in (("query", query), ("key", key), ("value", value)):
        checks.check_tensor(op, name, x, ("batch", *names, "heads", "dim"), _DTYPES)
    checks.check_gpu_inputs(op, query, key, value)
    _check_values(op, "key", key, "value", value)
    if not (0 < query.shape[-1] <= HEAD_SIZES[-1] and value.shape[-1] > 0):
        raise ValueError(
            f"{op} takes a head size of 1 to {HEAD_SIZES[-1]} for query, and of at least 1 for "
            f"value, not {query.shape[-1]} and {value.shape[-1]}"
        )
    checks.check_scale(op, scale)
    batch, *grid, heads, dim = query.shape
    key_heads = key.shape[-2]
    if list(key.shape) != [batch, *grid, key_heads, dim] or key.dtype != query.dtype:
        raise ValueError(
            f"{op}: key may differ from query only in its heads, but query is "
            f"{list(query.shape)} {query.dtype} and key is {list(key.shape)} {key.dtype}"
        )
    if key_heads != heads and (key_heads == 0 or heads % key_heads):
        raise ValueError(f"{op}: key's {key_heads} heads must divide query's {heads}")
    if query.numel() > MAX_COUNT * dim:
        raise ValueError(f"{op} takes at most {MAX_COUNT} queries over all heads and batches")
    for name, *settings in zip(names, grid, kernel_size, stride, dilation, strict=True):
        _check_axis(f"{op}: on axis {name}," if len(names) > 1 else f"{op}:", *settings)
    if more_k is not None or more_v is not None:
        _check_additional(op, key, value, more_k, more_v)


def _check_values(op: str, key_name: str, key: Tensor, name: str, value: Tensor) -> None:
    if value.shape[:-1] != key.shape[:-1] or value.dtype != key.dtype:
        raise ValueError(
            f"{op}: {name} may differ from {key_name} only in its head size, but {key_name} is "
            f"{list(key.shape)} {key.dtype} and {name} is {list(value.shape)} {value.dtype}"
        )


def _check_axis(where: str, length: int, window: int, stride: int, dilation: int) -> None:
    if length > MAX_LENGTH:
        raise ValueError(f"{where} the length must be at most {MAX_LENGTH}, not {length}")
    if not 1 <= stride <= window:
        raise ValueError(f"{where} stride must be 1 to kernel_size, {window}, not {stride}")
    if not window <= window * dilation <= length:
        raise ValueError(
            f"{where} kernel_size times dilation must be at most the length, {length}, "
            f"not {window} x {dilation}"
        )


def _check_additional(
    op: str, key: Tensor, value: Tensor, keys: Tensor | None, values: Tensor | None
) -> None:
    if keys is None or values is None:
        raise ValueError(f"{op} takes both additional_keys and additional_values, or neither")
    checks.check_tensor(op, "additional_keys", keys, BSHD, (key.dtype,))
    checks.check_tensor(op, "additional_values", values, BSHD, (key.dtype,))
    checks.check_gpu_inputs(op, key, keys, values)
    _check_values(op, "additional_keys", keys, "additional_values", values)
    if values.shape[-1] != value.shape[-1]:
        raise ValueError(
            f"{op}: additional_values must have value's head size, {value.shape[-1]}, "
            f"not {values.shape[-1]}"
        )
    shape = [key.shape[0], keys.shape[1], *key.shape[-2:]]
    if list(keys.shape) != shape or keys.shape[1] > MAX_LENGTH:
        raise ValueError(
            f"{op}: additional_keys must have key's batch, heads and dim, as in {shape}, and at "
            f"most {MAX_LENGTH} tokens, not {list(keys.shape)}"
        )


def _allocate(args: _Arguments) -> tuple[Tensor, Tensor]:
    return like_first(args.query), args.query.new_empty(args.lse_shape, dtype=torch.float32)


def _plan(plan: Plan, args: _Arguments) -> tuple[Tensor, Tensor]:
    out = plan.empty(args.query.shape, args.query.dtype)
    lse = plan.empty(args.lse_shape, torch.float32)
    (q, k, v), axes = on_three_axes(args[:3], args.axes())
    more = args.additional_keys, args.additional_values
    attend(plan, Call(q, k, v, axes, out, args.scale, *more, lse if args.return_lse else None))
    return out, lse


def _plan_backward(plan: Plan, given: Sequence[Tensor], args: _Arguments) -> list[Tensor]:
    more = [x for x in (args.additional_keys, args.additional_values) if x is not None]
    return attend_backward(plan, given, args[:3], more, args.axes(), args.scale)


def _train(args: _Arguments) -> tuple[Tensor, Tensor]:
    """The backward pass needs the lse, whether or not the caller does."""
    out, lse = _with_lse(args._replace(return_lse=True))
    return out, lse if args.return_lse else lse.detach().new_empty([0])


def _forward(args: _Arguments) -> tuple[tuple[Tensor, Tensor], Sequence[Tensor], _Arguments]:
    return (outputs := with_options(*args)), outputs, args


_OP = "neighborhood_attention"
_with_lse = differentiable(
    _OP, _forward, register_backward(_OP, _Arguments, _check, _plan_backward)
)
with_options = register(_OP, _Arguments, _check, _allocate, _plan, _train, autocasts=True)
