"""Block maps for common patterns, on any device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jitkern._cuda.devices import canonicalize_device
from jitkern.ops._block_sparse.tiles import Device
from jitkern.ops._shared.checks import MAX_COUNT, Triple, triple, whole_number

MAX_MAP_ENTRIES = 2**36


def build_prefix_dense_block_map(
    scores: Tensor, num_prefix_blocks: int, num_sparse_blocks: int, topk: int
) -> Tensor:
    """A bool map of the shape of `scores`, `[..., Nq, Nk]`.

    Prefix blocks see all and are seen by all. Other rows also see their `topk` best blocks after
    the prefix, with ties going to the lowest index.
    """
    if not isinstance(scores, Tensor) or scores.dim() < 2:
        found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise ValueError(f"scores must be a tensor [..., query blocks, key blocks], not {found}")
    key_blocks = scores.shape[-1]
    prefix = whole_number("num_prefix_blocks", num_prefix_blocks, 0, key_blocks)
    sparse = whole_number("num_sparse_blocks", num_sparse_blocks, 0, key_blocks - prefix)
    topk = min(whole_number("topk", topk, 0, 2**63 - 1), sparse)
    best = scores[..., prefix:].argsort(dim=-1, descending=True, stable=True)[..., :topk]
    chosen = scores.new_zeros(scores.shape, dtype=torch.bool).scatter_(-1, best + prefix, True)
    chosen[..., :prefix, :].fill_(True)
    chosen[..., :prefix].fill_(True)
    return chosen


def sliding_tile_block_map(
    num_tiles: Sequence[int],
    window: Sequence[int] | Sequence[Sequence[int]],
    *,
    blocks_per_tile: int = 1,
    device: Device,
) -> Tensor:
    """The bool map of sliding tile attention: `[N, N]`, or `[heads, N, N]` for a window per head.

    A window counts tiles, and an even side is taken as the next odd one. At a border it slides
    inward and keeps its size.
    """
    tiles = triple("num_tiles", num_tiles)
    repeats = whole_number("blocks_per_tile", blocks_per_tile, 1, MAX_COUNT)
    per_head = isinstance(window, Sequence) and len(window) > 0 and isinstance(window[0], Sequence)
    windows = [triple("window", one) for one in (window if per_head else [window])]
    windows = [(t | 1, h | 1, w | 1) for t, h, w in windows]
    blocks = tiles[0] * tiles[1] * tiles[2] * repeats
    if len(windows) * blocks * blocks > MAX_MAP_ENTRIES:
        raise ValueError(f"a map may have at most 2**36 entries, and this one has {blocks} blocks")
    place = canonicalize_device(device)
    maps = [_sliding_map(tiles, one, repeats, place).reshape(blocks, blocks) for one in windows]
    return torch.stack(maps) if per_head else maps[0]


def _sliding_map(tiles: Triple, window: Triple, repeats: int, device: torch.device) -> Tensor:
    """Axes T, H, W and block in tile, first of the query and then of the key."""
    seen = torch.ones((1, 1, 1, repeats) * 2, dtype=torch.bool, device=device)
    for axis, (length, side) in enumerate(zip(tiles, window, strict=True)):
        position = torch.arange(length, device=device)
        start = (position - side // 2).clamp(0, max(length - side, 0))[:, None]
        shape = [length if i == axis else 1 for i in range(4)] * 2
        seen = seen & ((start <= position) & (position < start + side)).reshape(shape)
    return seen
