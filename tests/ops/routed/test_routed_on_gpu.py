import pytest
import torch

from jitkern import ops
from tests.support.block_sparse import assert_accurate
from tests.support.processes import assert_clean_under_sanitizer
from tests.support.routed import reference, smooth

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("shared_cache")]
both_precisions = pytest.mark.parametrize("precision", ["16bit", "8bit"])


@both_precisions
def test_a_graph_gives_the_same_bits_which_also_shows_that_nothing_synchronises(precision):
    problem = smooth("cuda", 20_003, heads=4, dim=128)
    options = {"exact": [(100, 333)], "precision": precision, "return_density": True}
    ops.routed_attention(*problem, precision=precision)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = ops.routed_attention(*problem, **options)
    for _ in range(3):
        graph.replay()
        assert all(map(torch.equal, captured, ops.routed_attention(*problem, **options)))


def test_opcheck():
    arguments = *smooth("cuda", 700), 1.0, (0, 5), (), None, "16bit", True
    results = torch.library.opcheck(torch.ops.jitkern.routed_attention, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.xdist_group("large")
@pytest.mark.gpu(arch=90, gigabytes=20)
@pytest.mark.parametrize(("precision", "megabytes"), [("16bit", 170), ("8bit", 450)])
def test_a_million_tokens_in_bounded_memory(precision, megabytes):
    q, k, v = smooth("cuda", 2**20 - 5, heads=2, dim=128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ops.routed_attention(q, k, v, threshold=2, precision=precision)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes < megabytes * 1e6
    expected, _ = reference(q[:, :256, 1:], k[:, :, 1:], v[:, :, 1:], threshold=2)
    assert_accurate(out[:, :256, 1:], expected, precision)


UNDER_SANITIZER = """
import torch
from jitkern import ops
from jitkern.ops._block_sparse.tiles import Layout
from jitkern.ops._routed.attention import routed_video_attention
from tests.support.routed import smooth

problem = smooth("cuda", 2119, heads=2, dim=128, key_heads=1)
for precision in ("16bit", "8bit"):
    ops.routed_attention(*problem, exact=[(5, 70)], precision=precision, return_density=True)
    routed_video_attention(*problem, Layout((7, 15, 20), (4, 4, 4), (19,)), 1.0, precision)
torch.cuda.synchronize()
"""


def test_clean_under_compute_sanitizer():
    assert_clean_under_sanitizer(UNDER_SANITIZER)
