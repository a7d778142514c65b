import pytest
import torch

import jitkern
from jitkern import ops
from tests.ops.block_sparse.test_block_sparse_on_gpu import problem
from tests.ops.gradients.test_autograd import assert_equal, block, operands
from tests.support import gradients as plain
from tests.support import neighborhood as windows
from tests.support.block_sparse import real_rows
from tests.support.devices import ON_GPU
from tests.support.gradients import assert_near, every_op, gradients
from tests.support.processes import assert_clean_under_sanitizer, in_a_new_process

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("shared_cache")]


def train_every_op(dim=64):
    found = []
    for name, arguments in every_op("cuda", torch.bfloat16, dim).items():
        tensors = arguments[0] if name == "merge_attentions" else arguments
        out = plain.as_tuple(getattr(torch.ops.jitkern, name)(*arguments))[0]
        trained = [x for x in tensors if getattr(x, "requires_grad", False)]
        found += torch.autograd.grad(out, trained, torch.randn_like(out))
    return found


@pytest.mark.gpu(arch=90)
@pytest.mark.parametrize(
    ("grid", "tile", "dim"),
    [((17, 27, 33), (4, 4, 4), 64), ((17, 27, 33), (4, 8, 8), 128), ((65, 62, 66), (4, 4, 4), 128)],
)
def test_a_large_grid_gives_the_same_bits_each_time_and_agrees_with_the_portable_one(
    grid, tile, dim
):
    """Rows of every length, on which the rings wrap. The long video is paced or has parts."""
    *qkv, block_map, sizes = problem(grid, tile, heads=2, dim=dim)
    block_map[:, 1] = torch.rand(block_map.shape[2:], device="cuda") < 0.1
    d_out = torch.randn_like(qkv[0]) * real_rows(sizes, qkv[0].shape[2] // len(sizes))[:, None]

    def run():
        return gradients(lambda *x: ops.block_sparse_attn(*x, block_map, sizes)[0], qkv, [d_out])

    found = run()
    assert_equal(found, run())
    jitkern.configure(portable=True)
    assert_equal(portable := run(), run())
    assert_near(found, [x.float() for x in portable], 0.005)


def test_deterministic_algorithms(monkeypatch):
    """That mode also fills new tensors with NaN, which shows any element that is not written."""
    runs = []
    try:
        for is_deterministic in (False, True, True):
            torch.use_deterministic_algorithms(is_deterministic)
            torch.manual_seed(0)
            runs.append(train_every_op())
    finally:
        torch.use_deterministic_algorithms(False)
    assert_equal(runs[0], runs[1])
    assert_equal(runs[1], runs[2])


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("device", ON_GPU, indirect=True)
@pytest.mark.gpu(gigabytes=60)
def test_block_sparse_tensors_past_two_to_the_31(device):
    """The last head alone gives the same bits."""
    q, d_out = torch.randn(2, 1, 2400 * 64, 110, 128, dtype=torch.bfloat16, device=device)
    assert q.numel() > 2**31
    sizes = torch.randint(1, 65, [2400], device=device)

    def last_of(q, d_out):
        q, k, v, gate = (q.transpose(1, 2).detach().requires_grad_() for _ in range(4))
        out = ops.video_sparse_attn(q, k, v, sizes, sizes, 3, 64, gate)
        return [
            x[:, -1].clone()
            for x in torch.autograd.grad(out, (q, k, v, gate), d_out.transpose(1, 2))
        ]

    assert_equal(last_of(q, d_out), last_of(q[:, :, -1:].clone(), d_out[:, :, -1:].clone()))


@pytest.mark.xdist_group("large")
@pytest.mark.gpu(gigabytes=60)
def test_windows_and_packed_rows_past_two_to_the_31():
    q, d_out = torch.randn(2, 1, 540_000, 32, 128, dtype=torch.bfloat16, device="cuda")
    assert q.numel() > 2**31
    scale = 0.01  # or each token, being its own key, would give itself all but 1e-4 of the weight
    found = gradients(lambda *x: ops.na1d(*x, 5, scale=scale), [q] * 3, [d_out])
    found = [x[:, -20:].clone() for x in found]
    tail = [q[:, -40:].float()] * 3
    expected = gradients(
        lambda *x: windows.reference(*x, 5, scale=scale)[0], tail, [d_out[:, -40:].float()]
    )
    assert_near(found, [x[:, -20:] for x in expected])
    rows = torch.arange(q.shape[1] - 1, -1, -1, device="cuda")
    [back] = gradients(
        lambda x: ops.fused_scatter_to_padded(x, rows, 1, len(rows)), [q[0]], [d_out]
    )
    assert torch.equal(back[-9:], d_out[0, :9].flip(0))


def test_a_cuda_graph_holds_both_passes():
    problem = operands("cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        expected = gradients(block, *problem)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = gradients(block, *problem)
    graph.replay()
    assert_equal(captured, expected)


@in_a_new_process
def test_inductor_under_autocast():
    qkv, d_out = operands("cuda")

    def mixed(q, k, v):
        with torch.autocast("cuda", torch.bfloat16):
            return block(ops.na1d(q.float(), k, v, 3), k, v)

    compiled = torch.compile(mixed, fullgraph=True)
    assert_near(gradients(compiled, qkv, d_out), [x.float() for x in gradients(mixed, qkv, d_out)])


UNDER_SANITIZER = """
import torch, jitkern
from jitkern.ops._block_sparse import scheduler
from jitkern.ops._shared.plan import Plan
from tests.ops.gradients.test_gradients_on_gpu import gradients, ops, problem, train_every_op

# Limits under which these small problems are paired and cut into parts.
scheduler.SPLIT_BYTES = scheduler.WHOLE_BYTES = 64 << 10
scheduler.LEAST_SPLIT_KEYS, scheduler.MOST_PARTIALS, scheduler.LEAST_PAIRED = 64, 7, 2
Plan.multiprocessors = 4

for portable in (False, True):
    jitkern.configure(portable=portable)
    train_every_op(128)
    *qkv, block_map, sizes = problem((6, 13, 17), (4, 4, 8), 2)
    lists, counts = ops.map_to_index(block_map)
    for choices in ((lists, counts, sizes), (lists * 3 - 9, counts * 5 - 7, sizes * 9 - 300)):
        gradients(lambda *x: ops.block_sparse_attn_from_indices(*x, *choices)[0], qkv, qkv[:1])
        gradients(lambda *x: ops.video_sparse_attn(*x, *[choices[2]] * 2, 3, 128), qkv, qkv[:1])
torch.cuda.synchronize()
"""


def test_clean_under_compute_sanitizer():
    assert_clean_under_sanitizer(UNDER_SANITIZER)
