import json

import pytest
import torch

from tests.support.processes import REPO, cli_json, finish, python, start

LAUNCHES = """
import jitkern, torch, triton, triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor
jitkern.adopt_triton()
from tests.kernels.library import helpers, kernels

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
for options in ({"launch_pdl": True}, {"launch_cooperative_grid": True}, {"num_ctas": 16}):
    filled = torch.zeros(4096, device="cuda")
    torch.cuda.synchronize()
    kernels.make_fill(2.0)[(1,)](filled, 4096, BLOCK=4096, **options)
    assert filled.tolist() == [2] * 4096
"""


@pytest.mark.gpu
def test_an_autotuned_kernel_is_recorded_warmed_and_served_strictly():
    report = finish(start(REPO / "tools/prove_adoption.py", "--workloads", "example")).stdout
    assert report.endswith("ok     serving used 2 of the 2 warmed entries\npassed\n")


@pytest.mark.gpu(arch=90)
def test_tuples_scratch_memory_descriptors_and_attributes_reach_adopted_kernels(tmp_path):
    manifest = tmp_path / "kernels.json"
    log = python(LAUNCHES, JITKERN_RECORD=manifest, TRITON_CACHE_DIR=tmp_path).stderr
    assert log.count("needs Triton's own launcher") == 1
    ops = [row["op"] for row in json.loads(manifest.read_text())["triton"]]
    assert ops == ["copy_described", "copy_tile", "fill", "fill", "fill", "mixed"]


@pytest.mark.gpu
def test_doctor_finds_the_gpu_and_no_problem():
    details = {finding["subject"]: finding["detail"] for finding in cli_json("doctor")}
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability(0))
    assert details["cuda:0"] == f"{torch.cuda.get_device_name(0)}, {arch}"
