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


def _exact(op: str, file: str, entry: str, args: dict[str, str], **tile: int) -> Kernel:
    """Eager ops round every product, so none may become part of an FMA."""
    options, path = {"num_warps": 4, "enable_fp_fusion": False}, _FOLDER / f"ltx2_{file}.py"
    return Kernel(
        op, source=path, entry=entry, args=args, dtypes=_BF16, tiles=[tile], options=options
    )


_QK = typed(
    "*T:16 q k q_weight k_weight; *f32:16 cos_sin; *T:16 q_out k_out; f32 eps query_scale; "
    "i32 frames height width heads h_channel w_channel"
) | per_axis("q k", RASTER_AXES)
_NORM = typed(
    "*T:16 x a b weight scale shift out; f32 eps; i32 has_b rows; "
    "i64:8 x_batch x_row a_batch a_row b_batch b_row scale_batch shift_batch"
)
_ADD3 = typed("*T:16 x a b c out; i64:8 whole; i32 leftover; i32:8 width") | per_axis(
    "x a b c", ["row"]
)
_SILU = typed("*T:16 gate up; i64:4 count")

QK_NORM_ROPE = _exact("ltx2_qk_norm_rope", "qk_rope", "qk_norm_rope", _QK, ROWS=QK_ROWS)
RESIDUAL_NORM = _exact("ltx2_residual_norm", "residual", "residual_norm", _NORM, ROWS=NORM_ROWS)
RESIDUAL_ADD3 = _exact("ltx2_residual_add3", "residual", "residual_add3", _ADD3, ROWS=ADD3_ROWS)
SILU_MULTIPLY = _exact("ltx2_swiglu", "activation", "silu_multiply", _SILU, BLOCK=ACTIVATION_BLOCK)

HOPPER_SWIGLU = Kernel(
    "ltx2_swiglu",
    source=_FOLDER / "ltx2_swiglu_sm90.cu",
    entry="swiglu::swiglu",
    args=dict.fromkeys(("x", "gate", "up", "down"), _PANELS)
    | typed("*T:16 out; i64:8 out_batch; i32 tiles tiles_per_batch; *i32 counter"),
    dtypes=_BF16,
    tiles=[{"ROWS": SWIGLU_ROWS}],
    archs="sm_90",
    include_dirs=HOPPER_HEADERS,
    options={"threads": 384, "shared_bytes": 7 * 32768 + 144},
)
