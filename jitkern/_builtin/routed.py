"""Routed attention's own passes. Its pooling and its attention are the block-sparse op's."""

from typing import Any

from jitkern._builtin import block_sparse
from jitkern._builtin.common import ATTENTION_DTYPES, DIMS, SOURCES, typed
from jitkern._declare.declaration import Family, families
from jitkern._declare.kernel import Kernel

OP = "routing"
BLOCK = 64
CENTRE_CHANNELS, ROUTE_QUERIES = 32, 64

families[OP] = Family(traits=["DIM"])


def _routing(entry: str, args: str, tile: dict[str, int], options: Any) -> Kernel:
    return Kernel(
        OP,
        source=SOURCES / "routed" / "routing.py",
        entry=entry,
        args=typed(args),
        dtypes=ATTENTION_DTYPES,
        tiles=[tile],
        constants={"DIM": DIMS},
        include_dirs=[block_sparse.FOLDER],
        options=options,
    )


CENTRE = _routing(
    "centre_keys",
    "*f32:16 means; *T:16 parts; *f32:16 moments; i32 blocks",
    {"ROWS": 256, "CHANNELS": CENTRE_CHANNELS},
    {"num_warps": 8},
)
ROUTE = _routing(
    "route_blocks",
    "*f32:16 query_means; *T:16 key_parts value_means; *f32:16 moments; *i32 exact_bits bits "
    "counts; *f32:16 tail tail_logits; i32 heads_per_key query_blocks keys; "
    "f32 scale threshold",
    {"QUERIES": ROUTE_QUERIES},
    lambda values: {"num_warps": 4, "num_stages": 3 if values["arch"] == 90 else 2},
)
