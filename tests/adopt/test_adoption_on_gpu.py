import json

import pytest
import torch

from tests.support.processes import REPO, cli_json, finish, python, start

LAUNCHES = """
import jitkern, torch, triton, triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor
jitkern.adopt_triton()
from tests.kernels.library import helpers, kernels, unusual

source = torch.randn(16, 16, device="cuda")
out = torch.zeros(32, dtype=torch.bfloat16, device="cuda")
made, given = torch.zeros_like(source), torch.zeros_like(source)
triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
torch.cuda.synchronize()
with torch.cuda.stream(torch.cuda.Stream()):
    kernels.mixed[(1,)](
        out, None, 32, 1, -33, True, 0.5, kernels.Pair(source, 2), (1, 32), helpers.square,
        tl.bfloat16, "Doubled",
    )
kernels.copy_tile[(1,)](source, made)
kernels.copy_described[(1,)](TensorDescriptor.from_tensor(source, [16, 16]), given)
torch.cuda.synchronize()
expected = (source.flatten()[:64:2] ** 2 + 3).rsqrt() * 0.5 + 1
torch.testing.assert_close(out, expected.bfloat16())
torch.testing.assert_close([made, given], [source, source], rtol=0, atol=0)
halves = torch.zeros(2, device="cuda")
unusual.halves[(1,)](halves, 0.3, -1.5)
assert halves.tolist() == [torch.tensor(0.3).half().item(), -1.5]
for options in ({"launch_pdl": True}, {"launch_cooperative_grid": True}, {"num_ctas": 16}):
    filled = torch.zeros(4096, device="cuda")
    torch.cuda.synchronize()
    kernels.make_fill(2.0)[(1,)](filled, 4096, BLOCK=4096, **options)
    assert filled.tolist() == [2] * 4096
"""


@pytest.mark.gpu
def test_an_autotuned_kernel_is_recorded_warmed_and_served_strictly():
    report = finish(start(REPO / "tools/proofs/adoption.py", "--workloads", "example")).stdout
    assert report.endswith("\npassed\n")


@pytest.mark.gpu(arch=90)
def test_tuples_scratch_memory_descriptors_and_attributes_reach_adopted_kernels(tmp_path):
    manifest = tmp_path / "kernels.json"
    log = python(LAUNCHES, JITKERN_RECORD=manifest, TRITON_CACHE_DIR=tmp_path, CC="/absent").stderr
    assert "own launcher" not in log
    ops = [row["op"] for row in json.loads(manifest.read_text())["triton"]]
    assert ops == ["copy_described", "copy_tile", "fill", "fill", "fill", "halves", "mixed"]


BORROWS = """
import jitkern, torch
jitkern.adopt_triton()
from tests.kernels.library import unusual

tuned, out = unusual.pruning(["n"]), torch.ones(4, 128, device="cuda")
tuned[(1,)](out[0], 77, 3)
jitkern.configure(strict=True)
for row, n in enumerate((64, 65, 96), 1):
    tuned[(1,)](out[row], n, 1)
assert tuned.best_config.kwargs["BLOCK"] == 64 and out.sum(1).tolist() == [64] * 4
assert jitkern.stats()["substitutions"] == 5  # three choices and two binaries
"""


@pytest.mark.gpu
def test_a_strict_worker_borrows_a_choice_and_runs_a_general_binary():
    python(BORROWS)


SWAP_DURING_CAPTURE = """
import threading, jitkern, torch
jitkern.adopt_triton()
from tests.kernels.library import kernels

fill, out = kernels.make_fill(2.0), torch.zeros(4, 64, device="cuda")
fill[(1,)](out[0], 17, BLOCK=64)
jitkern.configure(background=True)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    assert not fill[(1,)](out[1], 32, BLOCK=64).src.attrs.get((1,))
    for thread in threading.enumerate():
        if thread.name == "jitkern-compile":
            thread.join()
    assert fill[(1,)](out[2], 48, BLOCK=64).src.attrs[(1,)]
fill[(1,)](out[3], 64, BLOCK=64)
graph.replay()
assert out.sum(1).tolist() == [34, 64, 96, 128]
"""


@pytest.mark.gpu
def test_a_graph_holds_a_general_binary_and_the_exact_one_that_replaced_it():
    python(SWAP_DURING_CAPTURE)


@pytest.mark.gpu
def test_doctor_finds_the_gpu_and_no_problem():
    details = {finding["subject"]: finding["detail"] for finding in cli_json("doctor")}
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability(0))
    assert details["cuda:0"] == f"{torch.cuda.get_device_name(0)}, {arch}"
