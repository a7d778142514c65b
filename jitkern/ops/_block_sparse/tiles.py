"""Tile metadata: how a (T, H, W) grid of tokens is reordered into tiles and padded.

Tiles are numbered with W fastest. Inside a tile its real tokens come in raster order, and padding
follows them. Results are cached per device and shared between callers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from jitkern._builtin.common import BLOCK_SIZES, ceil_div
from jitkern._cuda.device_cache import device_cache
from jitkern._cuda.torch_state import is_capturing, is_traced
from jitkern.ops._shared import checks
from jitkern.ops._shared.checks import INTEGERS, MAX_COUNT, Triple

VSA_TILE_SIZE = (4, 4, 4)

Device = torch.device | str | int


class _Tiling(NamedTuple):
    partition: Tensor
    reverse: Tensor
    sizes: Tensor
    non_pad: Tensor


# For block sizes that we made: their version then, and their grid and tile.
_origins = WeakTensorKeyDictionary()


def get_tile_partition_indices(
    dit_seq_shape: Sequence[int], tile_size: Sequence[int], device: Device
) -> Tensor:
    """int64 `[T*H*W]`: the raster ids of the tokens, tile after tile."""
    return _tiling(device, *_triples(dit_seq_shape, tile_size)).partition


def get_reverse_tile_partition_indices(
    dit_seq_shape: Sequence[int], tile_size: Sequence[int], device: Device
) -> Tensor:
    """The inverse permutation of `get_tile_partition_indices`."""
    return _tiling(device, *_triples(dit_seq_shape, tile_size)).reverse


def construct_variable_block_sizes(
    dit_seq_shape: Sequence[int],
    num_tiles: Sequence[int],
    device: Device,
    tile_size: Sequence[int] = VSA_TILE_SIZE,
) -> Tensor:
    """int32 `[tiles]`: how many real tokens each tile holds."""
    grid, tile = _triples(dit_seq_shape, tile_size)
    if checks.triple("num_tiles", num_tiles) != (counts := checks.tile_counts(grid, tile)):
        raise ValueError(f"grid {grid} has {counts} tiles of {tile}, but num_tiles is {num_tiles}")
    return _tiling(device, grid, tile).sizes


def get_non_pad_index(variable_block_sizes: Tensor, max_block_size: int) -> Tensor:
    """int64, ascending: the rows of real tokens when each block is padded to `max_block_size`.

    The length depends on the sizes, so sizes that did not come from this module are read back from
    the device.
    """
    sizes = variable_block_sizes
    checks.check_tensor("get_non_pad_index", "variable_block_sizes", sizes, ("blocks",), INTEGERS)
    block = checks.whole_number("max_block_size", max_block_size, 1, MAX_COUNT)
    if not is_traced() and sizes in _origins:
        version, grid, tile = _origins[sizes]
        if version == sizes._version and block == math.prod(tile):
            return _tiling(sizes.device, grid, tile).non_pad
    real = torch.arange(block, device=sizes.device) < sizes[:, None]
    return real.flatten().nonzero().flatten()


def build_vsa_metadata(
    dit_seq_shape: Sequence[int], tile_size: Sequence[int] = VSA_TILE_SIZE, device: Device = "cuda"
) -> dict[str, Any]:
    """All the tile metadata of a grid, for tiles of 64, 128 or 256 tokens."""
    grid, tile = _triples(dit_seq_shape, tile_size)
    volume = tile_volume(tile)
    tiling = _tiling(device, grid, tile)
    return {
        "tile_partition_indices": tiling.partition,
        "reverse_tile_partition_indices": tiling.reverse,
        "variable_block_sizes": tiling.sizes,
        "non_pad_index": tiling.non_pad,
        "num_tiles": checks.tile_counts(grid, tile),
        "max_block_size": volume,
    }


def tile_volume(tile: Triple) -> int:
    if (volume := tile[0] * tile[1] * tile[2]) not in BLOCK_SIZES:
        raise ValueError(f"Unsupported VSA tile volume {volume} of tile {tile}; use 64, 128 or 256")
    return volume


class Layout(NamedTuple):
    """A sequence of tokens: a video's grid, with segments of these lengths before and after it."""

    grid: Triple
    tile: Triple
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()

    @property
    def tiles(self) -> int:
        t, h, w = checks.tile_counts(self.grid, self.tile)
        return t * h * w

    @property
    def other_blocks(self) -> int:
        return sum(ceil_div(n, tile_volume(self.tile)) for n in (*self.before, *self.after))


