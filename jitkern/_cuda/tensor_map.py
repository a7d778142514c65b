"""Encodes an array as the 128-byte descriptor that the TMA unit reads."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from functools import lru_cache

from jitkern._cuda import driver
from jitkern._cuda.arguments import check_mappable
from jitkern._model.dtypes import DTYPES
from jitkern._model.signature import Arg

BYTES = 128

_SMALL_BYTES = 128 << 10

Encoder = Callable[[int, tuple[int, ...], tuple[int, ...]], bytes]


def encoder(arg: Arg, box: Sequence[int], swizzle: int, extents: bool, ordinal: int) -> Encoder:
    """A function from an array's address, shape and strides (in elements) to the parameter.

    That is the map, and with `extents` the shape and strides too, 8 bytes each. It depends on
    nothing else, so a remembered one is right even for memory that has been reused.
    """
    dtype, rank = DTYPES[arg.dtype], len(box)

    def innermost_first(code: str, values: Sequence[int]) -> bytes:
        return struct.pack(f"{len(values)}{code}", *reversed(values))

    @lru_cache(maxsize=256)
    def encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
        steps = [stride * dtype.size for stride in strides]
        check_mappable(arg, shape, steps)
        # An axis of one element may have any stride, but the driver still checks it.
        outer = [step if n > 1 else 16 for n, step in zip(shape, steps[:-1], strict=False)]
        space = ctypes.create_string_buffer(2 * BYTES)
        start = -ctypes.addressof(space) % BYTES
        with driver.entered(driver.primary_context(ordinal)):
            driver.call(
                "cuTensorMapEncodeTiled",
                *(ctypes.byref(space, start), dtype.tensor_map, rank, c_void_p(address)),
                *(innermost_first("Q", shape), innermost_first("Q", outer)),
                *(innermost_first("I", box), innermost_first("I", [1] * rank)),
                *(driver.MAP_NO_INTERLEAVE, driver.MAP_SWIZZLES[swizzle]),
                *(driver.MAP_L2_PROMOTION_128B, driver.MAP_FILL_WITH_ZEROS),
            )
        encoded = bytearray(space.raw[start : start + BYTES])
        span = sum((n - 1) * step for n, step in zip(shape, steps, strict=True)) + 1
        if span < _SMALL_BYTES and _faults_on_small_maps(ordinal):
            encoded[85 // 8] &= ~(1 << 85 % 8)
        return bytes(encoded) + struct.pack(f"{2 * rank}q", *shape, *strides) * extents

    return encode


def _faults_on_small_maps(ordinal: int) -> bool:
    """Blackwell does at times, with these drivers. NVIDIA's work-around is to clear bit 85."""
    return driver.device_facts(ordinal).arch >= 100 and driver.driver_version() <= (13, 1)
