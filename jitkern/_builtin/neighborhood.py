"""Neighbourhood attention, and the merging of results.

A portable and a general Hopper kernel take every option. On Hopper a column kernel takes small 3D
windows, and all of fna3d's tiled layout.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jitkern._builtin import common
from jitkern._builtin.candidates import neighborhood_candidates
from jitkern._builtin.common import ATTENTION_DTYPES, DIMS, HOPPER_HEADERS, RASTER_AXES, SOURCES
from jitkern._declare.declaration import Family, families
from jitkern._declare.kernel import Kernel
from jitkern._model.arch import limits_of
from jitkern._model.signature import TensorMap

_FOLDER = SOURCES / "neighborhood"

HEAD_SIZES = (32, *DIMS)
PORTABLE_ROWS, HOPPER_KEYS = 64, 128  # the most queries in a tile, or keys in a box
HOPPER_FEWER_KEYS = 112  # a box of at most so many takes a shorter KV tile
TILED_BOXES = ((1, 8, 8), (2, 2, 16))
PORTABLE_BOXES = (*TILED_BOXES, (1, 1, 64))
FP32_BOXES = ((1, 1, 32),)  # fp32 has few variants, since they are slow to compile
MERGE_PARTS, MERGE_CHUNKS = 4, 256
# The general Hopper kernel's two warpgroups share a tile, or with small heads have one each.
HOPPER_BLOCK_QUERIES, HOPPER_TILES = 128, {32: 64, 64: 64, 128: 128}


class KvTile(NamedTuple):
    """The box of keys that the column kernel takes in one step."""

    height: int
    width: int
    square: bool  # whether a frame's patch is one square of boxes, rather than any number of them


# A frame's patch is 8x8 keys at window 5, 10x10 at window 7, and 14x14 at window 11.
_ANY = KvTile(8, 8, square=False)
COLUMN_KV_TILES = {
    64: (KvTile(8, 8, square=True), KvTile(10, 10, square=True), KvTile(7, 14, square=True), _ANY),
    128: (_ANY,),
}

_METADATA_BYTES = 2944  # what the general kernel keeps beside its buffers
_QUEUE_BYTES = 256  # the column kernel's queue of work tiles


class Block(NamedTuple):
    """How a block of the column kernel spends its threads and shared memory."""

    consumers: int  # warpgroups, beside the producer
    stages: int  # KV tiles in the ring
    kv_rows: int  # of K and V together, each padded as its matmul needs
    shared_bytes: int


def column_block(kv_tile: KvTile, dim: int) -> Block:
    consumers = 4 if dim == 64 else 3  # as many as the registers hold
    keys = kv_tile.height * kv_tile.width
    kv_rows = common.ceil_div(keys, 8) * 8 + common.ceil_div(keys, 16) * 16
    fixed_bytes, stage_bytes = consumers * 64 * dim * 2 + _QUEUE_BYTES, kv_rows * dim * 2 + 16
    stages = (limits_of(90).shared_bytes - fixed_bytes) // stage_bytes
    return Block(consumers, stages, kv_rows, fixed_bytes + stages * stage_bytes)


def _kv_tile(values: dict[str, Any]) -> KvTile:
    return KvTile(values["BOX_H"], values["BOX_W"], values["SQUARE_PATCH"])


def _column_options(values: dict[str, Any]) -> dict[str, Any]:
    block = column_block(_kv_tile(values), values["DIM"])
    return {"threads": 128 * (block.consumers + 1), "shared_bytes": block.shared_bytes}


def _general_options(values: dict[str, Any]) -> dict[str, Any]:
    # Each pipeline has a buffer for Q, and three each for K and V.
    pipelines = HOPPER_BLOCK_QUERIES // values["QUERIES"]
    buffer_bytes = 2 * HOPPER_KEYS * values["DIM"]
    return {"threads": 384, "shared_bytes": 7 * pipelines * buffer_bytes + _METADATA_BYTES}


def _portable_options(values: dict[str, Any]) -> dict[str, Any]:
    small = values["DIM"] < 128
    if values["dtype"] == "float32":
        return {"num_warps": 4, "num_stages": 2 if small else 1}
    if values["arch"] == 90:  # where 128 registers let a fourth block in
        return {"num_warps": 4, "num_stages": 3, **({"maxnreg": 128} if small else {})}
    # With three stages, a head of 128 would pass the 99 KiB that some archs allow.
    return {"num_warps": 4, "num_stages": 3 if small else 2}


TILED_AXES = ("batch", "row", "head")
SIZES = ("frames", "height", "width", "window_t", "window_h", "window_w", "heads")
AXIS_FIELDS = ("length", "window", "stride", "dilation", "causal", "tile", "tiles")

AXIS_ARGS = {f"{field}_{axis}": "i32" for axis in "thw" for field in AXIS_FIELDS}

_SOURCES = ("q", "k", "v", "more_k", "more_v")
_GENERAL_ARGS = {
    **common.typed("*T:16 out; *f32 lse") | AXIS_ARGS,
    **common.typed("i32 heads heads_per_key additional has_lse; f32 scale"),
}


def _portable(op: str, boxes: Sequence[Sequence[int]]) -> Kernel:
    tiled, is_fp32 = op == "fna3d", boxes == FP32_BOXES
    return Kernel(
        op,
        source=_FOLDER / "neighborhood.py",
        entry="neighborhood_attention",
        args={
            **dict.fromkeys(_SOURCES, "*T:16")
            | _GENERAL_ARGS
            | common.typed("i32 per_row per_frame"),
            **common.per_axis("q k v", RASTER_AXES) | common.per_axis("more_k more_v", TILED_AXES),
        },
        dtypes=["float32"] if is_fp32 else ATTENTION_DTYPES,
        tiles=[{"BOX_T": t, "BOX_H": h, "BOX_W": w} for t, h, w in boxes],
        constants={
            "DIM": DIMS if tiled or is_fp32 else HEAD_SIZES,
            "TILED": [tiled],
            "QUERIES": [PORTABLE_ROWS],
        },
        options=_portable_options,
        include_dirs=[common.BACKWARD_HELPERS],
        candidates=() if is_fp32 else neighborhood_candidates,
    )


def _column(
    op: str, layout: str, constants: dict[str, Any], args: dict[str, str | TensorMap]
) -> Kernel:
    return Kernel(
        op,
        source=_FOLDER / f"neighborhood_{layout}_sm90.cu",
        entry=f"neighborhood::neighborhood_{layout}",
        args={
            **common.typed("*T:16 q k v out") | dict.fromkeys(SIZES, "i32"),
            **common.typed("f32 scale; i32 tiles_per_run work_tiles; *i32 counter") | args,
        },
        dtypes=ATTENTION_DTYPES,
        tiles=[{"BOX_H": h, "BOX_W": w} for h, w, _ in COLUMN_KV_TILES[64]],
        constants=constants,
        where=lambda values: _kv_tile(values) in COLUMN_KV_TILES[values["DIM"]],
        archs="sm_90",
        include_dirs=HOPPER_HEADERS,
        options=_column_options,
    )


OP = "neighborhood_attention_3d"  # also of na1d, na2d and na3d
families[OP] = Family(traits=["DIM"], revision=3)
families["fna3d"] = Family(traits=["DIM"], revision=2)
families["merge_attentions"] = Family(revision=2)

PORTABLE_RASTER = _portable(OP, PORTABLE_BOXES)
PORTABLE_FP32 = _portable(OP, FP32_BOXES)
PORTABLE_TILED = _portable("fna3d", TILED_BOXES)

HOPPER_GENERAL = Kernel(
    OP,
    source=_FOLDER / "neighborhood_general_sm90.cu",
    entry="neighborhood::neighborhood_general",
    args={
        # A plan gives each map its own box.
        **dict.fromkeys(_SOURCES, TensorMap("T", (1, 1, 1, "KEYS", 32), swizzle=64)),
        **_GENERAL_ARGS | common.typed("i32 box_t box_h box_w work_tiles; *i32 counter"),
        **common.per_axis("q k v", RASTER_AXES[1:], "i32:8")
        | common.typed("i32:8 more_k_head more_v_head"),
    },
    dtypes=ATTENTION_DTYPES,
    tiles=[{"QUERIES": queries, "KEYS": HOPPER_KEYS} for queries in (64, 128)],
    constants={"DIM": HEAD_SIZES, "FEWER_KEYS": [HOPPER_FEWER_KEYS]},
    where=lambda values: values["QUERIES"] == HOPPER_TILES[values["DIM"]],
    archs="sm_90",
    include_dirs=HOPPER_HEADERS,
    options=_general_options,
)
HOPPER_RASTER = _column(
    OP,
    "raster",
    {"DIM": [64], "SQUARE_PATCH": [True]},
    {
        **dict.fromkeys("kv", TensorMap("T", (1, 1, "BOX_H", "BOX_W", 64), swizzle=128)),
        **common.per_axis("q", RASTER_AXES) | common.typed("i32:8 k_head v_head"),
    },
)
HOPPER_TILED = _column(
    "fna3d",
    "tiled",
    {"DIM": DIMS, "SQUARE_PATCH": [True, False]},
    {f"{x}_{axis}": "i32:8" if axis == "row" else "i64:8" for x in "qkv" for axis in TILED_AXES},
)

MERGE = Kernel(
    "merge_attentions",
    source=_FOLDER / "merge.py",
    args=common.typed("; ".join(f"*T:16 part{i}; *f32 lse{i}" for i in range(MERGE_PARTS)))
    | common.typed(
        "*f32:16 earlier; *f32 earlier_lse; *T:16 out; *f32:16 wide_out; *f32 lse; "
        "i32 parts has_earlier is_last; i64 chunks; i32 chunks_per_row"
    ),
    dtypes=(*ATTENTION_DTYPES, "float32"),
    tiles=[{"CHUNKS": MERGE_CHUNKS}],
    options={"num_warps": 4},
)
