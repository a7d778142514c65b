import sys

import pytest
import torch

import jitkern
from jitkern.ops import fna3d, na3d, neighborhood_attention_3d
from tests.support.devices import ON_GPU
from tests.support.neighborhood import (
    assert_accurate,
    attention_by_frame,
    from_tiles,
    inputs,
    sample,
    tile_inputs,
)
from tests.support.processes import assert_clean_under_sanitizer, cli

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("shared_cache")]


def check_samples(q, k, v, window):
    grid = q.shape[1:4]
    out = neighborhood_attention_3d(q, k, v, window, scale=1)
    assert_accurate(*sample(out, q, k, v, window, 1))
    tiled = from_tiles(fna3d(*tile_inputs(q, k, v), shape=grid, window=window), grid)
    assert_accurate(*sample(tiled, q, k, v, window, 1))
    return out, tiled


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("device", ON_GPU, indirect=True)
@pytest.mark.gpu(gigabytes=79)
def test_the_1080p_grid_past_two_to_the_31(device):
    grid, window = (121, 272, 480), (11, 11, 11)
    tensors = inputs(1, grid, 4, 64, torch.bfloat16, device)
    assert tensors[0].numel() > 2**31
    results, references = sample(
        neighborhood_attention_3d(*tensors, window, scale=1), *tensors, window, 1
    )
    assert_accurate(results, references)
    tiled = tile_inputs(*tensors)
    torch.cuda.empty_cache()
    out = fna3d(*tiled, shape=grid, window=window)
    del tiled
    assert_accurate(*sample(from_tiles(out, grid), *tensors, window, 1))


@pytest.mark.gpu(arch=90)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    "window", [(11, 11, 11), (3, 7, 7), (3, 5, 5), (15, 15, 15), (15, 3, 3), (13, 7, 7), (1, 9, 1)]
)
def test_many_runs_in_each_block(jitkern_cache, window, dim):
    """Grids on which the ring wraps, at each length of the last tile. Every output is compared."""
    for frames in (41, 42, 43, 44):
        q, k, v = inputs(2, (frames, 51, 47), 3, dim, torch.bfloat16, "cuda")
        out, tiled = check_samples(q, k, v, window)
        assert torch.equal(out, neighborhood_attention_3d(q, k, v, window, scale=1))
        jitkern.configure(portable=True)
        portable = neighborhood_attention_3d(q, k, v, window, scale=1)
        jitkern.configure(portable=None)
        reference = attention_by_frame(q, k, v, window)
        for result in (out, tiled, portable):
            assert_accurate(result, reference)
    assert jitkern_cache.fallbacks == 0


def test_no_memory_beyond_the_output_and_no_synchronisation():
    grid, window = (16, 32, 32), (11, 11, 11)
    raster = torch.randn(1, *grid, 3, 4, 64, dtype=torch.bfloat16, device="cuda").unbind(4)
    tiled = tile_inputs(*raster)
    q, k, v = raster[0], *(x[..., :2, :] for x in raster[1:])
    for run in (
        lambda: [neighborhood_attention_3d(*raster, window)],
        lambda: [fna3d(*tiled, shape=grid, window=window)],
        lambda: na3d(q, k, v, 4, 2, 3, True, None, k[:, 1, 1], v[:, 2, 2], return_lse=True),
    ):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = run()
        graph.replay()
        run()  # which gives this stream its counter of work tiles
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        assert torch.cuda.max_memory_allocated() - before == sum(x.nbytes for x in captured)
        assert all(map(torch.equal, captured, run()))


def test_after_warming_no_window_compiles():
    cli("warm", "--arch", "native", "--op", "fna3d,neighborhood_attention_3d", "--dtype", "fp16")
    jitkern.configure(strict=True)
    for dim in (64, 128):
        tensors = inputs(1, (15, 17, 16), 1, dim, torch.float16, "cuda")
        for size in range(1, 16, 2):
            check_samples(*tensors, (size, size, size))


@pytest.mark.gpu(arch=90)
def test_without_the_cuda_extra_it_warns_once_and_runs_the_portable_kernel(
    jitkern_cache, monkeypatch, caplog
):
    jitkern.configure(cache_dir=jitkern_cache.path)
    monkeypatch.setitem(sys.modules, "cupy", None)
    tensors, window = inputs(1, (5, 9, 9), 2, 64, torch.bfloat16, "cuda"), (3, 5, 5)
    for _ in range(2):
        out = neighborhood_attention_3d(*tensors, window, scale=1)
        assert_accurate(*sample(out, *tensors, window, 1))
    [warning] = caplog.messages
    assert "cu13 extra" in warning
    assert (jitkern_cache.fallbacks, jitkern_cache.compiles) == (1, 1)


def test_opcheck():
    grid, window = [3, 5, 6], [3, 3, 3]
    raster = inputs(1, grid, 2, 64, torch.bfloat16, "cuda")
    tiled = [x.nan_to_num() for x in tile_inputs(*raster)]
    for op, args in (
        (torch.ops.jitkern.neighborhood_attention_3d, (*raster, window, None)),
        (torch.ops.jitkern.fna3d, (*tiled, grid, window)),
    ):
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


UNDER_SANITIZER = """
import torch, jitkern
from jitkern.ops import fna3d
from jitkern.ops import neighborhood_attention_3d
from tests.support.neighborhood import inputs, tile_inputs

for portable in (False, True):
    jitkern.configure(portable=portable)
    for dim, size in ((64, 11), (64, 7), (64, 5), (128, 11)):
        raster = inputs(2, (23, 23, 27), 2, dim, torch.bfloat16, "cpu")
        tiled = [x.cuda() for x in tile_inputs(*raster)]
        neighborhood_attention_3d(*(x.cuda() for x in raster), [size] * 3).cpu()
        fna3d(*tiled, shape=(23, 23, 27), window=[size] * 3).cpu()
"""


def test_clean_under_compute_sanitizer():
    assert_clean_under_sanitizer(UNDER_SANITIZER)
