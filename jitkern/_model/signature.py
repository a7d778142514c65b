"""Argument types: the text of a declaration, resolved for one variant."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from jitkern._model.dtypes import DTYPES, parse_dtype

_NO_TYPE = "is not a type such as '*T', '*bf16:16', 'i64' or 'f32'"


class TensorMap(NamedTuple):
    """The type of an argument that is passed as an array and arrives as a TMA tensor map.

    `box` is the block that one copy moves, outermost axis first, as numbers or names of tile
    values and constants. `swizzle` is 0, 32, 64 or 128 bytes; Triton chooses its own.
    """

    dtype: str
    box: Sequence[int | str]
    swizzle: int = 0


class Arg(NamedTuple):
    name: str
    kind: Literal["scalar", "pointer", "tensor_map"]
    dtype: str
    multiple: int = 1  # what the address or the integer is promised to be a multiple of
    box: tuple[int, ...] = ()
    swizzle: int = 0


def resolve_arg(
    name: str, spec: str | TensorMap, types: Mapping[str, str], constants: Mapping[str, object]
) -> Arg:
    try:
        if isinstance(spec, TensorMap):
            return _tensor_map(name, spec, types, constants)
        if not isinstance(spec, str):
            raise ValueError(f"{spec!r:.80} {_NO_TYPE}")
        return Arg(name, *_plain(spec, *types.items()))
    except ValueError as error:
        raise ValueError(f"argument {name!r}: {error}") from None


def _element(spelling: str, types: Mapping[str, str]) -> str:
    if spelling == "T" and "T" not in types:
        raise ValueError("T stands for the variant's dtype, but the kernel declares no dtypes")
    return types.get(spelling) or parse_dtype(spelling)


@lru_cache(maxsize=256)  # declarations repeat a few spellings hundreds of times
def _plain(spec: str, *types: tuple[str, str]) -> tuple[Literal["scalar", "pointer"], str, int]:
    element, colon, alignment = (
        part.strip() for part in spec.strip().removeprefix("*").partition(":")
    )
    aligned = alignment.isascii() and alignment.isdecimal() and len(alignment) <= 4
    if not element.isidentifier() or (colon and not aligned):
        raise ValueError(f"{spec!r:.80} {_NO_TYPE}")
    dtype, multiple = _element(element, dict(types)), int(alignment or 1)
    if multiple.bit_count() != 1:
        raise ValueError(f"the alignment in {spec!r} must be a power of two")
    if "*" in spec:
        return "pointer", dtype, max(multiple, DTYPES[dtype].size)
    if DTYPES[dtype].pack is None:
        raise ValueError(f"a scalar cannot be {dtype}; use f32")
    if multiple > 1 and "int" not in dtype:
        raise ValueError(f"only pointers and integers take an alignment, not {spec!r}")
    return "scalar", dtype, multiple


def _tensor_map(
    name: str, spec: TensorMap, types: Mapping[str, str], constants: Mapping[str, object]
) -> Arg:
    dtype = _element(spec.dtype, types)
    sides = [constants.get(side) if isinstance(side, str) else side for side in spec.box]
    box = tuple(side for side in sides if isinstance(side, int) and side > 0)
    if len(box) != len(sides) or not 1 <= len(box) <= 5:
        raise ValueError(f"box {spec.box} must be 1 to 5 positive numbers or names of constants")
    if DTYPES[dtype].tensor_map is None:
        raise ValueError(f"a tensor map cannot hold {dtype}")
    if spec.swizzle not in (0, 32, 64, 128):
        raise ValueError(f"swizzle must be 0, 32, 64 or 128, not {spec.swizzle!r}")
    row = box[-1] * DTYPES[dtype].size
    if row % 16 or row > (spec.swizzle or row):
        raise ValueError(f"a box row of {row} bytes must be a multiple of 16 within the swizzle")
    return Arg(name, "tensor_map", dtype, 16, box, spec.swizzle)
