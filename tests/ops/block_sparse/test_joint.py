import math

import pytest
import torch
from torch._subclasses import FakeTensorMode

from jitkern.ops import joint_video_sparse_attn
from tests.support.block_sparse import assert_accurate, joint_attention
from tests.support.devices import every_kernel, fake, half


def inputs(device, grid, before, after, batch=1, key_heads=1):
    tokens = sum(before) + math.prod(grid) + sum(after)
    q, k, v, gate = torch.randn(batch, tokens, 4, 2, 64, device=device).to(half(device)).unbind(2)
    return q, k[:, :, :key_heads], v[:, :, :key_heads], gate


@every_kernel
@pytest.mark.parametrize(
    ("grid", "before", "after", "tile", "kept", "topk", "gated"),
    [
        ((5, 3, 9), [70, 0, 5], [], (4, 4, 4), {"sparsity": 0.7}, 2, True),
        ((2, 5, 9), [1], [64, 3], (4, 4, 4), {"topk": 1}, 1, False),
        ((2, 3, 9), [], [130], (4, 4, 8), {"topk": 0}, 0, True),
        ((1, 5, 5), [], [], (4, 4, 4), {"topk": 99}, 4, False),
    ],
)
def test_against_the_definition(device, grid, before, after, tile, kept, topk, gated):
    *qkv, gate = inputs(device, grid, before, after)
    layout, gate = {"grid": grid, "before": before, "after": after}, gate if gated else None
    out = joint_video_sparse_attn(*qkv, **layout, **kept, tile_size=tile, gate=gate)
    assert (out.shape, out.is_contiguous()) == (qkv[0].shape, True)
    assert_accurate(out, joint_attention(*qkv, grid, before, after, topk, tile, gate))


@pytest.mark.gpu(fp8=True)
@pytest.mark.parametrize("precision", ["16bit", "8bit"])
def test_enough_tiles_to_be_paired(shared_cache, precision):
    layout = (13, 30, 34), [300, 1020], [77]
    *qkv, _ = inputs("cuda", *layout, key_heads=2)
    places = dict(zip(("grid", "before", "after"), layout, strict=True))
    out = joint_video_sparse_attn(*qkv, **places, topk=40, precision=precision)
    reference = joint_attention(*qkv, *layout, 40)
    # A near tie between two tiles' scores may go either way.
    assert (out - reference).norm() < {"16bit": 0.02, "8bit": 0.05}[precision] * reference.norm()


def test_torch_compile_takes_any_top_k_and_prompt(device):
    def run(q, k, v, length, topk):
        return joint_video_sparse_attn(q, k, v, grid=(1, 4, 8), after=length, topk=topk)

    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=2):
        for length, topk in ((3, 1), (5, 2), (70, 3), (9, 4)):
            qkv = inputs(device, (1, 4, 8), [], [length])[:3]
            assert torch.equal(compiled(*qkv, length, topk), run(*qkv, length, topk))


def test_fake_tensors_and_bad_inputs():
    with FakeTensorMode():
        x, good = fake(1, 40, 2, 64), {"grid": (1, 4, 8), "after": 8, "topk": 1}
        assert joint_video_sparse_attn(x, x, x, **good).shape == x.shape
        for changes, message in [
            ({"after": [7]}, r"with \[\] before and \[7\] after has 39 tokens, but q has 40"),
            ({"before": [-1], "after": 9}, "each length in before must be between 0"),
            ({"before": [0] * 2000}, "at most 1024 segments"),
            ({"topk": None, "sparsity": 80}, "between 0 and 1"),
            ({"tile_size": (3, 3, 3)}, "tile volume 27"),
            ({"gate": fake(1, 32, 2, 64)}, "one shape"),
        ]:
            with pytest.raises(ValueError, match=message):
                joint_video_sparse_attn(x, x, x, **good | changes)
