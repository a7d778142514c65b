import copy
import inspect
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import cpu_offload
from diffusers import FlowMatchEulerDiscreteScheduler as Scheduler
from diffusers import TensorParallelConfig, WanTransformer3DModel
from diffusers.hooks import apply_group_offloading
from safetensors.torch import load_file, save_file

from jitkern import ops
from jitkern.integrations.diffusers import _checkpoints, enable_sparse_attention, remove_patches
from tests.support import video_models
from tests.support.manual import EXAMPLES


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


def in_groups(**options):
    return lambda model, device, folder: apply_group_offloading(model, device, **options)


OFFLOADS = {
    "leaves": in_groups(offload_type="leaf_level"),
    "blocks": in_groups(num_blocks_per_group=1),
    "blocks with copies": in_groups(num_blocks_per_group=1, low_cpu_mem_usage=True),
    "streams": in_groups(num_blocks_per_group=1, use_stream=True),
    "leaves in streams": in_groups(offload_type="leaf_level", use_stream=True),
    "disk": lambda model, device, folder: apply_group_offloading(
        model, device, num_blocks_per_group=1, offload_to_disk_path=str(folder)
    ),
    "accelerate": lambda model, device, folder: cpu_offload(model, device),
}


@pytest.mark.parametrize("how", OFFLOADS)
def test_loaded_gates_give_what_given_ones_do_before_or_after_offloading(
    device, tmp_path, monkeypatch, how
):
    if device == "cpu":
        if "streams" in how:
            pytest.skip("needs a GPU")
        monkeypatch.setattr(ops, "joint_video_sparse_attn", lambda q, k, v, gate, **_: v * gate)
    case = video_models.wan(device)
    folder = save(tmp_path, weights_of(gates := video_models.random_gates(case)))
    with enable_sparse_attention(case.model, topk=1, gates=gates):
        expected = case.run()
    early, late = case.model.cpu(), copy.deepcopy(case.model)
    enable_sparse_attention(early, topk=1, gates=folder)
    for model in (early, late):
        OFFLOADS[how](model, torch.device(device), tmp_path / str(model is late))
    enable_sparse_attention(late, topk=1, gates=folder)
    for model in 2 * (early, late):
        assert torch.equal(case._replace(model=model).run(), expected)
    assert not any(x.is_cuda for x in loaded(late)[2:] + loaded(early)[2:])  # the first is fetched


TINY = {"num_attention_heads": 1, "attention_head_dim": 64, "ffn_dim": 8, "num_layers": 1}
TINY |= {"text_dim": 8, "freq_dim": 8, "rope_max_seq_len": 8}


def publish(folder, mark, seed=0, variant=None):
    """A transformer as FastVideo saves it, whose gate is all `mark`, or absent."""
    torch.manual_seed(seed)
    model = WanTransformer3DModel(**TINY)
    model.blocks[0].attn1.norm_q.weight.data.normal_()
    model.save_pretrained(folder, variant=variant)
    file = folder / f"diffusion_pytorch_model{f'.{variant}' if variant else ''}.safetensors"
    gate = {"blocks.0.to_gate_compress.weight": torch.full((64, 64), float(mark))} if mark else {}
    save_file(model.state_dict() | gate, file, {"format": "pt"})
    return file


def load(source, is_noted=True, **options):
    model = WanTransformer3DModel.from_pretrained(source, torch_dtype=torch.bfloat16, **options)
    if not is_noted:  # as if it had been loaded before jitkern was imported
        delattr(model, _checkpoints._NOTED)
    return model


