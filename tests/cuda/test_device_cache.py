from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import jitkern
from tests.support.processes import in_a_new_process


def counting_cache(maxsize=2):
    made = []

    @jitkern.device_cache(maxsize)
    def table(device, length):
        made.append((str(device), length))
        return torch.arange(length, device=device if torch.cuda.is_available() else "cpu")

    return table, made


def test_a_bare_cuda_is_resolved_before_the_look_up(monkeypatch):
    @jitkern.device_cache()
    def name(device):
        return str(device)

    for index in (0, 1):
        monkeypatch.setattr(torch.cuda, "current_device", lambda index=index: index)
        monkeypatch.setattr("jitkern._cuda.torch_state.is_capturing", lambda device: False)
        assert name("cuda") == name(torch.device("cuda")) == name(index) == f"cuda:{index}"
        assert jitkern.canonicalize_device("CUDA") == torch.device("cuda", index)
        assert jitkern.canonicalize_device("cuda:5") == torch.device("cuda", 5)
    assert jitkern.canonicalize_device("cpu:0") == torch.device("cpu")
    with pytest.raises(ValueError, match="'gpu' is not a device"):
        jitkern.canonicalize_device("gpu")


def test_the_least_recently_used_goes_first():
    table, made = counting_cache()
    for length in (1, 2, 1, 3, 1, 2):
        assert len(table("cpu", length)) == length
    assert [length for _, length in made] == [1, 2, 3, 2]


def test_a_table_made_in_inference_mode_serves_autograd():
    table, made = counting_cache()
    with torch.inference_mode():
        table("cpu", 3)
    x = torch.ones(3, requires_grad=True)
    x[table("cpu", 3)].sum().backward()
    assert (x.grad.tolist(), len(made)) == ([1, 1, 1], 1)


@pytest.mark.gpu
def test_a_tensor_that_a_graph_uses_outlives_eviction():
    table, _ = counting_cache(1)
    table("cuda", 1000)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = table("cuda", 1000) + 1
    table("cuda", 5)
    _reuse = [torch.zeros(1000, dtype=torch.long, device="cuda") for _ in range(100)]
    graph.replay()
    assert out.tolist() == list(range(1, 1001))


@pytest.mark.gpu
def test_a_tensor_made_during_capture_is_not_kept():
    table, _ = counting_cache()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = table("cuda", 1000) + 1
    assert table("cuda", 1000).tolist() == list(range(1000))
    graph.replay()
    assert out.tolist() == list(range(1, 1001))


@pytest.mark.gpu
def test_another_stream_waits_for_the_tensor_and_keeps_it_alive():
    table, _ = counting_cache(1)
    # Loading one of torch's kernels would synchronise, and hide the race.
    torch.zeros_like(table("cuda", 7) + 1)
    torch.cuda._sleep(10**8)
    table("cuda", 1000)
    with torch.cuda.stream(torch.cuda.Stream()):
        early = table("cuda", 1000) + 1
        torch.cuda._sleep(10**8)
        late = table("cuda", 1000) + 1
    table("cuda", 5)
    _reuse = [torch.zeros(1000, dtype=torch.long, device="cuda") for _ in range(100)]
    torch.cuda.synchronize()
    assert early.tolist() == late.tolist() == list(range(1, 1001))


@pytest.mark.gpu
@pytest.mark.usefixtures("shared_cache")
@in_a_new_process
def test_a_result_made_as_a_compiled_graph_warms_up_outlives_its_pool():
    from jitkern.ops import video_sparse_attn_3d

    def run(q):
        return video_sparse_attn_3d(q, q, q, sparsity=0.5) * 2

    q = torch.randn(1, 5, 10, 14, 2, 128, device="cuda", dtype=torch.bfloat16)
    torch.compiler.reset()
    compiled = torch.compile(run, mode="reduce-overhead", fullgraph=True)
    results = [compiled(q).clone() for _ in range(3)]
    assert all(torch.equal(result, run(q)) for result in results)
    with ThreadPoolExecutor(1) as thread_with_no_graphs:
        table = thread_with_no_graphs.submit(counting_cache()[0], "cuda", 3).result()
    assert table.tolist() == [0, 1, 2]
