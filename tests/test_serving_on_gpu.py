"""The main job, end to end: warm with no GPU, move the cache, and serve with no compiler."""

import shutil

import pytest
import torch

from tests.support.processes import cli, finish, python, start_python

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]

WORKER = """
import os, sys, time
if os.environ.get("JITKERN_STRICT"):
    sys.modules.update(triton=None, cupy=None)
import torch
from jitkern.ops import build_inv_indices
from jitkern.ops import fused_pack_qkv
from jitkern.ops import fused_scatter_to_padded

torch.manual_seed(0)
q, k, v = torch.randn(3, 8, 4352, 24, 128, dtype=torch.bfloat16, device="cuda")
kept = torch.rand(8, 4352, device="cuda") < 0.97
indices = kept.flatten().nonzero().flatten()
if line := os.environ.get("STARTING_LINE"):
    open(f"{line}/{os.getpid()}", "w").close()
    while len(os.listdir(line)) < 8:
        time.sleep(0.001)

packed = fused_pack_qkv(q, k, v, indices)
padded = fused_scatter_to_padded(packed[0], build_inv_indices(indices, 8 * 4352), 8, 4352)
assert all(torch.equal(out, x[kept]) for out, x in zip(packed, (q, k, v)))
assert torch.equal(padded, q * kept[..., None, None])
print(padded.view(torch.int16).sum().item())
"""

AWKWARD_SIZES = """
for size in (1, 15, 16, 17):
    for x in (q[:1, :size], q[:1, :size, :size, 1 : size + 1], q[:1, :size].float()):
        rows = torch.arange(size, device="cuda", dtype=torch.int32)
        assert torch.equal(fused_pack_qkv(x, x, x, rows)[0], x[0])
        assert torch.equal(fused_scatter_to_padded(x[0], rows, 1, size), x)
"""


def test_a_cache_warmed_with_no_gpu_serves_with_no_compiler(tmp_path):
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    words = ["--op", "fused_pack_qkv,fused_scatter_to_padded", "--cache-dir", tmp_path / "built"]
    cli("warm", "--arch", arch, *words, CUDA_VISIBLE_DEVICES="")
    moved = shutil.move(tmp_path / "built", tmp_path / "moved")
    served = python(WORKER + AWKWARD_SIZES, JITKERN_CACHE_DIR=moved, JITKERN_STRICT=1, PATH="")
    assert int(served.stdout)
    assert served.stderr == ""


def test_eight_cold_workers_compile_each_kernel_once(tmp_path):
    workers = [start_python(WORKER, STARTING_LINE=tmp_path, JITKERN_LOG="info") for _ in range(8)]
    results = [finish(worker) for worker in workers]
    assert len({result.stdout for result in results}) == 1
    log = "".join(result.stderr for result in results)
    assert log.count("compiled fused_pack_qkv") == log.count("compiled fused_scatter") == 1
