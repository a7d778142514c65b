"""diffusers' Wan transformer with seeded random weights, against itself as it ships.

The GPU runs the 1.3B architecture. The CPU runs the same classes with two narrow blocks.
"""

from unittest import mock

import pytest
import torch
from diffusers.models.transformers import transformer_wan

from jitkern import ops
from jitkern.integrations.diffusers import enable_wan_sparse_attention
from tests.support import models

SMALL = {"num_attention_heads": 2, "ffn_dim": 64, "num_layers": 2, "text_dim": 32}


def test_sparsity_zero_matches_stock_and_sparsity_changes_the_output(device):
    on_cpu = device == "cpu"
    model = models.wan(device, **(SMALL if on_cpu else models.WAN_1_3B))
    assert all(weight.any() for weight in model.parameters())
    inputs = models.wan_inputs(model, *((1, (2, 6, 10)) if on_cpu else (2, (9, 22, 26))))
    expected, errors = models.denoise(model, inputs), []
    for sparsity in (0, 0.8):
        with enable_wan_sparse_attention(model, sparsity=sparsity):
            errors.append(models.relative_error(models.denoise(model, inputs), expected))
    print(f"relative error {errors[0]:.4f} at sparsity 0, and {errors[1]:.4f} at 0.8")
    assert errors[0] < min(models.WAN_TOLERANCE, errors[1] / 2)
    assert torch.equal(models.denoise(model, inputs), expected)


@pytest.mark.parametrize("fused", [False, True])
def test_the_op_gets_the_stock_operands_on_their_grid(monkeypatch, fused):
    model = models.wan("cpu", **{**SMALL, "num_layers": 1})
    if fused:
        model.fuse_qkv_projections()
    inputs = models.wan_inputs(model, 2, (3, 8, 10), text_tokens=4)
    dense = mock.Mock(wraps=transformer_wan.dispatch_attention_fn)
    sparse = mock.Mock(side_effect=lambda q, k, v, **settings: v)
    monkeypatch.setattr(transformer_wan, "dispatch_attention_fn", dense)
    monkeypatch.setattr(ops, "video_sparse_attn_3d", sparse)
    models.denoise(model, inputs)
    gates = [model.blocks[0].attn1.to_v]
    with enable_wan_sparse_attention(model, sparsity=0.5, tile_size=[2, 8, 4], gates=gates):
        models.denoise(model, inputs)
    [(operands, settings)] = sparse.call_args_list
    for ours, theirs in zip(operands, dense.call_args_list[0].args, strict=True):
        torch.testing.assert_close(ours, theirs.unflatten(1, (3, 4, 5)))
    torch.testing.assert_close(settings.pop("gate"), operands[2])
    assert settings == {"sparsity": 0.5, "tile_size": (2, 8, 4)}
    assert dense.call_count == 3  # cross-attention stays as it is


def test_bad_settings_are_refused_and_change_nothing():
    model = models.wan("cpu", **SMALL)
    processors = model.attn_processors
    for settings, message in [
        ({"sparsity": 80}, "0 to 1, not 80"),
        ({"sparsity": float("nan")}, "0 to 1"),
        ({"sparsity": 0.5, "gates": [abs]}, "2 blocks, but there are 1 gates"),
        ({"sparsity": 0.5, "tile_size": 64}, "three positive integers"),
        ({"sparsity": 0.5, "tile_size": (3, 3, 3)}, "tile volume 27"),
    ]:
        with pytest.raises(ValueError, match=message):
            enable_wan_sparse_attention(model, **settings)
    with pytest.raises(TypeError, match="WanTransformer3DModel, not str"):
        enable_wan_sparse_attention("Wan2.1", sparsity=0.5)
    with enable_wan_sparse_attention(model, sparsity=0.5):
        with pytest.raises(ValueError, match="already has"):
            enable_wan_sparse_attention(model, sparsity=0.8)
        with pytest.raises(ValueError, match="one CUDA device"):
            models.denoise(model, models.wan_inputs(model, 1, (1, 2, 2)))
    assert model.attn_processors == processors
    assert not model.rope._forward_hooks
