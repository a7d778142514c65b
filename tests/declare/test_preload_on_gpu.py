import shutil

import pytest
import torch

import jitkern
from jitkern import ops

pytestmark = pytest.mark.gpu


def test_after_a_preload_a_capture_needs_no_cache(jitkern_cache):
    x = torch.randn(2, 30, 2, 8, device="cuda")
    indices = torch.arange(0, 60, 2, device="cuda")
    ops.fused_pack_qkv(x, x, x, indices)
    jitkern_cache.clear_memory()
    jitkern.configure(strict=True)
    assert jitkern.preload("fused_pack_qkv") == 1
    shutil.rmtree(jitkern_cache.path)
    hits = jitkern_cache.hits
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        packed = ops.fused_pack_qkv(x, x, x, indices)[0]
    x.normal_()
    graph.replay()
    assert torch.equal(packed, x.flatten(0, 1)[indices])
    assert jitkern_cache.hits == hits
