"""Checks a launch's grid and arguments, so that a mistake is a Python error and not a fault."""

import operator
import struct
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from jitkern._model.dtypes import DTYPES
from jitkern._model.signature import Arg

MAX_GRID = (2**31 - 1, 65_535, 65_535)


class Array(NamedTuple):
    """A torch tensor or a CuPy array. Strides are in bytes.

    A plan's arrays have no memory yet. Their address counts from a base that each launch gives.
    """

    library: ModuleType
    ordinal: int
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    base: int = 0  # which of them; the first is always address 0
    box: tuple[int, ...] = ()  # for a tensor map, in place of the declared one

    def steps(self) -> tuple[int, ...]:
        """The strides in elements."""
        return tuple(stride // DTYPES[self.dtype].size for stride in self.strides)

    def current_stream(self) -> int:
        if self.library.__name__ == "torch":
            return int(self.library._C._cuda_getCurrentRawStream(self.ordinal))
        return int(self.library.cuda.get_current_stream(self.ordinal).ptr)

    def allocate(self, size: int) -> tuple[object, int]:
        """Stream-ordered memory on the same device: its owner and its address."""
        if self.library.__name__ == "torch":
            memory = self.library.empty(size, dtype=self.library.uint8, device=self.ordinal)
            return memory, memory.data_ptr()
        with self.library.cuda.Device(self.ordinal):
            memory = self.library.cuda.alloc(size)
        return memory, memory.ptr


def check_grid(op: str, grid: object) -> tuple[int, int, int]:
    try:
        dims = [operator.index(n) for n in (grid if isinstance(grid, tuple | list) else [grid])]  # type: ignore[arg-type]
    except TypeError:
        dims = []
    if not 1 <= len(dims) <= 3:
        raise TypeError(f"{op}: the grid must be one to three integers, not {grid!r:.80}")
    x, y, z = dims + [1] * (3 - len(dims))
    if not all(0 <= n <= most for n, most in zip((x, y, z), MAX_GRID, strict=True)):
        raise ValueError(f"{op}: the grid {grid} must lie between 0 and {MAX_GRID}")
    return x, y, z


def in_order(
    op: str, declared: Sequence[Arg], args: Sequence[Any], named: Mapping[str, Any]
) -> tuple[Any, ...]:
    """A launch's arguments, given by position and then by name."""
    rest = [arg.name for arg in declared[len(args) :]]
    if len(args) > len(declared) or named.keys() != set(rest):
        names = ", ".join(arg.name for arg in declared)
        given = f"{len(args)} by position" + f" and {', '.join(named)} by name" * bool(named)
        raise TypeError(f"{op} takes {len(declared)} arguments ({names}), not {given}")
    return *args, *(named[name] for name in rest)


def check_arguments(
    op: str, declared: Sequence[Arg], given: Sequence[Any]
) -> tuple[Array, list[Any]]:
    """The first array, which decides the device and the stream, and every argument's value."""
    values: list[Any] = []
    arrays: list[Array] = []
    for arg, value in zip(declared, given, strict=True):
        try:
            if arg.kind == "scalar":
                values.append(_scalar(arg, value))
            else:
                arrays.append(_array(arg, value))
                values.append(arrays[-1])
                if (here := arrays[-1].ordinal) != (there := arrays[0].ordinal):
                    raise ValueError(f"is on cuda:{here}, but the first array is on cuda:{there}")
        except (TypeError, ValueError) as error:
            raise type(error)(f"{op}: argument {arg.name} {error}") from None
    return arrays[0], values


def _scalar(arg: Arg, value: Any) -> Any:
    code = DTYPES[arg.dtype].pack
    method = "__float__" if "float" in arg.dtype else "__index__"
    # An array of one element has these methods too, but reading it would wait for the device.
    if not hasattr(value, method) or hasattr(value, "__len__"):
        raise TypeError(f"must be a number that fits {arg.dtype}, not {type(value).__name__}")
    try:
        struct.pack(f"={code}", value)
    except (struct.error, OverflowError):
        raise ValueError(f"is {value}, which does not fit {arg.dtype}") from None
    if arg.dtype == "bool" and value not in (0, 1):
        raise ValueError(f"is {value}, which does not fit bool")
    if arg.multiple > 1 and value % arg.multiple:
        raise ValueError(f"must be a multiple of {arg.multiple}, not {value}")
    return value


def _array(arg: Arg, value: Any) -> Array:
    array = value if isinstance(value, Array) else describe_array(value)
    if array.dtype != arg.dtype:
        raise ValueError(f"must hold {arg.dtype}, not {array.dtype}")
    if array.address % arg.multiple:
        raise ValueError(f"must be aligned to {arg.multiple} bytes; it is at {array.address:#x}")
    if arg.kind == "tensor_map":
        check_mappable(arg, array.shape, array.strides)
    return array


def describe_array(value: Any) -> Array:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(value, torch.Tensor):
        if not value.is_cuda:
            raise ValueError(f"must be on a CUDA device, not on {value.device}")
        if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(
                f"is a {type(value).__name__}, which has no memory of its own; "
                "to trace a kernel, register its launch as a torch.library op"
            )
        if value.is_neg():
            raise ValueError("is a view whose memory holds its negation; pass its .resolve_neg()")
        dtype, size = str(value.dtype).removeprefix("torch."), value.element_size()
        strides = tuple(stride * size for stride in value.stride())
        return Array(torch, value.get_device(), value.data_ptr(), dtype, (*value.shape,), strides)
    if cupy is not None and isinstance(value, cupy.ndarray):
        address = value.data.ptr
        return Array(cupy, value.device.id, address, value.dtype.name, value.shape, value.strides)
    raise TypeError(f"must be a torch tensor or a CuPy array, not {type(value).__name__}")


def check_mappable(arg: Arg, shape: Sequence[int], strides: Sequence[int]) -> None:
    if len(shape) != len(arg.box) or not all(0 < n < 2**31 for n in shape):
        raise ValueError(f"must have {len(arg.box)} axes of 1 to 2**31 - 1 elements, not {shape}")
    if shape[-1] > 1 and strides[-1] != DTYPES[arg.dtype].size:
        raise ValueError("must be dense along its last axis")
    outer = [stride for n, stride in zip(shape[:-1], strides, strict=False) if n > 1]
    if not all(stride % 16 == 0 and 0 <= stride < 2**40 for stride in outer):
        raise ValueError(f"must have outer strides that are multiples of 16 bytes, not {strides}")
