"""Block-sparse and video sparse attention. One op name covers all: a call needs several."""

from collections.abc import Mapping, Sequence
from typing import Any

from jitkern._builtin import mma
from jitkern._builtin.candidates import block_sparse_candidates
from jitkern._builtin.common import ATTENTION_DTYPES, DIMS, HOPPER_HEADERS, SOURCES, per_axis, typed
from jitkern._declare.declaration import Family, families
from jitkern._declare.kernel import Kernel
from jitkern._model.arch import OLDEST_WITH_FP8, limits_of
from jitkern._model.signature import TensorMap

FOLDER = SOURCES / "block_sparse"

OP = "block_sparse_attn"
COARSE_TILE = 64
SURVEY_ROWS = 128
STATISTICS = 5  # rows of them for each head, as block_quantise.py lists
TOKEN_AXES = ("batch", "head", "token")

# The dense layers of the diffusers patch once ran on PyTorch.
families[OP] = Family(traits=["DIM"], revision=4, once_unrecorded=[{"op": "attention"}])

ON_HOPPER: dict[str, Any] = {
    "archs": "sm_90",
    "include_dirs": HOPPER_HEADERS,
    # Seven of the largest buffers, and the queue.
    "options": {"threads": 384, "shared_bytes": 7 * 2**15 + 2816},
}
_WITH_FP8 = f"sm_{OLDEST_WITH_FP8}+"

_ATTENTION = typed(
    "*T:16 q gate out fine; *f32:16 lse coarse tail_logits; *i32 tokens; i32 has_fine has_lse "
    "has_coarse has_tail_logits has_gate has_tokens heads key_heads query_rows block_size; "
    "f32 scale lse_factor"
) | per_axis("q gate out", TOKEN_AXES)


def _portable_options(values: dict[str, Any]) -> dict[str, Any]:
    # With three stages, a head of 128 would pass the 99 KiB that some archs allow.
    roomy = values["DIM"] == 64 or limits_of(values["arch"]).shared_bytes > 99 << 10
    return {"num_warps": values["QUERIES"] // 16, "num_stages": 3 if roomy else 2}


_BYTES, _SCALES = typed("*i8:16 k; *fp8e4nv:16 v"), typed("*f32:16 key_scales statistics")


def _by_pieces(bits: int, keys: dict[str, str]) -> dict[str, str]:
    return {
        **_ATTENTION | keys | per_axis("k v", TOKEN_AXES, f"i64:{128 // bits}") | _SCALES,
        **typed("*i32 pieces piece_counts; i64 pieces_batch pieces_head; i32 capacity"),
    }


def _portable(bits: int, keys: dict[str, str], archs: str) -> Kernel:
    return Kernel(
        OP,
        source=FOLDER / "block_sparse.py",
        entry="block_sparse_attention",
        args=_by_pieces(bits, keys),
        dtypes=ATTENTION_DTYPES,
        tiles=[{"QUERIES": 64}, {"QUERIES": 128}],
        constants={"DIM": DIMS, "BITS": [bits], "KEYS": [64]},
        archs=archs,
        options=_portable_options,
        candidates=block_sparse_candidates,
    )


PORTABLE = _portable(16, typed("*T:16 k v"), "sm_80+")
PORTABLE_8BIT = _portable(8, _BYTES, _WITH_FP8)


def _mma(bits: int) -> Kernel:
    return Kernel(
        OP,
        source=FOLDER / "block_sparse_sm80.cu",
        entry="block_sparse::block_sparse_attention",
        args=_by_pieces(bits, mma.OPERANDS[bits]),
        **mma.declared(bits, queries=[64, 128]),
    )


MMA, MMA_8BIT = _mma(16), _mma(8)


SCHEDULE = typed(
    "*i32 chosen order split_votes pace_votes; i32 choices_batch choices_head has_order; "
    "*i32 sizes; i32 key_blocks batch_size; *i32 counters semaphores; *f32:16 partials; i32 band"
)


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
        **ON_HOPPER,
    )


HOPPER = _hopper("block_sparse_sm90.cu", piece_maps("k", "v"))
HOPPER_8BIT = _hopper("block_sparse_8bit_sm90.cu", _BYTES | _SCALES)

