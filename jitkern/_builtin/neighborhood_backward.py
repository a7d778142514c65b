"""The backward passes of neighbourhood attention and of the merging of results."""

from jitkern._builtin.common import ATTENTION_DTYPES, BACKWARD_HELPERS, SOURCES
from jitkern._builtin.neighborhood import AXIS_FIELDS, HEAD_SIZES, TILED_AXES
from jitkern._declare.declaration import Family, families
from jitkern._declare.kernel import Kernel

_FOLDER = SOURCES / "neighborhood"

OP = "neighborhood_attention_backward"
BOX_TOKENS = 32
MERGE_ROWS = 32

families[OP] = Family(traits=["DIM"], revision=2, is_backward=True)
families["merge_attentions_backward"] = Family(revision=2, is_backward=True)

_SOURCES = ("own_qk", "own_ov", "qk", "ov", "more_k", "more_v")

PORTABLE = Kernel(
    OP,
    source=_FOLDER / "neighborhood_backward.py",
    entry="neighborhood_backward",
    args={
        **dict.fromkeys((*_SOURCES, "d_qk", "d_v", "out"), "*T:16"),
        **dict.fromkeys(("lse", "d_lse", "delta"), "*f32"),
        **{f"{field}_{axis}": "i32" for axis in "thw" for field in AXIS_FIELDS},
        **dict.fromkeys(("own_length", "heads", "heads_per_key", "additional"), "i32"),
        "scale": "f32",
        **dict.fromkeys(("per_row", "per_frame", "log_t", "log_h", "log_w"), "i32"),
        **dict.fromkeys(("row_starts", "frame_starts"), "u32"),
        **{f"{x}_{axis}": "i64:8" for x in _SOURCES for axis in TILED_AXES},
    },
    dtypes=ATTENTION_DTYPES,
    constants={"DIM": HEAD_SIZES, "FOR_KEYS": [False, True]},
    include_dirs=[BACKWARD_HELPERS],
    options={"num_warps": 4, "num_stages": 3},
)

MERGE_BACKWARD = Kernel(
    "merge_attentions_backward",
    source=_FOLDER / "merge.py",
    args={
        "d_part": "*T:16",
        "d_part_lse": "*f32",
        "part": "*T:16",
        "part_lse": "*f32",
        "d_out": "*T:16",
        "d_lse": "*f32",
        "out": "*T:16",
        "weights": "*f32",
        "rows": "i64",
        "dim": "i32:8",
    },
    dtypes=(*ATTENTION_DTYPES, "float32"),
    tiles=[{"ROWS": MERGE_ROWS, "CHANNELS": 64}],
    options={"num_warps": 4},
)
