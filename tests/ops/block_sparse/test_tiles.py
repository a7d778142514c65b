import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensor, FakeTensorMode

from jitkern import ops

TENSORS = (
    "tile_partition_indices",
    "reverse_tile_partition_indices",
    "variable_block_sizes",
    "non_pad_index",
)


def tiles_by_slicing(grid, tile):
    ids = torch.arange(math.prod(grid)).view(grid)
    corners = itertools.product(*(range(0, n, side) for n, side in zip(grid, tile, strict=True)))
    a, b, c = tile
    return [ids[t : t + a, h : h + b, w : w + c].flatten().tolist() for t, h, w in corners]


def test_the_worked_example(any_device):
    order = [0, 1, 3, 4, 9, 10, 12, 13, 2, 5, 11, 14, 6, 7, 15, 16, 8, 17]
    assert ops.get_tile_partition_indices([2, 3, 3], [2, 2, 2], any_device).tolist() == order
    sizes = ops.construct_variable_block_sizes((2, 3, 3), (1, 2, 2), any_device, (2, 2, 2))
    assert (sizes.tolist(), sizes.dtype) == ([8, 4, 4, 2], torch.int32)


def test_any_grid_and_tile_matches_slicing(any_device):
    @given(st.tuples(*[st.integers(1, 11)] * 3), st.tuples(*[st.integers(1, 6)] * 3))
    def check(grid, tile):
        tiles, volume = tiles_by_slicing(grid, tile), math.prod(tile)
        partition = ops.get_tile_partition_indices(grid, tile, any_device)
        reverse = ops.get_reverse_tile_partition_indices(grid, tile, any_device)
        counts = [-(-n // side) for n, side in zip(grid, tile, strict=True)]
        sizes = ops.construct_variable_block_sizes(grid, counts, any_device, tile)
        assert partition.tolist() == list(itertools.chain(*tiles))
        assert torch.equal(reverse, partition.argsort())
        assert sizes.tolist() == list(map(len, tiles))
        for given_sizes, block in ((sizes, volume), (sizes.long(), volume), (sizes, volume + 3)):
            rows = ops.get_non_pad_index(given_sizes, block)
            assert rows.dtype == partition.dtype == reverse.dtype == torch.int64
            assert rows.tolist() == [
                i * block + r for i, t in enumerate(tiles) for r in range(len(t))
            ]

    check()


def test_metadata_is_cached_but_its_dict_is_the_callers(any_device):
    metadata = ops.build_vsa_metadata((5, 9, 8), [4, 8, 4], any_device)
    assert list(metadata) == [*TENSORS, "num_tiles", "max_block_size"]
    assert (metadata["num_tiles"], metadata["max_block_size"]) == ((2, 2, 2), 128)
    assert all(metadata[name].device.type == any_device for name in TENSORS)
    again = ops.build_vsa_metadata(torch.Size([5, 9, 8]), (4, 8, 4), torch.device(any_device))
    assert again is not metadata
    assert all(again[name] is metadata[name] for name in TENSORS)
    assert ops.get_non_pad_index(again["variable_block_sizes"], 128) is again["non_pad_index"]


def test_sizes_changed_in_place_spoil_nothing():
    sizes = ops.build_vsa_metadata((4, 4, 5), device="cpu")["variable_block_sizes"]
    sizes[0] = 1
    assert ops.get_non_pad_index(sizes, 64).tolist() == [0, *range(64, 80)]
    assert ops.build_vsa_metadata((4, 4, 5), device="cpu")["variable_block_sizes"].tolist() == [
        64,
        16,
    ]


@pytest.mark.parametrize(
    ("grid", "tile", "message"),
    [
        ((4, 4, 4), (3, 3, 3), "^Unsupported VSA tile volume 27"),
        ((4, 4), (4, 4, 4), "three positive integers"),
        ((4, 4, 4), 64, "three positive integers"),
        ((4, 0, 4), (4, 4, 4), "between 1 and"),
        ((4, 4.5, 4), (4, 4, 4), "must be an integer"),
        ((4, 4, 4), (-4, -4, 4), "between 1 and"),
        ((2**11, 2**10, 2**10), (4, 4, 4), "at most 2147483647 tokens"),
    ],
)
def test_bad_shapes(grid, tile, message):
    with pytest.raises(ValueError, match=message):
        ops.build_vsa_metadata(grid, tile, "cpu")


def test_a_wrong_tile_count_is_refused():
    with pytest.raises(ValueError, match=r"has \(2, 1, 1\) tiles"):
        ops.construct_variable_block_sizes((5, 4, 4), (1, 1, 1), "cpu")


def test_fake_and_real_tensors_never_mix(any_device):
    for _ in range(2):
        with FakeTensorMode():
            fake = ops.build_vsa_metadata((5, 6, 7), device=any_device)
        real = ops.build_vsa_metadata((5, 6, 7), device=any_device)
        for name in TENSORS:
            assert (type(fake[name]), type(real[name])) == (FakeTensor, torch.Tensor)
            assert (fake[name].shape, fake[name].dtype) == (real[name].shape, real[name].dtype)


def test_under_torch_compile(any_device):
    def tables(x):
        metadata = ops.build_vsa_metadata(x.shape, device=x.device)
        return [metadata[name] for name in TENSORS]

    torch.compiler.reset()
    compiled = torch.compile(tables, backend="aot_eager", fullgraph=True)
    for grid in ((5, 6, 7), (9, 3, 10)):
        x = torch.empty(grid, device=any_device)
        assert all(map(torch.equal, compiled(x), tables(x)))


@pytest.mark.gpu
@pytest.mark.parametrize("grid", [(5, 6, 7), (21, 45, 80), (61, 136, 240)])
def test_tables_arrive_whole_behind_a_busy_stream(grid):
    """They are copied from one host buffer, which is refilled before the device gets to them."""
    torch.cuda._sleep(10**8)
    on_gpu, on_cpu = (ops.build_vsa_metadata(grid, device=device) for device in ("cuda", "cpu"))
    assert all(torch.equal(on_gpu[name].cpu(), on_cpu[name]) for name in TENSORS)
