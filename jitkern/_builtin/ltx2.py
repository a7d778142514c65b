"""Declarations of the LTX-2 decoder fusions. Each has a single variant."""

from typing import Any

from jitkern._builtin.common import HOPPER_HEADERS, RASTER_AXES, SOURCES, per_axis, typed
from jitkern._declare.declaration import Family, families
from jitkern._declare.kernel import Kernel
from jitkern._model.signature import TensorMap

_FOLDER = SOURCES / "ltx2"

HEAD_SIZE = 64
WIDTH = 256  # of the residual norm, of a piece of a row in add3, and of the Hopper SwiGLU

QK_ROWS = 32
NORM_ROWS = 8
ADD3_ROWS = 8
ACTIVATION_BLOCK = 2048
SWIGLU_ROWS = 128

FUSIONS = ("ltx2_qk_norm_rope", "ltx2_residual_norm", "ltx2_residual_add3", "ltx2_swiglu")
# What the resolver looks for. Revision 1 did not record that.
RESOLVER_USES: list[dict[str, Any]] = [
    *({"op": op, "dtype": "bfloat16"} for op in FUSIONS),
    {"op": "fna3d", "dtype": "bfloat16", "values": {"DIM": HEAD_SIZE}},
]
families.update(dict.fromkeys(FUSIONS, Family(revision=3, once_unrecorded=RESOLVER_USES)))

_BF16 = ["bfloat16"]
_PANELS = TensorMap("T", (1, 1, 1, 64, 64), swizzle=128)
# Eager ops round every product, so none may become part of an FMA.
_EXACT = {"num_warps": 4, "enable_fp_fusion": False}

QK_NORM_ROPE = Kernel(
    "ltx2_qk_norm_rope",
    source=_FOLDER / "ltx2_qk_rope.py",
    entry="qk_norm_rope",
    args=typed(
        "*T:16 q k q_weight k_weight; *f32:16 cos_sin; *T:16 q_out k_out; f32 eps query_scale; "
        "i32 frames height width heads h_channel w_channel"
    )
    | per_axis("q k", RASTER_AXES),
    dtypes=_BF16,
    tiles=[{"ROWS": QK_ROWS}],
    options=_EXACT,
)

RESIDUAL_NORM = Kernel(
    "ltx2_residual_norm",
    source=_FOLDER / "ltx2_residual.py",
    entry="residual_norm",
    args=typed(
        "*T:16 x a b weight scale shift out; f32 eps; i32 has_b rows; "
        "i64:8 x_batch x_row a_batch a_row b_batch b_row scale_batch shift_batch"
    ),
    dtypes=_BF16,
    tiles=[{"ROWS": NORM_ROWS}],
    options=_EXACT,
)

RESIDUAL_ADD3 = Kernel(
    "ltx2_residual_add3",
    source=_FOLDER / "ltx2_residual.py",
    entry="residual_add3",
    args=typed(
        "*T:16 x a b c out; i64:8 whole; i32 leftover; i32:8 width; i64:8 x_row a_row b_row c_row"
    ),
    dtypes=_BF16,
    tiles=[{"ROWS": ADD3_ROWS}],
    options=_EXACT,
)

SILU_MULTIPLY = Kernel(
    "ltx2_swiglu",
    source=_FOLDER / "ltx2_activation.py",
    entry="silu_multiply",
    args=typed("*T:16 gate up; i64:4 count"),
    dtypes=_BF16,
    tiles=[{"BLOCK": ACTIVATION_BLOCK}],
    options=_EXACT,
)

HOPPER_SWIGLU = Kernel(
    "ltx2_swiglu",
    source=_FOLDER / "ltx2_swiglu_sm90.cu",
    entry="swiglu::swiglu",
    args=dict.fromkeys(("x", "gate", "up", "down"), _PANELS)
    | typed("*T:16 out; i64:8 out_batch; i32 tiles tiles_per_batch; *i32 counter"),
    dtypes=_BF16,
    tiles=[{"ROWS": SWIGLU_ROWS}],
    archs="sm_90",
    include_dirs=[HOPPER_HEADERS],
    options={"threads": 384, "shared_bytes": 7 * 32768 + 144},
)
