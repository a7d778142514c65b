import itertools

import pytest
import torch

from jitkern.ops import build_prefix_dense_block_map, sliding_tile_block_map


@pytest.mark.parametrize(("prefix", "topk"), [(0, 0), (0, 2), (2, 0), (2, 3), (2, 99), (7, 1)])
def test_prefix_dense_maps(any_device, prefix, topk):
    torch.manual_seed(0)
    scores = torch.randint(3, (2, 3, 7, 7), device=any_device).bfloat16()
    block_map = build_prefix_dense_block_map(scores, prefix, 7 - prefix, topk)
    assert (block_map.dtype, block_map.shape) == (torch.bool, scores.shape)
    for rows, chosen in zip(*(x.flatten(0, 1).tolist() for x in (scores, block_map)), strict=True):
        for i, row in enumerate(rows):
            best = sorted(range(prefix, 7), key=lambda j, row=row: -row[j])[:topk]
            assert chosen[i] == [i < prefix or j < prefix or j in best for j in range(7)]


def sees(query, key, tiles, window):
    starts = [max(min(i - k // 2, n - k), 0) for i, n, k in zip(query, tiles, window, strict=True)]
    return all(s <= j < s + k for s, j, k in zip(starts, key, window, strict=True))


@pytest.mark.parametrize("tiles", [(1, 1, 1), (2, 4, 6), (5, 3, 1)])
@pytest.mark.parametrize("repeats", [1, 3])
def test_sliding_tile_maps(any_device, tiles, repeats):
    windows = [(1, 1, 1), (3, 3, 5), [1, 7, 3]]
    maps = sliding_tile_block_map(tiles, windows, blocks_per_tile=repeats, device=any_device)
    blocks = [tile for tile in itertools.product(*map(range, tiles)) for _ in range(repeats)]
    for window, block_map in zip(windows, maps, strict=True):
        assert block_map.tolist() == [[sees(q, k, tiles, window) for k in blocks] for q in blocks]
        alone = sliding_tile_block_map(tiles, window, blocks_per_tile=repeats, device=any_device)
        assert torch.equal(alone, block_map)


def test_an_even_window_is_the_next_odd_one():
    even, odd = ([(2, 1, 10 + n), (1, 4 + n, 6 + n)] for n in (0, 1))
    maps = [sliding_tile_block_map((3, 6, 10), window, device="cpu") for window in (even, odd)]
    assert torch.equal(*maps) and maps[0][0].sum(1).eq(3 * 10).all()


def test_bad_arguments():
    for arguments, message in (
        (((4, 4, 4), []), "three positive"),
        (((4, 0, 4), (3, 3, 3)), "between 1 and"),
        (((999, 999, 999), (3, 3, 3)), r"at most 2\*\*36"),
    ):
        with pytest.raises(ValueError, match=message):
            sliding_tile_block_map(*arguments, device="cpu")
    with pytest.raises(ValueError, match="num_sparse_blocks must be between 0 and 3"):
        build_prefix_dense_block_map(torch.zeros(4, 4), 1, 4, 1)
    with pytest.raises(ValueError, match="query blocks, key blocks"):
        build_prefix_dense_block_map(torch.zeros(4), 1, 3, 1)