SURVEY = Kernel(
    OP,
    source=FOLDER / "block_survey_sm90.py",
    entry="survey_choices",
    args=typed(
        "*i32 chosen order split_votes pace_votes sizes; i32 sizes_step has_order query_blocks "
        "key_blocks block_size whole_keys paced_keys split_keys least_keys most_splits"
    ),
    tiles=[{"ROWS": SURVEY_ROWS}],
    archs="sm_90",
    options={"num_warps": 8},
)


def _by_rows(entry: str, args: str, width: int = 256, file: str = "block_choices.py") -> Kernel:
    """A kernel in which one warp takes each row of a block map."""
    tiles, options, source = [{"WIDTH": width}], {"num_warps": 1}, FOLDER / file
    return Kernel(OP, source=source, entry=entry, args=typed(args), tiles=tiles, options=options)


_MAP = "*u8 block_map; i32 heads query_blocks key_blocks; i64 map_batch map_head map_query"
_LISTS = "*i32 bits lists counts; i32 list_length key_blocks"
_PIECES = "*i32 pieces piece_counts sizes; i32 capacity block_size height"

MAP_TO_LISTS = _by_rows("map_to_lists", f"*i32 lists counts; {_MAP}")
MAP_TO_BITS = _by_rows("map_to_bits", f"*i32 bits; {_MAP}")
MAP_TO_PIECES = _by_rows("map_to_pieces", f"{_PIECES}; {_MAP}", width=128)
LISTS_TO_BITS = _by_rows("lists_to_bits", _LISTS)
LISTS_TO_PIECES = _by_rows("lists_to_pieces", f"{_PIECES}; {_LISTS}", width=128)
TOP_BLOCKS = _by_rows(
    "top_blocks",
    "*i32:16 ranks; *i32 lists counts; i32 query_blocks key_blocks; i32:16 rank_stride; "
    "i32 list_length prefix topk",
    width=512,
    file="video_sparse.py",
)


def _pool(tiled: str, archs: str | Sequence[int], means: list[str]) -> Kernel:
    return Kernel(
        OP,
        source=FOLDER / "video_sparse.py",
        entry="pool_blocks",
        args=typed(
            f"*T:16 x; *MEAN:16 means; *i32 sizes tokens; {tiled} tiled; *f32:16 key_scales "
            "statistics; i32 has_tokens has_tiled is_second_try sums_padding heads heads_per_key "
            "blocks block_size; i64:8 x_batch x_head x_token"
        ),
        dtypes=ATTENTION_DTYPES,
        tiles=[{"ROWS": 64}],
        constants={"DIM": DIMS},
        types={
            "MEAN": [x for mean in means for x in (ATTENTION_DTYPES if mean == "T" else [mean])]
        },
        where=lambda values: values["MEAN"] in (values["dtype"], "float32"),
        archs=archs,
        # Alike for all, so that all add in one order and both precisions choose the same blocks.
        options={"num_warps": 2},
    )


POOL = _pool("*T:16", "sm_80+", ["T", "float32"])
POOL_DOTS = _pool("*f32:16", "sm_80+", ["float32"])
# With only 8 bytes promised, a thread stores the 8 channels that it loaded, and exchanges nothing.
POOL_KEYS = _pool("*i8:8", "sm_80+", ["T", "float32"])
POOL_VALUES = _pool("*fp8e4nv:16", _WITH_FP8, ["T"])
POOL_INT8_VALUES = _pool("*u8:16", mma.ARCHS, ["T"])

SAMPLE = Kernel(
    OP,
    source=FOLDER / "block_quantise.py",
    entry="sample_statistics",
    args=typed(
        "*T:16 q k v; *f32:16 statistics; *i32 query_sizes sizes tokens; i32 has_tokens "
        "has_integer_values heads heads_per_key query_blocks blocks block_size"
    )
    | per_axis("q k v", TOKEN_AXES),
    dtypes=ATTENTION_DTYPES,
    tiles=[{"SAMPLES": 256}],
    constants={"DIM": DIMS},
    options={"num_warps": 8},
)

COARSE = Kernel(
    OP,
    source=FOLDER / "video_sparse.py",
    entry="coarse_attention",
    args=typed(
        "*T:16 q k v; *f32:16 coarse lse; *i32:16 ranks; i32 heads_per_key query_blocks "
        "key_blocks; i32:16 rank_stride; f32 scale rank_scale"
    ),
    dtypes=ATTENTION_DTYPES,
    tiles=[{"QUERIES": COARSE_TILE, "KEYS": COARSE_TILE}],
    constants={"DIM": DIMS},
    options={"num_warps": 4, "num_stages": 2},
)
