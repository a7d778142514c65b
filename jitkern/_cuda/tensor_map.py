"""Encodes an array as the 128-byte descriptor that the TMA unit reads."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from functools import lru_cache
from typing import cast

from jitkern._cuda import driver
from jitkern._cuda.arguments import check_mappable
from jitkern._model.dtypes import DTYPES
from jitkern._model.signature import Arg

BYTES = 128

_SMALL_BYTES = 128 << 10

Sizes = Sequence[int]
Encoder = Callable[[int, tuple[int, ...], tuple[int, ...]], bytes]


def encoder(arg: Arg, box: Sequence[int], swizzle: int, extents: bool, ordinal: int) -> Encoder:
    """A function from an array's address, shape and strides (in elements) to the parameter.

    That is the map, and with `extents` the shape and strides too, 8 bytes each. It depends on
    nothing else, so a remembered one is right even for memory that has been reused.
    """
    dtype = DTYPES[arg.dtype]
    element = cast(int, dtype.tensor_map), dtype.size

    @lru_cache(maxsize=256)
    def encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
        check_mappable(arg, shape, [stride * dtype.size for stride in strides])
        encoded = encode_map(ordinal, element, address, shape, strides, box, swizzle)
        return encoded + pack_extents(shape, strides) * extents

    return encode


def pack_extents(shape: Sizes, strides: Sizes) -> bytes:
    return struct.pack(f"{2 * len(shape)}q", *shape, *strides)


def encode_map(
    ordinal: int,
    element: tuple[int, int],  # its CUtensorMapDataType and its bytes
    address: int,
    shape: Sizes,
    strides: Sizes,
    box: Sizes,
    swizzle: int,
    fill: int = driver.MAP_FILL_WITH_ZEROS,
    im2col: tuple[Sizes, Sizes, Sizes] | None = None,  # lower and upper corners, and steps
) -> bytes:
    """All sizes count elements, with the outermost axis first."""

    def innermost_first(code: str, values: Sizes) -> bytes:
        return struct.pack(f"{len(values)}{code}", *reversed(values))

    steps = [stride * element[1] for stride in strides]
    # An axis of one element may have any stride, but the driver still checks it.
    outer = [step if n > 1 else 16 for n, step in zip(shape, steps[:-1], strict=False)]
    if im2col:
        lower, upper, pixel_steps = (innermost_first("i", values) for values in im2col)
        copied: tuple[object, ...] = lower, upper, box[1], box[0], pixel_steps
    else:
        copied = innermost_first("I", box), innermost_first("I", [1] * len(shape))
    space = ctypes.create_string_buffer(2 * BYTES)
    start = -ctypes.addressof(space) % BYTES
    with driver.entered(driver.primary_context(ordinal)):
        driver.call(
            "cuTensorMapEncodeIm2col" if im2col else "cuTensorMapEncodeTiled",
            *(ctypes.byref(space, start), element[0], len(shape), c_void_p(address)),
            *(innermost_first("Q", shape), innermost_first("Q", outer), *copied),
            *(driver.MAP_NO_INTERLEAVE, driver.MAP_SWIZZLES[swizzle]),
            *(driver.MAP_L2_PROMOTION_128B, fill),
        )
    encoded = bytearray(space.raw[start : start + BYTES])
    span = sum((n - 1) * step for n, step in zip(shape, steps, strict=True)) + 1
    if span < _SMALL_BYTES and _faults_on_small_maps(ordinal):
        encoded[85 // 8] &= ~(1 << 85 % 8)
    return bytes(encoded)


def _faults_on_small_maps(ordinal: int) -> bool:
    """Blackwell does at times, with these drivers. NVIDIA's work-around is to clear bit 85."""
    return driver.device_facts(ordinal).arch >= 100 and driver.driver_version() <= (13, 1)
