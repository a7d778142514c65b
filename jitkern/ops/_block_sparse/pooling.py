"""The mean of each block's real rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from jitkern._builtin import block_sparse as kernels
from jitkern._builtin.block_sparse import TOKEN_AXES
from jitkern._builtin.common import DIMS
from jitkern.ops._block_sparse.launch import as_int32, check_rows, check_sizes
from jitkern.ops._shared import checks
from jitkern.ops._shared.checks import BSHD, HALF_DTYPES, MAX_COUNT, check_tensor, whole_number
from jitkern.ops._shared.implementations import note_choice
from jitkern.ops._shared.plan import Plan, optional, strides
from jitkern.ops._shared.registration import register

_OP = "mean_pool_tiles"
_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)
INT8_VALUES = torch.uint8  # their tensors' dtype, as block_quantise.py says
_BY_TILED = {
    torch.float32: kernels.POOL_DOTS,
    torch.int8: kernels.POOL_KEYS,
    torch.float8_e4m3fn: kernels.POOL_VALUES,
    INT8_VALUES: kernels.POOL_INT8_VALUES,
}


def mean_pool_tiles(x: Tensor, sizes: Tensor, block_size: int) -> Tensor:
    """fp32 `[B, H, N, D]` from BSHD, on any device: the mean of each block's first `sizes` rows.

    An empty block gives 0.
    """
    block = whole_number("block_size", block_size, 1, MAX_COUNT)
    check_tensor(_OP, "x", x, BSHD, _DTYPES)
    if checks.on_gpu(x) and x.dtype in HALF_DTYPES and x.shape[-1] in DIMS:
        return _on_gpu(x, sizes, block)
    _check_sizes(args := _Arguments(x, sizes, block))
    return _in_torch(args)


class _Arguments(NamedTuple):
    x: Tensor
    sizes: Tensor
    block_size: int


def _in_torch(args: _Arguments) -> Tensor:
    note_choice("torch", {"portable": "it needs a GPU, 16-bit heads of 64 or 128, and no gradient"})
    x, sizes, block = args
    sizes = sizes.long().clamp(0, block)[:, None]
    real = (torch.arange(block, device=x.device) < sizes)[..., None]
    rows = x.transpose(1, 2).unflatten(2, (sizes.shape[0], block))
    means: Tensor = rows.where(real, 0).sum(3, dtype=torch.float32) / sizes.clamp(min=1)
    return means.contiguous()


def pool(
    plan: Plan,
    x: Tensor,
    sizes: Tensor,
    block: int,
    dtype: torch.dtype,
    tokens: Tensor | None = None,
    tiled: Tensor | None = None,
    statistics: Tensor | None = None,
    key_scales: Tensor | None = None,
    is_second_try: bool = False,
    sums_padding: bool = False,
) -> Tensor:
    """The means of a BHSD tensor, in which row i is token `tokens[i]` if those are given.

    The same pass writes the rows to `tiled`, if given, and quantises them if that holds bytes.
    If it is fp32, it gets their dots with a centre, which heads may share.
    """
    batch, heads, _, dim = x.shape
    x, blocks = plan.aligned(x), len(sizes)
    means = plan.empty((batch, heads, blocks, dim), dtype)
    kernel = kernels.POOL if tiled is None else _BY_TILED.get(tiled.dtype, kernels.POOL)
    plan.launch(
        kernel.variant(x.dtype, DIM=dim, MEAN=dtype),
        batch * heads * blocks,
        x=x,
        means=means,
        sizes=as_int32(plan, sizes),
        heads=heads,
        heads_per_key=1 if statistics is None else heads // statistics.shape[1],
        blocks=blocks,
        block_size=block,
        statistics=statistics,
        key_scales=key_scales,
        is_second_try=int(is_second_try),
        sums_padding=int(sums_padding),
        **optional(tokens=tokens, tiled=tiled),
        **strides(TOKEN_AXES, x=x),
    )
    return means


def _check_sizes(args: _Arguments) -> None:
    x, sizes, block = args
    check_sizes(_OP, "sizes", sizes)
    if sizes.device != x.device:
        raise ValueError(f"{_OP} takes tensors on one device, not on {x.device}, {sizes.device}")
    if x.shape[1] != sizes.shape[0] * block:
        raise ValueError(f"{_OP}: {x.shape[1]} tokens are not {sizes.shape[0]} blocks of {block}")


def _check(args: _Arguments) -> None:
    _check_sizes(args)
    checks.check_gpu_inputs(_OP, args.x)
    check_rows(_OP, args.x.shape[0] * args.x.shape[2], args.x.shape[1])


def _allocate(args: _Arguments) -> Tensor:
    batch, _, heads, dim = args.x.shape
    return args.x.new_empty((batch, heads, args.sizes.shape[0], dim), dtype=torch.float32)


def _plan(plan: Plan, args: _Arguments) -> Tensor:
    return pool(plan, args.x.transpose(1, 2), args.sizes, args.block_size, torch.float32)


_on_gpu = register(_OP, _Arguments, _check, _allocate, _plan, _in_torch)
