"""A `TensorDescriptor` that was made on the host, as the parameters that its kernel takes."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.tools.tensor_descriptor import TensorDescriptor

from jitkern._cuda import driver
from jitkern._cuda.tensor_map import encode_map, pack_extents
from jitkern._model.signature import Arg


def rank_of(kind: str) -> int:
    """Of a type such as `tensordesc<bf16[64, 64]>`. An im2col descriptor states its own."""
    if stated := re.search(r"input_rank=(\d+)", kind):
        return int(stated[1])
    return kind.partition("]")[0].count(",") + 1


def without_tma(place: str, name: str, kind: str) -> Iterator[tuple[str, Arg]]:
    """Before sm_90, Triton passes the fields one by one, and then shape and strides again."""

    def sizes(field: str, dtype: str) -> Iterator[tuple[str, Arg]]:
        for axis in range(rank_of(kind)):
            yield f"{place}.{field}[{axis}]", Arg(name, "scalar", dtype)

    yield f"{place}.base", Arg(name, "pointer", "uint8")
    yield from (*sizes("shape", "int64"), *sizes("strides", "int64"))
    yield f"{place}.padding == 'nan'", Arg(name, "scalar", "bool")
    if hasattr(TensorDescriptor, "round_f32_to_tf32"):
        yield f"{place}.round_f32_to_tf32", Arg(name, "scalar", "bool")
    yield from (*sizes("shape", "int32"), *sizes("strides", "int64"))


def encoder(layout: Mapping[str, Any], swizzle: int, ordinal: int) -> Callable[[Any], bytes]:
    """A function from a descriptor to its tensor map, shape and strides. Triton gives `layout`."""

    @lru_cache(maxsize=256)
    def encode(
        address: int, shape: Any, strides: Any, padding: str, tf32: bool, im2col: Any
    ) -> bytes:
        kind = driver.MAP_TF32 if tf32 else TMA_DTYPE_DEVICE_TO_HOST[layout["elem_type"]]
        fill = driver.MAP_FILL_WITH_NANS if padding == "nan" else driver.MAP_FILL_WITH_ZEROS
        elements = (*shape[:-1], shape[-1] * (2 if layout["fp4_padded"] else 1))
        array = (kind, layout["elem_size"]), address, elements, strides
        encoded = encode_map(ordinal, *array, layout["block_size"], swizzle, fill, im2col)
        return encoded + pack_extents(shape, strides)

    def encode_descriptor(one: Any) -> bytes:
        im2col = None
        if layout.get("is_im2col"):
            corners = one.pixel_box_lower_corner, one.pixel_box_upper_corner
            im2col = *map(tuple, corners), tuple(one.element_strides or [1] * len(one.shape))
        extents, tf32 = (
            (tuple(one.shape), tuple(one.strides)),
            getattr(one, "round_f32_to_tf32", False),
        )
        return encode(one.base.data_ptr(), *extents, one.padding, tf32, im2col)

    return encode_descriptor
