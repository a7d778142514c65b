"""The checks that every op makes on its inputs."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from jitkern._builtin.common import ATTENTION_DTYPES, DIMS, ceil_div
from jitkern.ops._shared.implementations import explanation_for, require

Triple = tuple[int, int, int]

MAX_COUNT = 2**31 - 1
MAX_SCALE = 1e30

HALF_DTYPES = tuple(getattr(torch, name) for name in ATTENTION_DTYPES)
INTEGERS = (
    *(torch.int32, torch.int64, torch.int16, torch.int8),
    *(torch.uint8, torch.uint16, torch.uint32),
)
BHSD = ("batch", "heads", "tokens", "dim")
BSHD = ("batch", "tokens", "heads", "dim")
RASTER = ("batch", "T", "H", "W", "heads", "dim")


def on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda or explanation_for(tensor) is not None


def needs_gradient(*args: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)


def check_tensor(
    op: str, name: str, tensor: Tensor, layout: Sequence[str], dtypes: Collection[torch.dtype]
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        accepted = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise ValueError(f"{op}: {name} must be {accepted}, not {tensor.dtype}")
    if tensor.dim() != len(layout):
        raise ValueError(f"{op}: {name} must be [{', '.join(layout)}], not {list(tensor.shape)}")


def check_gpu_inputs(op: str, *tensors: Tensor) -> None:
    """All on one CUDA device."""
    device = tensors[0].device
    for tensor in tensors:
        if not on_gpu(tensor) or tensor.device != device:
            places = ", ".join(str(tensor.device) for tensor in tensors)
            raise ValueError(f"{op} takes tensors on one CUDA device, not on {places}")


def check_alike(op: str, names: str, first: Tensor, *others: Tensor) -> None:
    shape, dtype = first.shape, first.dtype
    for other in others:
        if other.shape != shape or other.dtype != dtype:
            found = ", ".join(f"{list(x.shape)} {x.dtype}" for x in (first, *others))
            raise ValueError(f"{op}: {names} must have one shape and dtype, not {found}")


def check_head_size(op: str, q: Tensor, sizes: Sequence[int] = DIMS) -> None:
    if q.shape[-1] not in sizes:
        accepted = f"{', '.join(map(str, sizes[:-1]))} or {sizes[-1]}"
        raise ValueError(f"{op} takes a head size of {accepted}, not {q.shape[-1]}")


def check_scale(op: str, scale: float | None) -> None:
    if scale is not None and not -MAX_SCALE <= scale <= MAX_SCALE:
        raise ValueError(f"{op}: scale must lie within ±{MAX_SCALE}, not {scale}")


def require_positive(scale: float | None) -> None:
    """The Hopper kernels scale after masking with -inf, which only a positive scale preserves."""
    require(scale is None or scale > 1 / MAX_SCALE, "it needs a positive scale")


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    """`value` as an int. A symbolic size stays symbolic."""
    if not isinstance(value, int | torch.SymInt):
        if not hasattr(value, "__index__"):
            raise ValueError(f"{name} must be an integer, not {value!r}")
        value = operator.index(value)
    if not least <= value <= most:
        raise ValueError(f"{name} must be between {least} and {most}, not {value}")
    return value  # type: ignore[no-any-return]


def triple(name: str, value: Any) -> Triple:
    """Three positive sizes, for T, H and W."""
    if not hasattr(value, "__len__") or len(value) != 3:
        raise ValueError(f"{name} must be three positive integers (T, H, W), not {value!r}")
    t, h, w = value
    if type(t) is type(h) is type(w) is int and t > 0 and h > 0 and w > 0:
        return t, h, w
    t, h, w = (whole_number(f"each size of {name}", size, 1, MAX_COUNT) for size in value)
    return t, h, w


def tile_counts(lengths: Sequence[int], sides: Sequence[int]) -> tuple[int, ...]:
    """How many tiles of these sides cover each of these lengths."""
    return tuple([ceil_div(n, side) for n, side in zip(lengths, sides, strict=True)])
