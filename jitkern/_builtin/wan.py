"""The fusions of a Wan block. A variant takes any width up to its own."""

from typing import Any

from jitkern._builtin.common import ATTENTION_DTYPES, DIMS, SOURCES
from jitkern._declare.declaration import Family, families
from jitkern._declare.kernel import Kernel

OP = "wan_fusions"
WIDTHS = (2048, 4096, 8192)  # for the 1.3B, 5B and 14B models
AXES = ("batch", "token")

families[OP] = Family(traits=["DIM"])

_SHARED: dict[str, Any] = {
    "source": SOURCES / "wan" / "wan_block.py",
    "dtypes": ATTENTION_DTYPES,
    "tiles": [{"WIDTH": width} for width in WIDTHS],
    "options": lambda values: {"num_warps": values["WIDTH"] // 512},
}

RESIDUAL_NORM = Kernel(
    OP,
    entry="residual_norm",
    args={
        "x": "*T:16",
        "wide_x": "*f32:16",
        "branch": "*T:16",
        **dict.fromkeys(("gate", "scale", "shift", "wide_total"), "*f32:16"),
        "out": "*T:16",
        **dict.fromkeys(("has_wide_x", "has_branch", "has_gate", "has_scale", "tokens"), "i32"),
        "width": "i32:8",
        "eps": "f32",
        **{f"{x}_{axis}": "i64:8" for x in ("x", "branch") for axis in AXES},
        **{f"{x}_{axis}": "i64:4" for x in ("gate", "scale", "shift") for axis in AXES},
    },
    **_SHARED,
)

NORM_ROPE = Kernel(
    OP,
    entry="norm_rope",
    args={
        **dict.fromkeys(("x", "weight"), "*T:16"),
        **dict.fromkeys(("cos", "sin"), "*f32:16"),
        "out": "*T:16",
        **dict.fromkeys(("tokens", "heads"), "i32"),
        "eps": "f32",
        **dict.fromkeys(("x_batch", "x_token"), "i64:8"),
        **dict.fromkeys(("cos_token", "sin_token"), "i64:4"),
    },
    constants={"DIM": DIMS},
    **_SHARED,
)
