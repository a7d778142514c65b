"""Keys and values in the form that attention reads: as they are, in tile order, or in 8 bits."""

from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from jitkern._builtin import block_sparse as kernels
from jitkern._builtin.block_sparse import TOKEN_AXES
from jitkern._model.arch import OLDEST_WITH_FP8
from jitkern.ops._block_sparse.launch import Keys, as_int32, mma_variant
from jitkern.ops._block_sparse.pooling import INT8_VALUES, pool
from jitkern.ops._shared.checks import needs_gradient
from jitkern.ops._shared.implementations import Declined
from jitkern.ops._shared.plan import Plan, optional, strides

PRECISIONS = ("16bit", "8bit")


def parse_precision(precision: str) -> str:
    """`"16bit"` or `"8bit"`, from any letter case and with or without a hyphen or a space."""
    if precision in PRECISIONS:
        return precision
    name = str(precision).lower().replace("-", "").replace("_", "").replace(" ", "")
    if name not in PRECISIONS:
        raise ValueError(f'precision must be "16bit" or "8bit", not {precision!r}')
    return name


def check_precision(op: str, precision: str, *tensors: Tensor | None) -> None:
    if parse_precision(precision) == "8bit" and needs_gradient(*tensors):
        raise RuntimeError(
            f'{op} has no backward pass with precision="8bit", but an input requires a gradient; '
            "train in 16 bits, or call it under torch.no_grad()"
        )


def _narrow_values(plan: Plan, k: Tensor, block: int, precision: str) -> torch.dtype | None:
    """The values' dtype in the best 8-bit kernel that loads. None if the call takes 16 bits."""
    if parse_precision(precision) == "16bit":
        return None
    if plan.arch in kernels.MMA_8BIT.archs:
        with suppress(Declined):
            plan.require(mma_variant(k.dtype, k.shape[3], block, is_8bit=True))
            return INT8_VALUES
    return torch.float8_e4m3fn if plan.arch >= OLDEST_WITH_FP8 else None


def prepare_keys(plan: Plan, k: Tensor, v: Tensor, sizes: Tensor, precision: str) -> Keys:
    """From checked BHSD tensors."""
    if _narrow_values(plan, k, block := k.shape[2] // len(sizes), precision) is None:
        return Keys(plan.aligned(k), plan.aligned(v), as_int32(plan, sizes), block)
    return pool_keys(plan, k, v, sizes, precision)[0]


def pool_keys(
    plan: Plan,
    k: Tensor,
    v: Tensor,
    sizes: Tensor,
    precision: str,
    tokens: Tensor | None = None,
    queries: tuple[Tensor, Tensor] | None = None,
    block: int | None = None,
    of_key_means: torch.dtype | None = None,
) -> tuple[Keys, Tensor, Tensor]:
    """The same, and the block means of both. Row i is token `tokens[i]` if those are given.

    `queries` is Q, aligned, and its blocks' sizes, with which 8 bits even the channels out better.
    With `block`, the tensors may end with the last block's real rows.
    """
    k, v, sizes = plan.aligned(k), plan.aligned(v), as_int32(plan, sizes)
    batch, heads, rows, dim = k.shape
    block = block or (rows if tokens is None else len(tokens)) // len(sizes)
    shape, of_key_means = (batch, heads, len(sizes) * block, dim), of_key_means or k.dtype
    pool_rows = partial(pool, plan, sizes=sizes, block=block, dtype=k.dtype, tokens=tokens)
    if (values := _narrow_values(plan, k, block, precision)) is None:
        # Each key is read many times, so pooling leaves copies in tile order.
        copies = [None, None] if tokens is None else list(plan.empty((2, *shape), k.dtype))
        key_means = pool_rows(k, dtype=of_key_means, tiled=copies[0])
        value_means = pool_rows(v, tiled=copies[1])
        k, v = (x if copy is None else copy for x, copy in zip((k, v), copies, strict=True))
        return Keys(k, v, sizes, block), key_means, value_means

    statistics = plan.empty((batch, heads, kernels.STATISTICS, dim), torch.float32)
    q, query_sizes = queries or (k, sizes[:0])
    plan.launch(
        kernels.SAMPLE.variant(k.dtype, DIM=dim),
        2 * batch * heads,
        q=q,
        k=k,
        v=v,
        query_sizes=query_sizes,
        query_blocks=len(query_sizes),
        heads_per_key=q.shape[1] // heads,
        statistics=statistics,
        sizes=sizes,
        has_integer_values=int(values == INT8_VALUES),
        heads=heads,
        blocks=len(sizes),
        block_size=block,
        **optional(tokens=tokens),
        **strides(TOKEN_AXES, q=q, k=k, v=v),
    )
    k_bytes, v_bytes = plan.empty(shape, torch.int8), plan.empty(shape, values)
    key_scales = plan.empty(shape[:3], torch.float32)
    quantise = partial(pool_rows, statistics=statistics)
    key_means = quantise(k, dtype=of_key_means, tiled=k_bytes, key_scales=key_scales)
    value_means = quantise(v, tiled=v_bytes)
    quantise(v, tiled=v_bytes, is_second_try=True)
    return Keys(k_bytes, v_bytes, sizes, block, key_scales, statistics), key_means, value_means
