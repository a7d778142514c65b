"""Block-sparse and video sparse attention. One op name covers all: a call needs several."""

from collections.abc import Mapping
from typing import Any

from jitkern._builtin.candidates import block_sparse_candidates
from jitkern._builtin.common import ATTENTION_DTYPES, DIMS, HOPPER_HEADERS, SOURCES
from jitkern._declare.declaration import Family, families
from jitkern._declare.kernel import Kernel
from jitkern._model.arch import OLDEST_WITH_FP8, limits_of
from jitkern._model.signature import TensorMap

FOLDER = SOURCES / "block_sparse"

OP = "block_sparse_attn"
COARSE_TILE = 64
SURVEY_ROWS = 128
SAMPLE_CHANNELS = 16
STATISTICS = 4  # rows of them for each head, as block_quantise.py lists
TOKEN_AXES = ("batch", "head", "token")

families[OP] = Family(traits=["DIM"], revision=3)

HOPPER_SHARED_BYTES = 7 * 2**15 + 2816  # seven of the largest buffers, and the queue
_WITH_FP8 = f"sm_{OLDEST_WITH_FP8}+"


def token_strides(*tensors: str) -> dict[str, str]:
    return {f"{x}_{axis}": "i64:8" for x in tensors for axis in TOKEN_AXES}


def ints(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "i32")


_ATTENTION = {
    **dict.fromkeys(("q", "gate", "out", "fine"), "*T:16"),
    **dict.fromkeys(("lse", "coarse"), "*f32:16"),
    "tokens": "*i32",
    **ints("has_fine", "has_lse", "has_coarse", "has_gate", "has_tokens"),
    **ints("heads", "key_heads", "query_rows", "block_size"),
    "scale": "f32",
    **token_strides("q", "gate", "out"),
}


