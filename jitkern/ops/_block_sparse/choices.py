"""The key blocks that each query block attends to, in the form that each kernel reads.

Callers give a bool map or index lists. The Hopper kernel and the backward pass read bits, and the
other kernels pieces (see block_choices.py). All have axes for batch, head and query block, and a
batch or head axis of one serves every one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitkern._builtin import block_sparse as kernels
from jitkern._builtin.common import ceil_div
from jitkern._declare.kernel import Kernel
from jitkern.ops._shared.checks import MAX_COUNT, check_gpu_inputs, check_tensor
from jitkern.ops._shared.plan import Plan, strides
from jitkern.ops._shared.registration import register

MAP_AXES = ("batch", "heads", "query blocks", "key blocks")


class Choices(NamedTuple):
    """A map or lists, as the kernels that convert them take it."""

    shape: torch.Size  # batch, heads, query blocks, and the most that one of those can choose
    arguments: dict[str, Any]
    to_bits: Kernel
    to_pieces: Kernel

    def convert(self, plan: Plan, kernel: Kernel, **outputs: object) -> None:
        plan.launch(kernel.variant(), self.shape[:3].numel(), **outputs, **self.arguments)


class Bits(NamedTuple):
    """Choices as contiguous int32 `[batch, heads, rows, words]`."""

    words: Tensor
    most: int  # that one row can have set

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.words.shape[:3], self.most))


def as_bits(plan: Plan, choices: Choices, key_blocks: int) -> Bits:
    words = plan.full((*choices.shape[:3], ceil_div(key_blocks, 32)), 0)
    choices.convert(plan, choices.to_bits, bits=words)
    return Bits(words, min(choices.shape[3], key_blocks))


def from_map(plan: Plan, block_map: Tensor) -> Choices:
    flags = block_map if block_map.stride(-1) == 1 else plan.copy(block_map)
    sizes = dict(zip(("heads", "query_blocks", "key_blocks"), flags.shape[1:], strict=True))
    steps = strides(("batch", "head", "query"), map=flags)
    arguments = {"block_map": flags.view(torch.uint8), **sizes, **steps}
    return Choices(flags.shape, arguments, kernels.MAP_TO_BITS, kernels.MAP_TO_PIECES)


def from_lists(lists: Tensor, counts: Tensor, key_blocks: int) -> Choices:
    """Choices from index lists and their counts, both contiguous int32."""
    sizes = {"list_length": lists.shape[-1], "key_blocks": key_blocks}
    arguments = {"lists": lists, "counts": counts, **sizes}
    return Choices(lists.shape, arguments, kernels.LISTS_TO_BITS, kernels.LISTS_TO_PIECES)


def with_all_axes(block_map: Tensor) -> Tensor:
    """Give a map the batch axis, or batch and heads axes, that it may leave out."""
    is_short = isinstance(block_map, Tensor) and block_map.dim() in (2, 3)
    return block_map[(None,) * (4 - block_map.dim())] if is_short else block_map


def without_repeats(*tensors: Tensor) -> list[Tensor]:
    """Undo an `expand` over batch or heads that all share, so that each row is converted once."""
    kept = [slice(None if any(x.stride(axis) for x in tensors) else 1) for axis in (0, 1)]
    return [x[tuple(kept)] for x in tensors]


def map_to_index(block_map: Tensor) -> tuple[Tensor, Tensor]:
    """int32 `(q2k_idx, q2k_num)`: each row's chosen blocks, ascending and then -1, and how many."""
    return _map_to_index(with_all_axes(block_map))


class _Arguments(NamedTuple):
    block_map: Tensor


def _check(args: _Arguments) -> None:
    block_map = args.block_map
    check_tensor("map_to_index", "block_map", block_map, MAP_AXES, [torch.bool])
    check_gpu_inputs("map_to_index", block_map)
    batch, heads, query_blocks, key_blocks = block_map.shape
    if batch * heads * query_blocks > MAX_COUNT or key_blocks > MAX_COUNT // 2:
        raise ValueError(f"map_to_index takes at most {MAX_COUNT} rows of {MAX_COUNT // 2} blocks")


def _allocate(args: _Arguments) -> tuple[Tensor, Tensor]:
    lists = args.block_map.new_empty(args.block_map.shape, dtype=torch.int32)
    return lists, lists.new_empty(lists.shape[:3])


def _plan(plan: Plan, args: _Arguments) -> tuple[Tensor, Tensor]:
    lists, counts = (plan.empty(args.block_map.shape[:n], torch.int32) for n in (4, 3))
    from_map(plan, args.block_map).convert(plan, kernels.MAP_TO_LISTS, lists=lists, counts=counts)
    return lists, counts


_map_to_index = register("map_to_index", _Arguments, _check, _allocate, _plan)
