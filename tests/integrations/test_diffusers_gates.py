import copy
import json
import re

import pytest
import torch
from diffusers import WanTransformer3DModel
from diffusers.hooks import apply_group_offloading
from safetensors.torch import save_file

from jitkern.integrations.diffusers import enable_sparse_attention
from tests.support import video_models
from tests.support.processes import REPO


def weights_of(gates, block="blocks.{}"):
    return {
        f"{block.format(i)}.to_gate_compress.{name}": x.detach().cpu()
        for i, gate in enumerate(gates)
        for name, x in gate.named_parameters()
    }


def save(folder, weights, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        suffix = f"-{shard + 1:05}-of-{shards:05}" if shards > 1 else ""
        save_file(
            dict([*weights.items()][shard::shards]),
            folder / f"diffusion_pytorch_model{suffix}.safetensors",
        )
    return folder


def loaded(model):
    return [x for name, x in model.state_dict().items() if "to_gate_compress" in name]


@pytest.mark.parametrize("source", ["pipeline", "shards", "file", "hub", "minimax"])
def test_a_checkpoints_gates_are_loaded_from_anywhere(tmp_path, monkeypatch, source):
    case = video_models.minimax_h3("cpu") if source == "minimax" else video_models.wan("cpu")
    block = "transformer_blocks.{}.attn" if source == "minimax" else "blocks.{}"
    weights, path = weights_of(video_models.random_gates(case), block), tmp_path / "a model"
    if source == "hub":
        cached, commit, path = tmp_path / "models--some--name", "0" * 40, "some/name"
        save(cached / "snapshots" / commit / "transformer", weights, shards=2)
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text(commit)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    else:
        save(
            path / "transformer" if source == "pipeline" else path,
            weights,
            1 + 2 * (source == "shards"),
        )
        path = next(path.iterdir()) if source == "file" else path
    with enable_sparse_attention(case.model, topk=1, gates=path):
        assert all(
            torch.equal(*pair) for pair in zip(loaded(case.model), weights.values(), strict=True)
        )
        assert {x.dtype for x in loaded(case.model.half())} == {torch.float16}
    assert not loaded(case.model)


def test_given_gates_move_with_the_model_and_stay_out_of_its_state():
    case = video_models.wan("cpu")
    gates, names = video_models.random_gates(case), list(case.model.state_dict())
    enable_sparse_attention(case.model, topk=1, gates=gates)
    case.model.to("meta", torch.float16)
    assert {(x.weight.device.type, x.weight.dtype) for x in gates} == {("meta", torch.float16)}
    assert list(case.model.state_dict()) == names


def test_loaded_gates_give_what_given_ones_do_and_are_offloaded(device, tmp_path):
    case = video_models.wan(device)
    folder = save(tmp_path, weights_of(gates := video_models.random_gates(case)))
    with enable_sparse_attention(case.model, topk=1, gates=gates):
        expected = case.run()
    late = copy.deepcopy(case.model.cpu())
    enable_sparse_attention(case.model, topk=1, gates=folder)
    for model in (case.model, late):
        apply_group_offloading(model, torch.device(device), offload_type="leaf_level")
    assert torch.equal(case.run(), expected)
    assert all(x.is_cpu for x in loaded(case.model))
    with pytest.raises(ValueError, match="before offloading"):
        enable_sparse_attention(late, topk=1, gates=folder)


@pytest.mark.parametrize("has_gates", [True, False])
def test_gates_that_diffusers_dropped_are_warned_of(tmp_path, caplog, has_gates):
    case = video_models.wan("cpu")
    gates = weights_of(video_models.random_gates(case)) if has_gates else {}
    folder = save(tmp_path / "transformer", case.model.state_dict() | gates)
    (folder / "config.json").write_text(json.dumps(dict(case.model.config)))
    model = WanTransformer3DModel.from_pretrained(tmp_path, subfolder="transformer")
    enable_sparse_attention(model, topk=1)
    assert (f"Pass gates='{tmp_path}'" in caplog.text) == has_gates


def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(tmp_path, monkeypatch):
    case = video_models.wan("cpu")
    gates, processors = video_models.random_gates(case), case.model.attn_processors
    (tmp_path / "cut.safetensors").write_text("not tensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for source, message in [
        (save(tmp_path / "none", {"other": torch.ones(1)}), "has no to_gate_compress weights"),
        (save(tmp_path / "few", weights_of(gates[:1])), "no gate for blocks.1"),
        (save(tmp_path / "many", weights_of([*gates, copy.deepcopy(gates[0])])), "blocks.2, which"),
        (save(tmp_path / "wide", weights_of([torch.nn.Linear(3, 3)])), "does not fit this model"),
        (tmp_path / "cut.safetensors", "cannot read"),
        (tmp_path / "absent", "is no path"),
    ]:
        with pytest.raises(ValueError, match=message):
            enable_sparse_attention(case.model, topk=1, gates=source)
    assert case.model.attn_processors == processors and not loaded(case.model)


def test_the_manuals_sampler_predicts_the_video_and_adds_new_noise():
    scope, page = {}, (REPO / "docs/diffusers.md").read_text()
    exec(
        re.search(r"```python\n(from diffusers import FlowMatch.*?)```", page, re.DOTALL)[1], scope
    )
    sampler, (x, flow) = scope["sampler"], torch.randn(2, 1, 5)
    sampler.set_timesteps(3, device="cpu")
    assert sampler.timesteps.round().tolist() == [1000, 757, 522]
    for timestep, sigma, after in zip(
        sampler.timesteps, (1, 0.757, 0.522), (0.757, 0.522, 0), strict=True
    ):
        torch.manual_seed(0)
        expected = (1 - after) * (x - sigma * flow) + after * torch.randn_like(x)
        torch.manual_seed(0)
        torch.testing.assert_close(x := sampler.step(flow, timestep, x).prev_sample, expected)