def _portable_options(values: dict[str, Any]) -> dict[str, Any]:
    # With three stages, a head of 128 would pass the 99 KiB that some archs allow.
    roomy = values["DIM"] == 64 or limits_of(values["arch"]).shared_bytes > 99 << 10
    return {"num_warps": values["QUERIES"] // 16, "num_stages": 3 if roomy else 2}


_BYTES = {"k": "*i8:16", "v": "*fp8e4nv:16"}
_SCALES = dict.fromkeys(("key_scales", "statistics"), "*f32:16")


def _portable(bits: int, keys: dict[str, str], archs: str) -> Kernel:
    return Kernel(
        OP,
        source=FOLDER / "block_sparse.py",
        entry="block_sparse_attention",
        args={
            **_ATTENTION,
            **keys,
            **dict.fromkeys(token_strides("k", "v"), f"i64:{128 // bits}"),
            **_SCALES,
            **dict.fromkeys(("pieces", "piece_counts"), "*i32"),
            **dict.fromkeys(("pieces_batch", "pieces_head"), "i64"),
            "capacity": "i32",
        },
        dtypes=ATTENTION_DTYPES,
        tiles=[{"QUERIES": 64}, {"QUERIES": 128}],
        constants={"DIM": DIMS, "BITS": [bits], "KEYS": [64]},
        archs=archs,
        options=_portable_options,
        candidates=block_sparse_candidates,
    )


PORTABLE = _portable(16, dict.fromkeys("kv", "*T:16"), "sm_80+")
PORTABLE_8BIT = _portable(8, _BYTES, _WITH_FP8)


SCHEDULE = {
    **dict.fromkeys(("chosen", "order", "split_votes", "pace_votes"), "*i32"),
    **ints("choices_batch", "choices_head", "has_order"),
    "sizes": "*i32",
    **ints("key_blocks", "batch_size"),
    **dict.fromkeys(("counters", "semaphores"), "*i32"),
    "partials": "*f32:16",
    "band": "i32",
}


def piece_maps(*tensors: str) -> dict[str, TensorMap]:
    return {
        f"{x}_{name}": TensorMap("T", (1, 1, 1, rows, 64), swizzle=128)
        for x in tensors
        for name, rows in (("tall", 64), ("short", 16))
    }


def _hopper(file: str, keys: Mapping[str, str | TensorMap]) -> Kernel:
    return Kernel(
        OP,
        source=FOLDER / file,
        entry="block_sparse::block_sparse_attention",
        args={**_ATTENTION, **SCHEDULE, **keys},
        dtypes=ATTENTION_DTYPES,
        tiles=[{"KEYS": 128}],
        constants={"DIM": DIMS},
        archs="sm_90",
        include_dirs=[HOPPER_HEADERS],
        options={"threads": 384, "shared_bytes": HOPPER_SHARED_BYTES},
    )


HOPPER = _hopper("block_sparse_sm90.cu", piece_maps("k", "v"))
HOPPER_8BIT = _hopper("block_sparse_8bit_sm90.cu", _BYTES | _SCALES)

SURVEY = Kernel(
    OP,
    source=FOLDER / "block_survey_sm90.py",
    entry="survey_choices",
    args={
        **dict.fromkeys(("chosen", "order", "split_votes", "pace_votes", "sizes"), "*i32"),
        **ints("sizes_step", "has_order", "query_blocks", "key_blocks", "block_size"),
        **ints("whole_keys", "paced_keys", "split_keys", "least_keys", "most_splits"),
    },
    tiles=[{"ROWS": SURVEY_ROWS}],
    archs="sm_90",
    options={"num_warps": 8},
)


def _by_rows(file: str, entry: str, args: dict[str, str], width: int = 256) -> Kernel:
    """A kernel in which one warp takes each row of a block map."""
    tiles, options = [{"WIDTH": width}], {"num_warps": 1}
    return Kernel(OP, source=FOLDER / file, entry=entry, args=args, tiles=tiles, options=options)


_MAP = {
    "block_map": "*u8",
    **ints("heads", "query_blocks", "key_blocks"),
    **dict.fromkeys(("map_batch", "map_head", "map_query"), "i64"),
}
_LISTS = {**dict.fromkeys(("bits", "lists", "counts"), "*i32"), **ints("list_length", "key_blocks")}
_PIECES = {
    **dict.fromkeys(("pieces", "piece_counts", "sizes"), "*i32"),
    **ints("capacity", "block_size"),
}
_CHOICES = "block_choices.py"

MAP_TO_LISTS = _by_rows(_CHOICES, "map_to_lists", {"lists": "*i32", "counts": "*i32", **_MAP})
MAP_TO_BITS = _by_rows(_CHOICES, "map_to_bits", {"bits": "*i32", **_MAP})
MAP_TO_PIECES = _by_rows(_CHOICES, "map_to_pieces", {**_PIECES, **_MAP}, width=128)
LISTS_TO_BITS = _by_rows(_CHOICES, "lists_to_bits", _LISTS)
LISTS_TO_PIECES = _by_rows(_CHOICES, "lists_to_pieces", {**_PIECES, **_LISTS}, width=128)
TOP_BLOCKS = _by_rows(
    "video_sparse.py",
    "top_blocks",
    {
        "ranks": "*i32:16",
        **dict.fromkeys(("lists", "counts"), "*i32"),
        **ints("query_blocks", "key_blocks"),
        "rank_stride": "i32:16",
        **ints("list_length", "prefix", "topk"),
    },
    width=512,
)


def _pool(tiled: str, archs: str, means: list[str]) -> Kernel:
    return Kernel(
        OP,
        source=FOLDER / "video_sparse.py",
        entry="pool_blocks",
        args={
            "x": "*T:16",
            "means": "*MEAN:16",
            **dict.fromkeys(("sizes", "tokens"), "*i32"),
            "tiled": tiled,
            **_SCALES,
            **ints("has_tokens", "has_tiled", "is_second_try", "heads", "blocks", "block_size"),
            **token_strides("x"),
        },
        dtypes=ATTENTION_DTYPES,
        tiles=[{"ROWS": 64}],
        constants={"DIM": DIMS},
        types={"MEAN": [*ATTENTION_DTYPES, *means]},
        where=lambda values: values["MEAN"] in (values["dtype"], *means),
        archs=archs,
        # Alike for all, so that all add in one order and both precisions choose the same blocks.
        options={"num_warps": 2},
    )


POOL = _pool("*T:16", "sm_80+", ["float32"])
# With only 8 bytes promised, a thread stores the 8 channels that it loaded, and exchanges nothing.
POOL_KEYS = _pool("*i8:8", _WITH_FP8, [])
POOL_VALUES = _pool("*fp8e4nv:16", _WITH_FP8, [])

SAMPLE = Kernel(
    OP,
    source=FOLDER / "block_quantise.py",
    entry="sample_statistics",
    args={
        **dict.fromkeys("kv", "*T:16"),
        "statistics": "*f32:16",
        **dict.fromkeys(("sizes", "tokens"), "*i32"),
        **ints("has_tokens", "heads", "blocks", "block_size"),
        **token_strides("k", "v"),
    },
    dtypes=ATTENTION_DTYPES,
    tiles=[{"SAMPLES": 256, "CHANNELS": SAMPLE_CHANNELS}],
    constants={"DIM": DIMS},
    archs=_WITH_FP8,
    options={"num_warps": 4},
)

COARSE = Kernel(
    OP,
    source=FOLDER / "video_sparse.py",
    entry="coarse_attention",
    args={
        **dict.fromkeys("qkv", "*T:16"),
        **dict.fromkeys(("coarse", "lse"), "*f32:16"),
        "ranks": "*i32:16",
        **ints("heads_per_key", "query_blocks", "key_blocks"),
        "rank_stride": "i32:16",
        "scale": "f32",
    },
    dtypes=ATTENTION_DTYPES,
    tiles=[{"QUERIES": COARSE_TILE, "KEYS": COARSE_TILE}],
    constants={"DIM": DIMS},
    options={"num_warps": 4, "num_stages": 2},
)
