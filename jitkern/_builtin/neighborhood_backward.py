"""The backward passes of neighbourhood attention and of the merging of results."""

from typing import Any

from jitkern._builtin.common import (
    ATTENTION_DTYPES,
    BACKWARD_HELPERS,
    DIMS,
    SOURCES,
    per_axis,
    typed,
)
from jitkern._builtin.neighborhood import AXIS_ARGS, HEAD_SIZES, PORTABLE_ROWS, TILED_AXES
from jitkern._declare.declaration import Family, families
from jitkern._declare.kernel import Kernel

_FOLDER = SOURCES / "neighborhood"

OP = "neighborhood_attention_backward"
BOX_TOKENS = 32
FP32_ROWS = 32  # in a tile. More would pass the 99 KiB that some archs allow.
MERGE_ROWS = 32

families[OP] = Family(traits=["DIM"], revision=3, is_backward=True)
families["merge_attentions_backward"] = Family(revision=2, is_backward=True)

_SOURCES = "own_qk own_ov qk ov more_k more_v"


def _is_offered(values: dict[str, Any]) -> bool:
    if values["dtype"] == "float32":
        return values["ROWS"] == FP32_ROWS and values["DIM"] in DIMS
    return bool(values["ROWS"] == PORTABLE_ROWS)


PORTABLE = Kernel(
    OP,
    source=_FOLDER / "neighborhood_backward.py",
    entry="neighborhood_backward",
    args={
        **typed(f"*T:16 {_SOURCES} d_qk d_v out; *f32 lse d_lse delta") | AXIS_ARGS,
        **typed("i32 own_length heads heads_per_key additional; f32 scale"),
        **typed("i32 per_row per_frame log_t log_h log_w; u32 row_starts frame_starts"),
        **per_axis(_SOURCES, TILED_AXES),
    },
    dtypes=(*ATTENTION_DTYPES, "float32"),
    tiles=[{"ROWS": PORTABLE_ROWS}, {"ROWS": FP32_ROWS}],
    constants={"DIM": HEAD_SIZES, "FOR_KEYS": [False, True]},
    include_dirs=[BACKWARD_HELPERS],
    where=_is_offered,
    options=lambda values: {"num_warps": 4, "num_stages": 1 if values["dtype"] == "float32" else 3},
)

MERGE_BACKWARD = Kernel(
    "merge_attentions_backward",
    source=_FOLDER / "merge.py",
    args=typed(
        "*T:16 d_part; *f32 d_part_lse; *T:16 part; *f32 part_lse; *T:16 d_out; *f32 d_lse; "
        "*T:16 out; *f32 weights; i64 rows; i32:8 dim"
    ),
    dtypes=(*ATTENTION_DTYPES, "float32"),
    tiles=[{"ROWS": MERGE_ROWS, "CHANNELS": 64}],
    options={"num_warps": 4},
)
