import pytest
import torch

import jitkern
from jitkern import ops
from tests.support.block_sparse import BOUNDS, assert_accurate, inputs, sample
from tests.support.devices import AS_OLDER_ARCHS, ON_GPU
from tests.support.older_ptx import AS_SM_80
from tests.support.processes import assert_clean_under_sanitizer, cli

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("shared_cache")]
both_precisions = pytest.mark.parametrize(
    "precision", ["16bit", pytest.param("8bit", marks=pytest.mark.gpu(fp8=True))]
)


def problem(grid, tile, heads, dim=128, batch=1, dtype=torch.bfloat16):
    metadata = ops.build_vsa_metadata(grid, tile)
    sizes, block = metadata["variable_block_sizes"], metadata["max_block_size"]
    densities = torch.rand(batch, heads, len(sizes), 1, device="cuda") ** 2
    block_map = torch.rand(batch, heads, len(sizes), len(sizes), device="cuda") < densities
    return *inputs("cuda", dtype, batch, heads, len(sizes), dim, sizes, block), block_map, sizes


@pytest.mark.gpu(arch=90)
@both_precisions
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("tile", [(4, 4, 4), (4, 4, 8), (4, 8, 8)])
def test_many_work_tiles_in_each_block(jitkern_cache, tile, dim, precision):
    """Rows of every length, on which the queue and the rings wrap. Every output is compared."""
    torch.manual_seed(0)
    arguments = problem((17, 27, 33), tile, heads=5, dim=dim, batch=2)
    out, lse = ops.block_sparse_attn(*arguments, precision=precision)
    assert_accurate(*sample(out, *arguments), precision)
    for _ in range(5):
        assert torch.equal(out, ops.block_sparse_attn(*arguments, precision=precision)[0])
    assert jitkern_cache.fallbacks == 0
    jitkern.configure(portable=True)
    portable, portable_lse = ops.block_sparse_attn(*arguments)
    assert_accurate(out, portable.float(), precision)
    torch.testing.assert_close(lse, portable_lse, atol=BOUNDS[precision].lse, rtol=1e-4)


@pytest.mark.gpu(arch=90)
@both_precisions
@pytest.mark.parametrize("tile", [(4, 4, 4), (4, 4, 8)])
def test_a_long_video_whose_work_is_paced_or_split(tile, precision):
    """One head has even rows. The others have rows of every length, in more than one band."""
    torch.manual_seed(0)
    arguments = problem((65, 62, 66), tile, heads=3)
    even = arguments[3][:, 1]
    even.copy_(torch.rand(even.shape, device="cuda") < 0.15)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = ops.block_sparse_attn(*arguments, precision=precision)
    copies = out.nbytes * 1.02 * (precision == "8bit")
    assert torch.cuda.max_memory_allocated() - before < out.nbytes + lse.nbytes + copies + 80e6
    for _ in range(3):
        assert torch.equal(out, ops.block_sparse_attn(*arguments, precision=precision)[0])
    jitkern.configure(portable=True)
    portable, portable_lse = ops.block_sparse_attn(*arguments)
    assert_accurate(out, portable.float(), precision)
    torch.testing.assert_close(lse, portable_lse, atol=BOUNDS[precision].lse, rtol=1e-4)


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("device", [*ON_GPU, AS_OLDER_ARCHS[0]], indirect=True)
@pytest.mark.gpu(gigabytes=20)
def test_views_into_a_fused_buffer_past_two_to_the_31(device):
    blocks, heads = 2400, 40
    fused = torch.randn(1, blocks * 64, 3, heads, 128, dtype=torch.bfloat16, device=device)
    assert fused.numel() > 2**31
    sizes = torch.randint(1, 65, [blocks], device=device)
    block_map = ops.sliding_tile_block_map((6, 20, 20), (1, 3, 3), device=device)[None, None]
    bshd = fused.unbind(2)
    q, k, v = (x.transpose(1, 2) for x in bshd)

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ops.block_sparse_attn_bshd(*bshd, block_map, sizes, blocks)
    assert torch.cuda.max_memory_allocated() - before < 1.05 * out.nbytes, "nothing is copied"
    assert_accurate(*sample(out.transpose(1, 2), q, k, v, block_map, sizes))

    last = [x[:, -1:].contiguous() for x in (q, k, v)]
    whole = ops.video_sparse_attn(q, k, v, sizes, sizes, 9, compress_attn_weight=v)
    alone = ops.video_sparse_attn(*last, sizes, sizes, 9, compress_attn_weight=last[2])
    assert torch.equal(whole[:, -1:], alone)


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("device", [*ON_GPU, AS_OLDER_ARCHS[0]], indirect=True)
@pytest.mark.gpu(fp8=True, gigabytes=20)
def test_quantised_keys_and_values_past_two_to_the_31(device):
    torch.manual_seed(0)
    k = torch.randn(2, 56, 2400 * 64, 128, dtype=torch.bfloat16, device=device)
    assert k.numel() > 2**31
    q, sizes = torch.randn_like(k[:, :, :128]), torch.randint(1, 65, [2400], device=device)
    problem = q, k, k, torch.rand(2, 56, 2, 2400, device=device) < 0.1, sizes
    out, _ = ops.block_sparse_attn(*problem, precision="8bit")
    assert_accurate(*sample(out, *problem), "8bit")


