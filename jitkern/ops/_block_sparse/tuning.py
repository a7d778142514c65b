"""How the autotuner runs the portable kernels: on a video's blocks, with an eighth chosen."""

from typing import Any

import torch
from torch import Tensor

from jitkern._builtin import block_sparse as kernels
from jitkern._builtin.common import BLOCK_SIZES, ceil_div
from jitkern._declare.tuning.autotuner import Autotuner
from jitkern._declare.variant import Variant
from jitkern.ops._block_sparse.choices import from_map
from jitkern.ops._block_sparse.keys import prepare_keys
from jitkern.ops._block_sparse.launch import FULL_ROWS, LONG_KEYS, Call, attend, tuning_key
from jitkern.ops._block_sparse.scheduler import WORK_ROWS
from jitkern.ops._shared.plan import Plan, planned
from jitkern.ops._shared.tuning import example_generator, normal


@planned
def _run(plan: Plan, candidate: Variant, *tensors: Tensor) -> Tensor:
    q, k, v, block_map, sizes = tensors
    plan.force(candidate)
    keys = prepare_keys(plan, k, v, sizes, f"{candidate.constants['BITS']}bit")
    attend(plan, Call(q, keys, out := plan.empty(q.shape, q.dtype), from_map(plan, block_map)))
    return out


def _example(default: Variant, key: tuple[Any, ...]) -> list[Tensor]:
    """Twice the key's sizes, which is the middle of their buckets."""
    (block, keys, rows), generator = key[1::2], example_generator()
    heads, key_blocks = max(rows // keys, 1), ceil_div(2 * keys, block)
    query_blocks = ceil_div(2 * rows, heads * block)
    q, k, v = (
        normal(default, generator, 1, heads, blocks * block)
        for blocks in (query_blocks, key_blocks, key_blocks)
    )
    draws = torch.rand(1, heads, query_blocks, key_blocks, device=q.device, generator=generator)
    sizes = torch.full([key_blocks], block, dtype=torch.int32, device=q.device)
    sizes[4::5] = block // 4  # the tiles at a grid's edges
    return [q, k, v, draws < max(1 / 8, 2 / key_blocks), sizes]


def _typical(values: dict[str, Any]) -> list[tuple[object, ...]]:
    blocks = [block for block in BLOCK_SIZES if min(block, WORK_ROWS) == values["QUERIES"]]
    return [tuning_key(b, keys, FULL_ROWS) for b in blocks for keys in (LONG_KEYS // 4, LONG_KEYS)]


Autotuner(kernels.PORTABLE, _run, _example, _typical)
# A sum in another order may round a weight to the next of FP8's values.
Autotuner(kernels.PORTABLE_8BIT, _run, _example, _typical, tolerance=0.1)
