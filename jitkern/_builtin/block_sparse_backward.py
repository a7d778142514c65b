"""The backward pass of block-sparse and video sparse attention."""

from typing import Any

from jitkern._builtin.block_sparse import (
    FOLDER,
    HOPPER_SHARED_BYTES,
    SCHEDULE,
    ints,
    piece_maps,
    token_strides,
)
from jitkern._builtin.common import ATTENTION_DTYPES, BACKWARD_HELPERS, DIMS, HOPPER_HEADERS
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
    {
        **dict.fromkeys(("row_lse", "row_delta"), "*f32"),
        "slice_sizes": "*i32",
        **dict.fromkeys(("tiled", "d_out", "out"), "*T:16"),
        **dict.fromkeys(("lse", "d_lse"), "*f32"),
        **dict.fromkeys(("sizes", "tokens"), "*i32"),
        **ints("has_d_lse", "has_sizes", "has_tokens"),
        **ints("heads", "slices", "block_size", "last_multiple"),
        **token_strides("d_out", "out"),
    },
)
SPLIT_COARSE = _with_heads(
    "split_coarse_term",
    {
        **dict.fromkeys(("d_gate", "d_coarse"), "*T:16"),
        **dict.fromkeys(("delta", "lse"), "*f32"),
        **dict.fromkeys(("d_out", "gate"), "*T:16"),
        "coarse": "*f32:16",
        **dict.fromkeys(("sizes", "tokens"), "*i32"),
        **ints("has_gate", "has_tokens", "heads", "blocks", "block_size"),
        **token_strides("d_out", "gate", "d"),
    },
)

LINK = Kernel(
    OP,
    source=FOLDER / "block_links.py",
    entry="link_slices",
    args={
        **dict.fromkeys(("by_query", "by_key", "key_sizes"), "*i32"),
        **dict.fromkeys(("chosen", "query_sizes", "sizes"), "*i32"),
        **ints("heads", "query_slices", "key_slices", "block_size"),
        **dict.fromkeys(("chosen_batch", "chosen_head"), "i64"),
    },
    tiles=[{"WORDS": LINK_WORDS}],
    options={"num_warps": 4},
)
LIST_LINKS = Kernel(
    OP,
    source=FOLDER / "block_links.py",
    entry="list_links",
    args={
        "entries": "*i32",
        **dict.fromkeys(("spans", "taken"), "*i64"),
        **dict.fromkeys(("links", "sizes"), "*i32"),
        **ints("own_slices", "other_slices", "sizes_step"),
    },
    tiles=[{"WORDS": 8}],
    options={"num_warps": 1},
)
PACK_SLICES = Kernel(
    OP,
    source=FOLDER / "block_packing_sm90.py",
    entry="pack_slices",
    args={
        **dict.fromkeys(("quarters", "joint_links", "links", "sizes"), "*i32"),
        **ints("sizes_step", "slices", "words", "per_block"),
    },
    tiles=[{"ROWS": PACK_ROWS}],
    archs="sm_90",
    options={"num_warps": 8},
)

_OWN = {
    **dict.fromkeys(("own_qk", "own_ov", "d_qk", "d_v", "d_qk_means", "d_v_means"), "*T:16"),
    **dict.fromkeys(("lse", "delta"), "*f32:16"),
    **dict.fromkeys(("own_sizes", "block_sizes", "tokens"), "*i32"),
    **ints("has_means", "has_tokens", "heads", "own_heads", "other_heads"),
    **ints("own_slices", "block_size", "own_sizes_step"),
    "scale": "f32",
    **token_strides("own_qk", "own_ov", "d"),
}
_SIDES = {"DIM": DIMS, "FOR_KEYS": [False, True]}

PORTABLE = _with_heads(
    "block_sparse_backward",
    {
        **_OWN,
        **dict.fromkeys(("qk", "ov"), "*T:16"),
        **token_strides("qk", "ov"),
        "entries": "*i32",
        "spans": "*i64",
        **ints("has_links", "own_rows", "other_rows"),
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
    archs="sm_90",
    include_dirs=[HOPPER_HEADERS],
    options={"threads": 384, "shared_bytes": HOPPER_SHARED_BYTES},
)