def every_op(tile, dim, dtype, precision):
    q, k, v, block_map, sizes = problem((6, 13, 17), tile, 2, dim, dtype=dtype)
    raster = torch.randn(4, 1, 6, 13, 17, 2, dim, dtype=dtype, device="cuda")
    bshd, block = [x.transpose(1, 2) for x in (q, k, v)], q.shape[2] // len(sizes)
    lists = ops.map_to_index(block_map)
    return {
        "map_to_index": (block_map,),
        "block_sparse_attn": (q, k, v, block_map, sizes, None, precision),
        "block_sparse_attn_from_indices": (q, k, v, *lists, sizes, -0.1, precision),
        "block_sparse_attn_bshd": (*bshd, block_map, sizes, len(sizes) - 1, precision),
        "mean_pool_tiles": (bshd[0], sizes, block),
        "video_sparse_attn": (q, k, v, sizes, sizes, 3, block, q, precision),
        "video_sparse_attn_3d": (*raster[:3], 0.7, tile, raster[3], precision),
    }


@both_precisions
def test_graph_capture_which_also_shows_that_nothing_synchronises(precision):
    for name, arguments in every_op((4, 4, 4), 128, torch.bfloat16, precision).items():
        op = getattr(torch.ops.jitkern, name)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = op(*arguments)
        for _ in range(2):
            graph.replay()
        torch.testing.assert_close(captured, op(*arguments), atol=0, rtol=0)


@both_precisions
def test_opcheck(precision):
    for name, arguments in every_op((4, 4, 4), 64, torch.bfloat16, precision).items():
        arguments = [x.nan_to_num() if torch.is_tensor(x) else x for x in arguments]
        results = torch.library.opcheck(getattr(torch.ops.jitkern, name), arguments)
        assert set(results.values()) == {"SUCCESS"}


def test_video_sparse_attn_has_no_full_size_temporary():
    q, k, v, _, sizes = problem((21, 30, 52), (4, 4, 4), heads=4)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ops.video_sparse_attn(q, k, v, sizes, sizes, 125, compress_attn_weight=q)
    assert torch.cuda.max_memory_allocated() - before < 1.15 * out.nbytes


@both_precisions
def test_after_warming_nothing_compiles(jitkern_cache, precision):
    cli("warm", "--arch", "native", "--op", "block_sparse_attn", "--dtype", "fp16")
    jitkern.configure(strict=True)
    for tile in ((4, 4, 4), (2, 8, 8), (4, 8, 8)):
        for dim in (64, 128):
            for name, arguments in every_op(tile, dim, torch.float16, precision).items():
                getattr(torch.ops.jitkern, name)(*arguments)
    torch.cuda.synchronize()
    assert (jitkern_cache.compiles, jitkern_cache.fallbacks) == (0, 0)


UNDER_SANITIZER = """
import torch, jitkern
from jitkern.ops._block_sparse import scheduler
from jitkern.ops._shared.plan import Plan
from tests.ops.block_sparse.test_block_sparse_on_gpu import every_op

# Limits under which these small problems are paired and cut into parts.
scheduler.SPLIT_BYTES = scheduler.WHOLE_BYTES = 64 << 10
scheduler.LEAST_SPLIT_KEYS, scheduler.MOST_PARTIALS, scheduler.LEAST_PAIRED = 64, 7, 2
Plan.multiprocessors = 4

for portable in (False, True):
    jitkern.configure(portable=portable)
    for tile, dim in (((4, 4, 4), 128), ((4, 8, 8), 64)):
        calls = every_op(tile, dim, torch.bfloat16, precision)
        q, k, v, idx, num, sizes, *_ = calls["block_sparse_attn_from_indices"]
        wild = idx * 3 - 9, num * 5 - 7, sizes * 9 - 300
        jitkern.ops.block_sparse_attn_from_indices(q, k, v, *wild, precision=precision)
        for name, arguments in calls.items():
            getattr(torch.ops.jitkern, name)(*arguments)
torch.cuda.synchronize()
"""


@both_precisions
@pytest.mark.parametrize("start", ["", AS_SM_80], ids=["best", "sm_80"])
def test_clean_under_compute_sanitizer(precision, start):
    assert_clean_under_sanitizer(f"{start}precision = {precision!r}{UNDER_SANITIZER}")
