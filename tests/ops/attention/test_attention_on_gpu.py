import pytest
import torch

import jitkern
from jitkern import ops
from tests.support.attention import at_any_length, check, make, reference
from tests.support.block_sparse import assert_accurate
from tests.support.devices import AS_OLDER_ARCHS, ON_GPU
from tests.support.older_ptx import AS_SM_80
from tests.support.processes import assert_clean_under_sanitizer, cli

pytestmark = [pytest.mark.gpu(arch=90), pytest.mark.usefixtures("shared_cache")]
both_precisions = pytest.mark.parametrize("precision", ["16bit", "8bit"])


@pytest.fixture(autouse=True)
def _any_length(monkeypatch):
    at_any_length(monkeypatch)


def calls(dtype, precision):
    """The arguments of the registered op."""
    for dim, is_causal in ((128, False), (72, True), (40, False)):
        q, k, v = make("cuda", 2100, 2200, dim, 2, 6, 3, dtype)
        mask = None if is_causal else torch.rand(2, 1, 1, 2200, device="cuda") < 0.99
        yield q, k, v, mask, is_causal, None, precision, True, dim == 40


@both_precisions
@pytest.mark.parametrize(("dim", "is_causal"), [(128, False), (64, False), (128, True), (64, True)])
def test_many_work_tiles_for_each_block(precision, dim, is_causal):
    problem = make("cuda", 4100, 4100, dim, 2, 10)
    out = check(*problem, is_causal=is_causal, precision=precision)
    for _ in range(10):
        assert torch.equal(ops.attention(*problem, is_causal=is_causal, precision=precision), out)


@pytest.mark.xdist_group("large")
@pytest.mark.gpu(gigabytes=20)
@both_precisions
@pytest.mark.parametrize("device", [ON_GPU[0], AS_OLDER_ARCHS[0]], indirect=True)
def test_views_into_a_fused_buffer_past_two_to_the_31(device, precision):
    fused = torch.randn(36, 4100, 3, 40, 128, dtype=torch.bfloat16, device="cuda")
    assert fused.numel() > 2**31
    q, k, v = (x.transpose(1, 2) for x in fused.unbind(2))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ops.attention(q, k, v, precision=precision)
    room = 1.01 if precision == "16bit" else 2.1
    assert torch.cuda.max_memory_allocated() - before < room * out.nbytes, "nothing is copied"
    assert_accurate(out[-1:, -1:], reference(*(x[-1:, -1:] for x in (q, k, v)))[0], precision)


@both_precisions
def test_graph_capture_which_also_shows_that_nothing_synchronises(precision):
    for arguments in calls(torch.bfloat16, precision):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = torch.ops.jitkern.attention(*arguments)
        for _ in range(2):
            graph.replay()
        expected = torch.ops.jitkern.attention(*arguments)
        torch.testing.assert_close(captured, expected, atol=0, rtol=0)


@both_precisions
def test_opcheck(precision):
    for arguments in calls(torch.bfloat16, precision):
        results = torch.library.opcheck(torch.ops.jitkern.attention, arguments)
        assert set(results.values()) == {"SUCCESS"}


def test_autocast_casts_as_it_does_for_torchs():
    q, k, v = make("cuda", 300, 300)
    bias = torch.randn(1, 300, device="cuda")
    with torch.autocast("cuda", torch.float16):
        out = ops.attention(q.float(), k, v, bias)
    assert torch.equal(out, ops.attention(q.half(), k.half(), v.half(), bias.half()))


def test_the_portable_setting_leaves_it_to_torch():
    jitkern.configure(portable=True)
    problem = make("cuda", 300, 300)
    assert ops.explain(ops.attention, *problem).implementation == "torch"
    check(*problem, is_causal=True)


def test_after_warming_nothing_compiles(jitkern_cache):
    cli("warm", "--arch", "native", "--op", "attention", "--dtype", "fp16")
    jitkern.configure(strict=True)
    for arguments in (*calls(torch.float16, "16bit"), *calls(torch.float16, "8bit")):
        torch.ops.jitkern.attention(*arguments)
    torch.cuda.synchronize()
    assert (jitkern_cache.compiles, jitkern_cache.fallbacks) == (0, 0)


UNDER_SANITIZER = """
import pytest, torch
from jitkern import ops
from jitkern.ops._shared.plan import Plan
from tests.support.attention import at_any_length, random_problems

at_any_length(pytest.MonkeyPatch())
Plan.multiprocessors = 4
for problem, options in random_problems("cuda", 12):
    ops.attention(*problem, **options, precision=precision, return_lse=True)
torch.cuda.synchronize()
"""


@both_precisions
@pytest.mark.parametrize("start", ["", AS_SM_80], ids=["best", "sm_80"])
def test_clean_under_compute_sanitizer(precision, start):
    assert_clean_under_sanitizer(f"{start}precision = {precision!r}{UNDER_SANITIZER}")
