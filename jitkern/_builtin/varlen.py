"""Variable-length pack and scatter. `WIDE` moves 16 bytes at a time; without it, one element."""

from typing import Any

from jitkern._builtin.common import SOURCES, per_axis, typed
from jitkern._declare.declaration import Family, families
from jitkern._declare.kernel import Kernel

_FOLDER = SOURCES / "varlen"

BACKWARD_OP = "varlen_backward"
DTYPES = ("bfloat16", "float16", "float32")
PACK_BLOCK, SCATTER_BLOCK = 256, 512

families["fused_pack_qkv"] = families["fused_scatter_to_padded"] = Family()
families[BACKWARD_OP] = Family(is_backward=True)

_SHARED: dict[str, Any] = {
    "source": _FOLDER / "varlen.py",
    "dtypes": DTYPES,
    "constants": {"WIDE": [True, False]},
    "types": {"INDEX": ["int32", "int64"]},
}

PACK = Kernel(
    "fused_pack_qkv",
    args=typed(
        "*T q k v; *T:16 q_out k_out v_out; *INDEX indices; i64 total_units; "
        "i32 row_units head_units seqlen source_rows"
    )
    | per_axis("q k v", ("batch", "token", "head"), "i64"),
    tiles=[{"BLOCK": PACK_BLOCK}],
    options={"num_warps": 8},
    **_SHARED,
)

SCATTER = Kernel(
    "fused_scatter_to_padded",
    args=typed(
        "*T packed; *T:16 out; *INDEX inverse; i64 total_units; "
        "i32 row_units head_units source_rows; i64 packed_token packed_head"
    ),
    tiles=[{"BLOCK": SCATTER_BLOCK}],
    options={"num_warps": 4},
    **_SHARED,
)

SUM_ROWS = Kernel(
    BACKWARD_OP,
    source=_FOLDER / "varlen.py",
    entry="sum_rows",
    args=typed(
        "*T source; *T:16 out; *i64 order starts; i64 total_units; i32 row_units head_units; "
        "i64 source_token source_head"
    ),
    dtypes=DTYPES,
    tiles=[{"BLOCK": SCATTER_BLOCK}],
    constants={"WIDE": [True, False]},
    options={"num_warps": 4},
)
