"""What autotuning may try for the portable attention kernels.

Each is a tile of queries, the keys in a step, the warps, the pipeline's stages, and a cap on the
registers. A cap of 168 or 128 lets a third or a fourth block of four warps onto a multiprocessor.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jitkern._model.arch import limits_of

Config = dict[str, int | None]

# For each default box of 64 keys: one of 32, one of 128, and another of 64.
_BOXES = {
    (1, 8, 8): ((1, 4, 8), (1, 8, 16), (2, 2, 16)),
    (2, 2, 16): ((1, 2, 16), (2, 4, 16), (1, 8, 8)),
    (1, 1, 64): ((1, 1, 32), (1, 1, 128), (1, 1, 64)),
}


class _Shape(NamedTuple):
    queries: int
    keys: tuple[int, ...]  # their count, or the sides of their box
    warps: int
    stages: int
    registers: int | None = None


def block_sparse_candidates(values: dict[str, Any]) -> Iterator[Config]:
    shapes = [_Shape(64, (64,), 4, stages) for stages in (2, 3, 4)]
    shapes += _Shape(64, (64,), 4, 1, 168), _Shape(64, (64,), 4, 3, 168), _Shape(64, (32,), 4, 3)
    shapes += (_Shape(128, (64,), 8, stages) for stages in (2, 3, 4))
    shapes += _Shape(128, (64,), 8, 1, 128), _Shape(128, (64,), 4, 2), _Shape(128, (32,), 4, 3)
    if values["BITS"] == 8:  # whose keys are laid out in runs of 64
        shapes = [shape for shape in shapes if shape.keys == (64,)]
    return _configs(shapes, ["KEYS"], values["QUERIES"], values["BITS"] // 8, values)


def neighborhood_candidates(values: dict[str, Any]) -> Iterator[Config]:
    sides = ["BOX_T", "BOX_H", "BOX_W"]
    t, h, w = (values[side] for side in sides)
    (narrow, wide, other), box = _BOXES[t, h, w], (t, h, w)
    shapes = [_Shape(64, box, 4, 2), _Shape(64, box, 4, 3), _Shape(64, box, 4, 3, 168)]
    shapes += _Shape(64, narrow, 4, 3, 168), _Shape(64, other, 4, 3)
    if values["DIM"] < 128:
        shapes += _Shape(64, box, 4, 2, 128), _Shape(64, wide, 4, 2, 168)
    shapes += _Shape(128, box, 8, 3, 168), _Shape(128, other, 8, 3, 168), _Shape(128, box, 8, 2)
    shapes += _Shape(128, wide, 8, 3), _Shape(128, wide, 8, 2), _Shape(128, narrow, 4, 3)
    return _configs(shapes, sides, 64 if values["TILED"] else 128, 2, values)


def _configs(
    shapes: Iterable[_Shape], sides: list[str], most_queries: int, size: int, values: dict[str, Any]
) -> Iterator[Config]:
    """Those that fit the arch, for elements of `size` bytes."""
    limits, row_bytes = limits_of(values["arch"]), values["DIM"] * size
    for queries, keys, warps, stages, registers in shapes:
        buffers = stages if limits.has_async_mma else max(stages - 1, 1)  # of K and V each
        shared_bytes = (queries + 2 * buffers * math.prod(keys)) * row_bytes
        if queries <= most_queries and shared_bytes <= limits.shared_bytes:
            tile = {"QUERIES": queries, **dict(zip(sides, keys, strict=True))}
            config: Config = {name: n for name, n in tile.items() if n != values[name]}
            yield config | {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
