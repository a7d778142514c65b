"""Block-sparse and video sparse attention. One op name covers all: a call needs several."""

from typing import Any

from jitkern._builtin.common import ATTENTION_DTYPES, DIMS, HOPPER_HEADERS, SOURCES
from jitkern._declare.kernel import Kernel
from jitkern._declare.registry import Family, families
from jitkern._model.signature import TensorMap

_FOLDER = SOURCES / "block_sparse"

OP = "block_sparse_attn"
COARSE_TILE = 64
TOKEN_AXES = ("batch", "head", "token")

families[OP] = Family(traits=["DIM"])

_HOPPER_SHARED_BYTES = 226 * 1024


def _strides(*tensors: str) -> dict[str, str]:
    return {f"{x}_{axis}": "i64:8" for x in tensors for axis in TOKEN_AXES}


def _ints(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "i32")


_ATTENTION = {
    **dict.fromkeys(("q", "gate", "out"), "*T:16"),
    **dict.fromkeys(("lse", "coarse"), "*f32:16"),
    "tokens": "*i32",
    **_ints("has_lse", "has_coarse", "has_gate", "has_tokens"),
    **_ints("heads", "heads_per_key", "query_rows", "block_size"),
    "scale": "f32",
    **_strides("q", "gate", "out"),
}


def _portable_options(values: dict[str, Any]) -> dict[str, Any]:
    # With three stages, a head of 128 would pass the 99 KiB that some archs allow.
    roomy = values["DIM"] == 64 or values["arch"] in (80, 90, 100, 103)
    return {"num_warps": values["QUERIES"] // 16, "num_stages": 3 if roomy else 2}


PORTABLE = Kernel(
    OP,
    source=_FOLDER / "block_sparse.py",
    entry="block_sparse_attention",
    args={
        **_ATTENTION,
        **dict.fromkeys("kv", "*T:16"),
        **_strides("k", "v"),
        **dict.fromkeys(("pieces", "piece_counts"), "*i32"),
        **dict.fromkeys(("pieces_batch", "pieces_head"), "i64"),
        "capacity": "i32",
    },
    dtypes=ATTENTION_DTYPES,
    tiles=[{"QUERIES": 64}, {"QUERIES": 128}],
    constants={"DIM": DIMS},
    options=_portable_options,
)

HOPPER = Kernel(
    OP,
    source=_FOLDER / "block_sparse.cu",
    entry="block_sparse::block_sparse_attention",
    args={
        **_ATTENTION,
        **{
            f"{x}_{name}": TensorMap("T", (1, 1, 1, rows, 64), swizzle=128)
            for x in "kv"
            for name, rows in (("tall", 64), ("short", 16))
        },
        "chosen": "*i32",
        **dict.fromkeys(("chosen_batch", "chosen_head"), "i64"),
        "sizes": "*i32",
        **_ints("key_blocks", "batch_size"),
        "jobs_drawn": "*i32",
    },
    dtypes=ATTENTION_DTYPES,
    tiles=[{"KEYS": 128}],
    constants={"DIM": DIMS},
    archs="sm_90",
    include_dirs=[HOPPER_HEADERS],
    options={"threads": 384, "shared_bytes": _HOPPER_SHARED_BYTES},
)


def _by_rows(file: str, entry: str, args: dict[str, str], width: int = 256) -> Kernel:
    """A kernel in which one warp takes each row of a block map."""
    tiles, options = [{"WIDTH": width}], {"num_warps": 1}
    return Kernel(OP, source=_FOLDER / file, entry=entry, args=args, tiles=tiles, options=options)


_MAP = {
    "block_map": "*u8",
    **_ints("heads", "query_blocks", "key_blocks"),
    **dict.fromkeys(("map_batch", "map_head", "map_query"), "i64"),
}
_LISTS = {"lists": "*i32", "counts": "*i32", **_ints("list_length", "key_blocks")}
_PIECES = {
    **dict.fromkeys(("pieces", "piece_counts", "sizes"), "*i32"),
    **_ints("capacity", "block_size"),
}
_CHOICES = "block_choices.py"

MAP_TO_LISTS = _by_rows(_CHOICES, "map_to_lists", {"lists": "*i32", "counts": "*i32", **_MAP})
MAP_TO_BITS = _by_rows(_CHOICES, "map_to_bits", {"bits": "*i32", **_MAP})
MAP_TO_PIECES = _by_rows(_CHOICES, "map_to_pieces", {**_PIECES, **_MAP}, width=128)
LISTS_TO_BITS = _by_rows(_CHOICES, "lists_to_bits", {"bits": "*i32", **_LISTS})
LISTS_TO_PIECES = _by_rows(_CHOICES, "lists_to_pieces", {**_PIECES, **_LISTS}, width=128)
TOP_BLOCKS = _by_rows(
    "video_sparse.py",
    "top_blocks",
    {
        "ranks": "*i32:16",
        "lists": "*i32",
        "key_blocks": "i32",
        "rank_stride": "i32:16",
        "topk": "i32",
    },
    width=512,
)

POOL = Kernel(
    OP,
    source=_FOLDER / "video_sparse.py",
    entry="pool_blocks",
    args={
        "x": "*T:16",
        "means": "*MEAN:16",
        **dict.fromkeys(("sizes", "tokens"), "*i32"),
        "tiled": "*T:16",
        **_ints("has_tokens", "has_tiled", "heads", "blocks", "block_size"),
        **_strides("x"),
    },
    dtypes=ATTENTION_DTYPES,
    tiles=[{"ROWS": 64}],
    constants={"DIM": DIMS},
    types={"MEAN": [*ATTENTION_DTYPES, "float32"]},
    where=lambda values: values["MEAN"] in (values["dtype"], "float32"),
    options={"num_warps": 4},
)

COARSE = Kernel(
    OP,
    source=_FOLDER / "video_sparse.py",
    entry="coarse_attention",
    args={
        **dict.fromkeys("qkv", "*T:16"),
        "coarse": "*f32:16",
        "ranks": "*i32:16",
        **_ints("heads_per_key", "query_blocks", "key_blocks"),
        "rank_stride": "i32:16",
        "scale": "f32",
    },
    dtypes=ATTENTION_DTYPES,
    tiles=[{"QUERIES": COARSE_TILE, "KEYS": COARSE_TILE}],
    constants={"DIM": DIMS},
    options={"num_warps": 4, "num_stages": 2},
)
