"""The fusions of a Wan block. A variant takes any width up to its own."""

from typing import Any

from jitkern._builtin.common import ATTENTION_DTYPES, DIMS, SOURCES, per_axis, typed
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
        **typed("*T:16 x; *f32:16 wide_x; *T:16 branch; *f32:16 gate scale shift wide_total"),
        **typed("*T:16 more_gate more_scale more_shift out"),
        **typed("i32 has_wide_x has_branch has_gate has_scale has_more_gate has_more_scale tokens"),
        **typed("i32:8 width; f32 eps") | per_axis("x branch", AXES),
        **per_axis("gate scale shift", AXES, "i64:4"),
        **per_axis("more_gate more_scale more_shift", AXES),
    },
    **_SHARED,
)

NORM_ROPE = Kernel(
    OP,
    entry="norm_rope",
    args=typed(
        "*T:16 x weight; *f32:16 cos sin; *T:16 out; i32 tokens heads; f32 eps; "
        "i64:8 x_batch x_token; i64:4 cos_token sin_token"
    ),
    constants={"DIM": DIMS},
    **_SHARED,
)
