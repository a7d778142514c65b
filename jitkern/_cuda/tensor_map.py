"""Encodes an array as the 128-byte descriptor that the TMA unit reads."""

import ctypes
from collections.abc import Sequence
from ctypes import c_uint32, c_uint64, c_void_p
from functools import lru_cache

from jitkern._cuda.arguments import Array
from jitkern._cuda.driver import call, device_facts, driver_version
from jitkern._model.dtypes import DTYPES

BYTES = 128

_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE = 0
_L2_PROMOTION_128B = 2
_FILL_WITH_ZEROS = 0
_SMALL_BYTES = 128 << 10


def _innermost_first(ctype: type, values: Sequence[int]) -> object:
    return (ctype * max(len(values), 1))(*reversed(values))  # type: ignore[operator]


@lru_cache(maxsize=256)
def encode(array: Array, box: tuple[int, ...], swizzle: int) -> bytes:
    """A map is a pure function of these, so a cached one is right even for reused memory."""
    # An axis of one element may have any stride, but the driver still checks it.
    strides = [
        stride if n > 1 else 16 for n, stride in zip(array.shape, array.strides, strict=True)
    ]
    space = ctypes.create_string_buffer(2 * BYTES)
    address = ctypes.addressof(space) + -ctypes.addressof(space) % BYTES
    call(
        "cuTensorMapEncodeTiled",
        c_void_p(address),
        DTYPES[array.dtype].tensor_map,
        len(box),
        c_void_p(array.address),
        _innermost_first(c_uint64, array.shape),
        _innermost_first(c_uint64, strides[:-1]),
        _innermost_first(c_uint32, box),
        _innermost_first(c_uint32, [1] * len(box)),
        _NO_INTERLEAVE,
        _SWIZZLES[swizzle],
        _L2_PROMOTION_128B,
        _FILL_WITH_ZEROS,
    )
    encoded = bytearray(ctypes.string_at(address, BYTES))
    if _needs_bit_85_cleared(array):
        encoded[85 // 8] &= ~(1 << 85 % 8)
    return bytes(encoded)


def _needs_bit_85_cleared(array: Array) -> bool:
    """NVIDIA's work-around: on Blackwell, these drivers' maps of a small tensor fault at times."""
    extent = sum((n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True))
    small = extent + 1 < _SMALL_BYTES
    return small and device_facts(array.ordinal).arch >= 100 and driver_version() <= (13, 1)
