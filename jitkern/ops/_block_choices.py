"""The key blocks that each query block attends to, in the form that each kernel reads.

Callers give a bool map or index lists. The portable kernel walks lists, and the Hopper kernel bits.
All have axes for batch, head and query block, and a batch or head axis of one serves every one.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from jitkern._builtin import block_sparse as kernels
from jitkern.ops._checks import MAX_COUNT, check_gpu_inputs, check_tensor
from jitkern.ops._registration import register

MAP_AXES = ("batch", "heads", "query blocks", "key blocks")


class BlockLists(NamedTuple):
    lists: Tensor
    counts: Tensor

    @property
    def rows(self) -> torch.Size:
        return self.counts.shape

    def as_lists(self) -> "BlockLists":
        return BlockLists(self.lists.contiguous(), self.counts.contiguous())

    def set_bits(self, bits: Tensor, key_blocks: int) -> None:
        kernels.LISTS_TO_BITS.variant().launch(
            self.rows.numel(), bits, *self.as_lists(), self.lists.shape[-1], key_blocks
        )


class BlockMap(NamedTuple):
    chosen: Tensor

    @property
    def rows(self) -> torch.Size:
        return self.chosen.shape[:3]

    def as_lists(self) -> BlockLists:
        lists = BlockLists(*_allocate_lists(self.chosen))
        kernels.MAP_TO_LISTS.variant().launch(self.rows.numel(), *lists, *self._arguments())
        return lists

    def set_bits(self, bits: Tensor, key_blocks: int) -> None:
        kernels.MAP_TO_BITS.variant().launch(self.rows.numel(), bits, *self._arguments())

    def _arguments(self) -> tuple[object, ...]:
        chosen = self.chosen if self.chosen.stride(-1) == 1 else self.chosen.contiguous()
        return chosen.view(torch.uint8), *chosen.shape[1:], *chosen.stride()[:3]


Choices = BlockLists | BlockMap


def with_all_axes(block_map: Tensor) -> Tensor:
    """A map may leave out its batch axis, or both batch and heads."""
    is_short = isinstance(block_map, Tensor) and block_map.dim() in (2, 3)
    return block_map[(None,) * (4 - block_map.dim())] if is_short else block_map


def without_repeats(*tensors: Tensor) -> list[Tensor]:
    """Undo an `expand` over batch or heads that all share, so that each row is converted once."""
    kept = [slice(None if any(x.stride(axis) for x in tensors) else 1) for axis in (0, 1)]
    return [x[tuple(kept)] for x in tensors]


def map_to_index(block_map: Tensor) -> tuple[Tensor, Tensor]:
    """int32 `(q2k_idx, q2k_num)`: each row's chosen blocks, ascending and then -1, and how many."""
    return _map_to_index(with_all_axes(block_map))


def _check(block_map: Tensor) -> None:
    check_tensor("map_to_index", "block_map", block_map, MAP_AXES, [torch.bool])
    check_gpu_inputs("map_to_index", block_map)
    batch, heads, query_blocks, key_blocks = block_map.shape
    if batch * heads * query_blocks > MAX_COUNT or key_blocks > MAX_COUNT // 2:
        raise ValueError(f"map_to_index takes at most {MAX_COUNT} rows of {MAX_COUNT // 2} blocks")


def _allocate_lists(block_map: Tensor) -> tuple[Tensor, Tensor]:
    shape = block_map.shape
    lists = block_map.new_empty(shape, dtype=torch.int32)
    return lists, lists.new_empty(shape[:3])


def _run(block_map: Tensor) -> tuple[Tensor, Tensor]:
    lists, counts = BlockMap(block_map).as_lists()
    return lists, counts


_map_to_index = register(
    "map_to_index(Tensor block_map) -> (Tensor, Tensor)",
    check=_check,
    allocate=_allocate_lists,
    run=_run,
)
