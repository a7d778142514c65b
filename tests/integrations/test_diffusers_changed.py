"""Wan's fusions on a model with a LoRA, fp8 storage, a cache hook or offloading."""

import copy
from collections import Counter

import pytest
import torch
from diffusers import FirstBlockCacheConfig

from jitkern.integrations.diffusers import _wan_fusions, enable_wan_fusions
from jitkern.ops._shared import tally
from tests.support import models, video_models
from tests.support.models import relative_error

LAYERS = ["to_q", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]


def add_lora(model, name="first", **config):
    from peft import LoraConfig

    config = {"r": 4, "lora_alpha": 12, "target_modules": LAYERS, **config}
    model.add_adapter(LoraConfig(init_lora_weights=False, **config), name)
    model.eval()


def store_in_fp8(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)


def offload_leaves(model):
    device = model.device
    model.cpu().enable_group_offload(
        device, offload_type="leaf_level", use_stream=device.type == "cuda"
    )


def offload_with_accelerate(model):
    pytest.importorskip("accelerate").cpu_offload(model, model.device)


CHANGES = {
    "fp8": [store_in_fp8],
    "cache": [lambda model: model.enable_cache(FirstBlockCacheConfig(threshold=-1))],
    "leaves": [offload_leaves],
    "accelerate": [offload_with_accelerate],
    "LoRA": [add_lora],
    "all": [add_lora, store_in_fp8, offload_leaves],
}


@pytest.mark.parametrize("name", video_models.sweep(CHANGES, quick=["accelerate", "all"]))
def test_every_fusion_stays(device, name):
    case = video_models.wan(device)
    if device == "cpu":
        case.inputs["hidden_states"] = case.inputs["hidden_states"][..., :2, :4]
    for change in CHANGES[name]:
        change(case.model)
    with case.model.cache_context("cond"):
        stock = case.run()
        with enable_wan_fusions(case.model), tally.counting(Counter()) as counts:
            fused = case.run()
    ran = {choice.part: calls for choice, calls in counts.items() if not choice.reasons}
    assert ran == {"wan_residual_norm": 8, "wan_norm_rope": 4, "GELU in the MLP": 2}
    assert relative_error(fused, stock) < models.WAN_TOLERANCE


LORAS = {
    "two, weighted": lambda model: model.set_adapters(["first", "second"], [0.5, -2.0]),
    "disabled": lambda model: model.disable_adapters(),
    "merged": lambda model: model.fuse_lora(),
}


@pytest.mark.parametrize("state", LORAS)
def test_the_mlp_follows_its_loras(device, state):
    model = video_models.wan(device, num_layers=1).model
    add_lora(model)
    add_lora(model, "second", r=8, target_modules=["ffn.net.2"])
    LORAS[state](model)
    ffn = model.blocks[0].ffn
    x = torch.randn(2, 21, ffn.net[2].out_features, device=device).bfloat16()
    with tally.counting(Counter()) as counts:
        ours = _wan_fusions._feed_forward(ffn, x)
    assert [choice.implementation for choice in counts] == ["cublas"]
    assert relative_error(ours, copy.deepcopy(ffn).float()(x.float())) < models.LAYER_TOLERANCE


def test_dora_is_left_to_peft():
    model = video_models.wan("cpu", num_layers=1).model
    add_lora(model, use_dora=True)
    ffn, x = model.blocks[0].ffn, torch.randn(1, 3, 128).bfloat16()
    with tally.counting(Counter()) as counts:
        assert torch.equal(_wan_fusions._feed_forward(ffn, x), ffn(x))
    assert "DoRA" in str(counts)


def test_equal_timesteps_are_embedded_once_and_no_table_is_made(device, monkeypatch):
    case, rows, widest = video_models.wan(device, num_layers=1), [], []
    tokens = torch.Size(case.grid).numel()
    embedder, kernel = case.model.condition_embedder.time_proj, _wan_fusions.residual_norm
    embedder.register_forward_hook(lambda layer, args, out: rows.append(out[..., 0].numel()))

    def residual_norm(x, branch, *others):
        widest.extend(one.numel() for one in others[:3] if one is not None)
        return kernel(x, branch, *others)

    monkeypatch.setattr(_wan_fusions, "residual_norm", residual_norm)
    timestep = 500 * (torch.arange(tokens, device=device) > 6)[None]
    stock = case.run(timestep=timestep)
    with enable_wan_fusions(case.model):
        assert relative_error(case.run(timestep=timestep), stock) < models.WAN_TOLERANCE
    assert rows == [tokens, 2] and max(widest) == embedder.in_features
