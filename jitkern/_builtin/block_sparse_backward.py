"""The backward pass of block-sparse and video sparse attention."""

from typing import Any

from jitkern._builtin.block_sparse import FOLDER, ON_HOPPER, SCHEDULE, TOKEN_AXES, piece_maps
from jitkern._builtin.common import ATTENTION_DTYPES, BACKWARD_HELPERS, DIMS, per_axis, typed
from jitkern._declare.declaration import Family, families
from jitkern._declare.kernel import Kernel

OP = "block_sparse_attn_backward"
LINK_WORDS = 4
PACK_ROWS = 128

families[OP] = Family(traits=["DIM"], revision=2, is_backward=True)


def _with_heads(entry: str, args: dict[str, str], **more: Any) -> Kernel:
    defaults: dict[str, Any] = {"constants": {"DIM": DIMS}, "options": {"num_warps": 4}}
    return Kernel(
        OP,
        source=FOLDER / "block_backward.py",
        entry=entry,
        args=args,
        dtypes=ATTENTION_DTYPES,
        include_dirs=[BACKWARD_HELPERS],
        **defaults | more,
    )


PREPARE = _with_heads(
    "prepare_queries",
    typed(
        "*f32 row_lse row_delta; *i32 slice_sizes; *T:16 tiled d_out out; *f32 lse d_lse; *i32 "
        "sizes tokens; i32 has_d_lse has_sizes has_tokens heads slices block_size last_multiple"
    )
    | per_axis("d_out out", TOKEN_AXES),
)
SPLIT_COARSE = _with_heads(
    "split_coarse_term",
    typed(
        "*T:16 d_gate d_coarse; *f32 delta lse; *T:16 d_out gate; *f32:16 coarse; "
        "*i32 sizes tokens; i32 has_gate has_tokens heads blocks block_size"
    )
    | per_axis("d_out gate d", TOKEN_AXES),
)

LINK = Kernel(
    OP,
    source=FOLDER / "block_links.py",
    entry="link_slices",
    args=typed(
        "*i32 by_query by_key key_sizes chosen query_sizes sizes; "
        "i32 heads query_slices key_slices block_size; i64 chosen_batch chosen_head"
    ),
    tiles=[{"WORDS": LINK_WORDS}],
    options={"num_warps": 4},
)
LIST_LINKS = Kernel(
    OP,
    source=FOLDER / "block_links.py",
    entry="list_links",
    args=typed(
        "*i32 entries; *i64 spans taken; *i32 links sizes; i32 own_slices other_slices sizes_step"
    ),
    tiles=[{"WORDS": 8}],
    options={"num_warps": 1},
)
PACK_SLICES = Kernel(
    OP,
    source=FOLDER / "block_packing_sm90.py",
    entry="pack_slices",
    args=typed("*i32 quarters joint_links links sizes; i32 sizes_step slices words per_block"),
    tiles=[{"ROWS": PACK_ROWS}],
    archs="sm_90",
    options={"num_warps": 8},
)

_OWN = typed(
    "*T:16 own_qk own_ov d_qk d_v d_qk_means d_v_means; *f32:16 lse delta; "
    "*i32 own_sizes block_sizes tokens; i32 has_means has_tokens heads own_heads other_heads "
    "own_slices block_size own_sizes_step; f32 scale"
) | per_axis("own_qk own_ov d", TOKEN_AXES)
_SIDES = {"DIM": DIMS, "FOR_KEYS": [False, True]}

PORTABLE = _with_heads(
    "block_sparse_backward",
    {
        **_OWN | typed("*T:16 qk ov") | per_axis("qk ov", TOKEN_AXES),
        **typed("*i32 entries; *i64 spans; i32 has_links own_rows other_rows"),
    },
    constants=_SIDES | {"STEP": [32]},
    options={"num_warps": 4, "num_stages": 2},
)

HOPPER = Kernel(
    OP,
    source=FOLDER / "block_sparse_backward_sm90.cu",
    entry="block_sparse::block_sparse_backward",
    args={**_OWN, **SCHEDULE, "quarters": "*i32", "links": "*i32", **piece_maps("qk", "ov")},
    dtypes=ATTENTION_DTYPES,
    tiles=[{"KEYS": 64}],
    constants=_SIDES,
    **ON_HOPPER,
)
