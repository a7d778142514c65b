"""3D neighbourhood attention: a portable and a Hopper kernel for each of the two layouts."""

from typing import Any, NamedTuple

from jitkern._builtin.common import (
    ATTENTION_DTYPES,
    DIMS,
    HOPPER_HEADERS,
    RASTER_AXES,
    SOURCES,
    ceil_div,
)
from jitkern._declare.kernel import Kernel
from jitkern._declare.registry import Family, families
from jitkern._model.signature import TensorMap

_FOLDER = SOURCES / "neighborhood"

PORTABLE_BOXES = ((1, 8, 8), (2, 2, 16))


class Slab(NamedTuple):
    """The box of keys that the Hopper kernel takes in one step."""

    height: int
    width: int
    square: bool  # whether a frame's patch is one square of boxes, rather than any number of them


# A frame's patch is 8x8 keys at window 5, 10x10 at window 7, and 14x14 at window 11.
_GENERAL = Slab(8, 8, square=False)
HOPPER_SLABS = {
    64: (Slab(8, 8, square=True), Slab(10, 10, square=True), Slab(7, 14, square=True), _GENERAL),
    128: (_GENERAL,),
}

_HOPPER_SHARED_BYTES = 227 * 1024


class Block(NamedTuple):
    """How a Hopper block spends its threads and shared memory."""

    groups: int  # warpgroups that compute, beside the one that loads
    stages: int  # slabs in the ring
    slab_rows: int  # of K and V together, each padded as its matmul needs
    shared_bytes: int


def hopper_block(slab: Slab, dim: int) -> Block:
    groups = 4 if dim == 64 else 3  # as many as the registers hold
    keys = slab.height * slab.width
    slab_rows = ceil_div(keys, 8) * 8 + ceil_div(keys, 16) * 16
    query_bytes, stage_bytes = groups * 64 * dim * 2, slab_rows * dim * 2 + 16
    stages = (_HOPPER_SHARED_BYTES - query_bytes) // stage_bytes
    return Block(groups, stages, slab_rows, query_bytes + stages * stage_bytes)


def _slab(values: dict[str, Any]) -> Slab:
    return Slab(values["BOX_H"], values["BOX_W"], values["SQUARE_PATCH"])


def _hopper_options(values: dict[str, Any]) -> dict[str, Any]:
    block = hopper_block(_slab(values), values["DIM"])
    return {"threads": 128 * (block.groups + 1), "shared_bytes": block.shared_bytes}


def _portable_options(values: dict[str, Any]) -> dict[str, Any]:
    # With three stages, a head of 128 would pass the 99 KiB that some archs allow.
    return {"num_warps": 4, "num_stages": 3 if values["DIM"] == 64 else 2}


_TENSORS = dict.fromkeys(("q", "k", "v", "out"), "*T:16")
TILED_AXES = ("batch", "row", "head")
SIZES = ("frames", "height", "width", "window_t", "window_h", "window_w", "heads")
_PROBLEM = {**dict.fromkeys(SIZES, "i32"), "scale": "f32"}
_RUNS = dict.fromkeys(("runs", "tiles_per_run"), "i32")
_KEY_MAP = TensorMap("T", (1, 1, "BOX_H", "BOX_W", 64), swizzle=128)


def _portable(op: str, tiled: bool) -> Kernel:
    return Kernel(
        op,
        source=_FOLDER / "neighborhood.py",
        entry="neighborhood_attention",
        args={
            **_TENSORS,
            **_PROBLEM,
            **{f"{x}_{axis}": "i64:8" for x in _TENSORS for axis in RASTER_AXES},
        },
        dtypes=ATTENTION_DTYPES,
        tiles=[{"BOX_T": t, "BOX_H": h, "BOX_W": w} for t, h, w in PORTABLE_BOXES],
        constants={"DIM": DIMS, "TILED": [tiled]},
        options=_portable_options,
    )


def _hopper(op: str, layout: str, args: dict[str, str | TensorMap]) -> Kernel:
    return Kernel(
        op,
        source=_FOLDER / f"neighborhood_{layout}.cu",
        entry=f"neighborhood::neighborhood_{layout}",
        args={**_TENSORS, **_PROBLEM, **_RUNS, **args},
        dtypes=ATTENTION_DTYPES,
        tiles=[{"BOX_H": h, "BOX_W": w} for h, w, _ in HOPPER_SLABS[64]],
        constants={"DIM": DIMS, "SQUARE_PATCH": [True, False]},
        where=lambda values: _slab(values) in HOPPER_SLABS[values["DIM"]],
        archs="sm_90",
        include_dirs=[HOPPER_HEADERS],
        options=_hopper_options,
    )


families["neighborhood_attention_3d"] = families["fna3d"] = Family(traits=["DIM"])

PORTABLE_RASTER = _portable("neighborhood_attention_3d", tiled=False)
PORTABLE_TILED = _portable("fna3d", tiled=True)

HOPPER_RASTER = _hopper(
    "neighborhood_attention_3d",
    "raster",
    {
        **dict.fromkeys("kv", _KEY_MAP),
        **{f"q_{axis}": "i64:8" for axis in RASTER_AXES},
        **dict.fromkeys(("k_head", "v_head"), "i32:8"),
    },
)
HOPPER_TILED = _hopper(
    "fna3d",
    "tiled",
    {f"{x}_{axis}": "i32:8" if axis == "row" else "i64:8" for x in "qkv" for axis in TILED_AXES},
)