@device_cache()
def tiled_tokens(device: torch.device, layout: Layout) -> Tensor:
    """int32: the token in each row of the padded blocks, or -1; then the blocks' sizes.

    The segments' blocks come first, and then the video's tiles.
    """
    (grid, tile, before, after), block = layout, math.prod(layout.tile)
    tiling, start = _tiling(device, grid, tile), 0
    tokens, sizes = [], []
    for place, length in enumerate((*before, math.prod(grid), *after)):
        if place == len(before):
            video = tiling.sizes.new_full([len(tiling.sizes) * block], -1)
            video.scatter_(0, tiling.non_pad, tiling.partition.int() + start)
        else:
            rows = torch.arange(length + -length % block, dtype=torch.int32, device=device)
            tokens.append(torch.where(rows < length, rows + start, -1))
            sizes.append((length - rows[::block]).clamp(max=block))
        start += length
    return torch.cat([*tokens, video, *sizes, tiling.sizes])


def _triples(grid: Sequence[int], tile: Sequence[int]) -> tuple[Triple, Triple]:
    return checks.triple("dit_seq_shape", grid), checks.triple("tile_size", tile)


@device_cache()
def _tiling(device: torch.device, grid: Triple, tile: Triple) -> _Tiling:
    if math.prod(checks.tile_counts(grid, tile)) * math.prod(tile) > MAX_COUNT:
        raise ValueError(f"grid {grid} in tiles of {tile} may hold at most {MAX_COUNT} tokens")
    if is_traced() or is_capturing(device):
        partition, reverse, sizes, real = _tables(partial(torch.arange, device=device), grid, tile)
        non_pad = torch.nonzero_static(real, size=reverse.shape[0]).flatten()
        return _Tiling(partition, reverse, sizes.int(), non_pad)
    # On the host, because a process's first use of each torch kernel takes longer than all of this.
    tiling = _Tiling(*(_copy_to(device, table) for table in _host_tables(grid, tile)))
    _origins[tiling.sizes] = tiling.sizes._version, grid, tile
    return tiling


def _copy_to(device: torch.device, table: Any) -> Tensor:
    source = torch.from_numpy(table)
    copy = torch.empty(len(table), dtype=source.dtype, device=device)
    # CUDA has read pageable memory by the time that even an asynchronous copy returns.
    return copy.copy_(source, non_blocking=device.type == "cuda")


def _host_tables(grid: Triple, tile: Triple) -> Iterator[Any]:
    """The fields of a `_Tiling`, each valid only until the next is asked for.

    Touching fresh memory is most of the cost, so one buffer serves, and only two layers of tiles
    are worked out: the first, which every whole layer repeats, and a short last one.
    """
    layers, rest = divmod(grid[0], tile[0])
    first, last = (
        _tables(np.arange, (frames, grid[1], grid[2]), tile)
        for frames in (tile[0] if layers else 0, rest)
    )
    buffer = np.empty(math.prod(grid), np.int64)

    def stack(whole: Any, short: Any, step: int) -> Any:
        end = layers * len(whole)
        np.add(
            whole, step * np.arange(layers)[:, None], out=buffer[:end].reshape(layers, len(whole))
        )
        np.add(short, step * layers, out=buffer[end : end + len(short)])
        return buffer[: end + len(short)]

    yield stack(first.partition, last.partition, len(first.partition))
    yield stack(first.reverse, last.reverse, len(first.reverse))
    yield stack(first.sizes, last.sizes, 0).astype(np.int32)
    yield stack(np.flatnonzero(first.real), np.flatnonzero(last.real), len(first.real))


class _Tables(NamedTuple):
    partition: Any
    reverse: Any
    sizes: Any
    real: Any  # whether each padded row holds a token


class _Axis(NamedTuple):
    """For each position on an axis, shaped to broadcast over the grid."""

    start: Any  # of its tile
    offset: Any  # inside its tile
    extent: Any  # of its tile, which is short at the far edge


def _tables(arange: Callable[[int], Any], grid: Triple, tile: Triple) -> _Tables:
    """In closed form, as NumPy arrays or as tensors, whichever `arange` makes."""

    def axis(index: int, shape: Triple) -> _Axis:
        length, side = grid[index], tile[index]
        position = arange(length).reshape(shape)
        start = position // side * side
        return _Axis(start, position - start, (length - start).clip(max=side))

    t, h, w = axis(0, (-1, 1, 1)), axis(1, (1, -1, 1)), axis(2, (1, 1, -1))
    # A token's place is the tokens of earlier tiles, plus those before it in its own.
    reverse = (t.offset * h.extent + h.offset) * w.extent
    reverse += w.offset
    reverse += (t.start * grid[1] + t.extent * h.start) * grid[2]
    reverse += t.extent * h.extent * w.start
    reverse = reverse.reshape(-1)
    partition = arange(reverse.shape[0])
    partition[reverse] = arange(reverse.shape[0])
    sizes = t.extent[:: tile[0]] * h.extent[:, :: tile[1]] * w.extent[:, :, :: tile[2]]
    real = arange(math.prod(tile)) < sizes.reshape(-1, 1)
    return _Tables(partition, reverse, sizes.reshape(-1), real.reshape(-1))
