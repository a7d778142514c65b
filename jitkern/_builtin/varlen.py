"""Variable-length pack and scatter. `WIDE` moves 16 bytes at a time; without it, one element."""

from typing import Any

from jitkern._builtin.common import SOURCES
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
    args={
        **dict.fromkeys(("q", "k", "v"), "*T"),
        **dict.fromkeys(("q_out", "k_out", "v_out"), "*T:16"),
        "indices": "*INDEX",
        "total_units": "i64",
        **dict.fromkeys(("row_units", "head_units", "seqlen", "source_rows"), "i32"),
        **{f"{x}_{axis}": "i64" for x in "qkv" for axis in ("batch", "token", "head")},
    },
    tiles=[{"BLOCK": PACK_BLOCK}],
    options={"num_warps": 8},
    **_SHARED,
)

SCATTER = Kernel(
    "fused_scatter_to_padded",
    args={
        "packed": "*T",
        "out": "*T:16",
        "inverse": "*INDEX",
        "total_units": "i64",
        **dict.fromkeys(("row_units", "head_units", "source_rows"), "i32"),
        **dict.fromkeys(("packed_token", "packed_head"), "i64"),
    },
    tiles=[{"BLOCK": SCATTER_BLOCK}],
    options={"num_warps": 4},
    **_SHARED,
)

SUM_ROWS = Kernel(
    BACKWARD_OP,
    source=_FOLDER / "varlen.py",
    entry="sum_rows",
    args={
        "source": "*T",
        "out": "*T:16",
        **dict.fromkeys(("order", "starts"), "*i64"),
        "total_units": "i64",
        **dict.fromkeys(("row_units", "head_units"), "i32"),
        **dict.fromkeys(("source_token", "source_head"), "i64"),
    },
    dtypes=DTYPES,
    tiles=[{"BLOCK": SCATTER_BLOCK}],
    constants={"WIDE": [True, False]},
    options={"num_warps": 4},
)