def marks(model, **gates):
    with enable_sparse_attention(model, topk=1, **gates):
        return [int(x[0, 0]) for x in loaded(model)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The snapshots of two revisions of some/wan in the Hub's cache. The second is the latest."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (refs := tmp_path / "hub/models--some--wan/refs").mkdir(parents=True)
    (refs / "main").write_text("b" * 40)
    return [refs.parent / "snapshots" / (letter * 40) for letter in "ab"]


@pytest.mark.filterwarnings("ignore:The `local_dir_use_symlinks`")
@pytest.mark.parametrize("is_noted", [True, False])
def test_each_transformer_gets_its_own_gates(tmp_path, hub, is_noted):
    old, new = hub
    saved = [
        (new / "transformer", 1, None),
        (new / "transformer_2", 2, None),
        (new / "transformer", 3, "ema"),
        (old / "transformer", 4, None),
        (new / "dense", 0, None),
    ]
    for folder, mark, variant in saved:
        publish(folder, mark, 0 if is_noted else mark, variant)
    cached = {"cache_dir": tmp_path / "hub", "local_files_only": True}
    for folder, mark, variant in saved:
        where = {"subfolder": folder.name, "variant": variant}
        for model, source in [
            (load(folder, is_noted, variant=variant), folder.parent),  # as a pipeline loads it
            (load(folder.parent, is_noted, **where), folder.parent),
            (load("some/wan", is_noted, revision=folder.parts[-2], **where, **cached), "some/wan"),
        ]:
            assert marks(model) == ([mark] if mark else [])
            assert marks(model, gates=False) == []
            if mark:
                assert marks(model, gates=source) == marks(model, gates="some/wan") == [mark]
    experts = torch.nn.ModuleList(load(folder, is_noted) for folder, *_ in saved[:2])
    assert marks(experts) == marks(experts, gates=new) == [1, 2]
    assert marks(experts[1], gates=new / "transformer") == [1], "the caller's choice stands"


@pytest.mark.filterwarnings("ignore:The `local_dir_use_symlinks`")
def test_gates_are_found_in_another_cache_a_single_file_and_a_pickle(tmp_path, hub, monkeypatch):
    publish(hub[1], 5)
    shutil.move(tmp_path / "hub", other := tmp_path / "other")
    model = load("some/wan", cache_dir=other, local_files_only=True)
    assert marks(model) == [5]
    delattr(model, _checkpoints._NOTED)
    with pytest.raises(ValueError, match=r"cannot find the weights of some/wan.*gates=False"):
        marks(model)
    assert marks(WanTransformer3DModel.from_config(model.config)) == []

    file = publish(folder := tmp_path / "single", 6)
    state = {name.replace("norm2", "norm3"): x for name, x in load_file(file).items()}  # Wan's own
    save_file(state, single := tmp_path / "wan.safetensors")
    assert marks(WanTransformer3DModel.from_single_file(str(single), config=str(folder))) == [6]
    model = WanTransformer3DModel.from_single_file(state, config=str(folder))
    with pytest.raises(ValueError, match=r"<state dict>.*Pass gates="):
        marks(model)
    assert marks(model, gates=single) == [6]

    torch.save(load_file(file), file.with_suffix(".bin"))
    file.unlink()
    monkeypatch.chdir(tmp_path)
    model = load("single", use_safetensors=False)
    monkeypatch.chdir(other)
    assert marks(model) == [6]


def test_gates_that_may_be_another_transformers_are_refused(tmp_path):
    for name, mark, seed in [("transformer", 1, 0), ("transformer_2", 2, 0), ("dense", 0, 1)]:
        publish(tmp_path / name, mark, seed)
    with pytest.raises(ValueError, match=r"cannot tell which.*transformer_2"):
        marks(load(tmp_path, is_noted=False, subfolder="transformer"))
    with pytest.raises(ValueError, match="cannot tell which"):
        marks(WanTransformer3DModel(**TINY), gates=tmp_path)
    with pytest.raises(ValueError, match="has no to_gate_compress weights for this transformer"):
        marks(load(tmp_path / "dense"), gates=tmp_path)
    changed = load(tmp_path / "transformer", is_noted=False)
    changed.blocks[0].attn1.norm_q.weight.add_(1)
    with pytest.raises(ValueError, match="for other weights than this model's"):
        marks(changed)
    assert marks(changed, gates=tmp_path / "transformer") == [1]
    with pytest.raises(ValueError, match="one transformer's gates"):
        marks(
            torch.nn.ModuleList([changed, copy.deepcopy(changed)]), gates=tmp_path / "transformer"
        )


def test_gates_are_saved_under_fastvideos_names_and_load_under_either(tmp_path):
    original = load_file(publish(tmp_path / "first", 1))
    model = load(tmp_path / "first")
    with enable_sparse_attention(model, topk=1):
        loaded(model)[0].fill_(2)
        assert "variant" in inspect.signature(model.save_pretrained).parameters  # pipelines look
        model.save_pretrained(tmp_path / "second")
        saved = load_file(tmp_path / "second/diffusion_pytorch_model.safetensors")
        assert saved.keys() == original.keys()
        ours = copy.deepcopy(model.state_dict())
        assert ours.keys() == dict(model.named_parameters()).keys()
        for state, mark in [(original, 1), (ours, 2)]:
            model.load_state_dict(state)
            assert loaded(model)[0].unique() == mark
    assert marks(load(tmp_path / "second")) == [2]
    save(tmp_path / "second", ours)  # the names that release 0.2.0 saved
    assert marks(load(tmp_path / "second")) == [2]


def test_a_copy_keeps_its_trained_gates_when_patched_anew(tmp_path):
    model = load(publish(tmp_path, 1).parent)
    enable_sparse_attention(model, topk=1)
    twin, other = copy.deepcopy(model), copy.deepcopy(model)
    loaded(twin)[0].fill_(2)
    assert marks(twin) == [2]
    remove_patches(other)
    assert not loaded(twin) and not loaded(other) and loaded(model)[0].unique() == 1


@pytest.fixture
def second_of_two_ranks(monkeypatch):
    """A process group whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    monkeypatch.setattr("diffusers.hooks.tensor_parallel._SUPPORTED_TP_DEVICES", ["cpu"])
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cpu"))
    monkeypatch.setattr(dist, "broadcast_object_list", lambda *args, **kwargs: None)
    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    yield TensorParallelConfig(tp_degree=2, mesh=dist.init_device_mesh("cpu", (2,)))
    dist.destroy_process_group()


@pytest.mark.parametrize("patches_first", [True, False])
def test_tensor_parallelism_shards_the_gates(
    tmp_path, monkeypatch, second_of_two_ranks, patches_first
):
    case = video_models.minimax_h3("cpu", num_attention_heads=2)
    gates = video_models.random_gates(case)
    folder = save(tmp_path, weights_of(gates, "transformer_blocks.{}.attn"))
    monkeypatch.setattr(ops, "joint_video_sparse_attn", op := mock.Mock())
    op.side_effect = lambda q, k, v, **_: v
    if not patches_first:
        case.model.enable_parallelism(config=second_of_two_ranks)
    with enable_sparse_attention(case.model, topk=1, gates=folder):
        if patches_first:
            case.model.enable_parallelism(config=second_of_two_ranks)
        case.run()
        assert op.call_args.kwargs["gate"].shape[2:] == (1, 128)
        if not patches_first:  # otherwise rank 0 sends it
            assert torch.equal(loaded(case.model)[0].to_local(), gates[0].weight[128:])
    enable_sparse_attention(case.model, topk=1, gates=gates)
    with pytest.raises(ValueError, match="under tensor parallelism"):
        case.run()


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
        (save(tmp_path / "fp8", {"blocks.0.to_gate_compress.scale": torch.ones(1)}), "no plain"),
        (tmp_path / "cut.safetensors", "cannot read"),
        (tmp_path / "absent", "is no path"),
    ]:
        with pytest.raises(ValueError, match=message):
            enable_sparse_attention(case.model, topk=1, gates=source)
    with pytest.raises(TypeError, match="False or None, not True"):
        enable_sparse_attention(case.model, topk=1, gates=True)
    assert case.model.attn_processors == processors and not loaded(case.model)


def test_the_manuals_sampler_predicts_the_video_and_adds_new_noise():
    script, scope = EXAMPLES["fastwan.py"].text, {Scheduler.__name__: Scheduler}
    exec(script[script.index("class ") : script.index("name =")], scope)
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
