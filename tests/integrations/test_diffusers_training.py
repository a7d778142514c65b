"""Patched models train as the stock ones do with the same attention in plain PyTorch."""

import copy

import pytest
import torch
from diffusers.models.autoencoders.ltx2_diffusion_decoder import LTX2VideoVaeNeighborhoodAttention
from torch.utils.checkpoint import checkpoint

from jitkern import ops
from jitkern.integrations.diffusers import (
    enable_ltx2_attention,
    enable_ltx2_fusions,
    enable_sparse_attention,
    enable_wan_fusions,
)
from tests.support import models, video_models
from tests.support.fine_tuning import fine_tune
from tests.support.models import WAN_TOLERANCE, relative_error
from tests.support.plans import dispatched_on_the_cpu


@pytest.fixture(autouse=True)
def training(inference):
    with torch.enable_grad():
        yield


@pytest.mark.parametrize("name", video_models.sweep(video_models.CASES, quick=["wan"]))
def test_each_models_gradients_follow_the_rule(device, name):
    case, topk = video_models.CASES[name](device), 1 if device == "cpu" else 8
    # A second layer's inputs would differ by a rounding, and it might then choose other tiles.
    del (getattr(case.model, "blocks", None) or case.model.transformer_blocks)[1:]
    stock = case.gradients()
    with case.plain_attention(topk):
        reference = case.gradients()
    case.model.enable_gradient_checkpointing()
    with enable_sparse_attention(case.model, topk=topk, dense_steps=3):
        error = relative_error(case.gradients(), reference)
    print(f"relative error {error:.4f}")
    assert error < min(WAN_TOLERANCE, relative_error(stock, reference) / 2)


@pytest.mark.exhaustive
def test_a_compiled_model_trains_its_gates_in_sparse_and_dense_layers(device, monkeypatch):
    monkeypatch.setattr(torch, "mm", torch._C._VariableFunctions.mm)  # which fake tensors call
    torch.compiler.reset()
    case = video_models.wan(device)
    gates = video_models.random_gates(case)
    enable_wan_fusions(case.model)
    enable_sparse_attention(case.model, topk=1, gates=gates, dense_layers=[1])

    def of_gates_and_model(model):
        # Two calls before one backward pass, as under guidance.
        out = sum(model(**case.inputs).sample.float().square().sum() for _ in range(2))
        weights = [x.weight for x in (*gates, case.model.blocks[0].attn1.to_k)]
        return torch.autograd.grad(out, weights)

    compiled = torch.compile(case.model, fullgraph=True, backend="aot_eager")
    with dispatched_on_the_cpu():
        both = [*map(of_gates_and_model, (compiled, case.model))]
    for ours, eager in zip(*both, strict=True):
        assert eager.any() and relative_error(ours, eager) < WAN_TOLERANCE


@pytest.fixture
def values_alone(monkeypatch):
    """A stand-in for sparse attention that is quick, and far from dense attention."""
    monkeypatch.setattr(ops, "joint_video_sparse_attn", lambda q, k, v, **_: v * 1)


@pytest.mark.usefixtures("values_alone")
@pytest.mark.parametrize("trained", ["", "attn2", "the prompt"])
@pytest.mark.parametrize("checkpoints", [None, "blocks", "reentrant blocks", "reentrant model"])
def test_dense_steps_have_no_effect_on_training(trained, checkpoints):
    case = video_models.wan("cpu")
    model, prompt = case.model, case.inputs["encoder_hidden_states"]
    for name, weight in model.named_parameters():
        weight.requires_grad_(trained in name)
    prompt.requires_grad_(trained == "the prompt" or "reentrant" in str(checkpoints))
    leaves = [x for x in (prompt, *model.parameters()) if x.requires_grad]
    if "blocks" in str(checkpoints):
        model.enable_gradient_checkpointing(
            lambda block, *args: checkpoint(block, *args, use_reentrant="reentrant" in checkpoints)
        )

    def forward(prompt):
        return model(**case.inputs | {"encoder_hidden_states": prompt}).sample

    def gradients(dense_steps):
        with enable_sparse_attention(model, topk=1, dense_steps=dense_steps):
            is_whole = checkpoints == "reentrant model"
            out = checkpoint(forward, prompt, use_reentrant=True) if is_whole else forward(prompt)
            case.run()  # a sampler's first step, before the backward pass
            out.float().square().sum().backward()
        found = torch.cat([x.grad.flatten().float() for x in leaves if x.grad is not None])
        model.zero_grad()
        prompt.grad = None
        return found

    assert torch.equal(gradients(2), expected := gradients(0)) and expected.any()


def test_the_op_of_a_compiled_block_gives_the_eager_gradients():
    case = video_models.wan("cpu")
    enable_sparse_attention(case.model, topk=1, dense_layers=[0, 1])
    expected = case.gradients()
    torch.compiler.reset()
    case.model.compile_repeated_blocks(backend="eager", fullgraph=True)
    assert expected.any() and torch.equal(case.gradients(), expected)


@pytest.mark.usefixtures("values_alone")
def test_a_recomputation_under_another_schedule_is_refused():
    case = video_models.wan("cpu")
    case.model.enable_gradient_checkpointing()
    patch = enable_sparse_attention(case.model, topk=1)
    out = case.model(**case.inputs).sample
    patch.set_schedule(topk=2)
    with pytest.raises(RuntimeError, match="between a forward pass and its backward"):
        out.sum().backward()


def test_the_decoders_attention_trains(device):
    stock = LTX2VideoVaeNeighborhoodAttention(64, (3, 3, 3), head_dim=64).to(device)
    ours, x = copy.deepcopy(stock).half(), torch.randn(1, 3, 4, 5, 64, device=device)
    enable_ltx2_attention(ours), enable_ltx2_fusions(ours)
    with models.stock_attention_in_slices():
        stock(x).square().sum().backward()
    ours(x.half()).square().sum().backward()
    for found, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        assert relative_error(found.grad, expected.grad) < models.LAYER_TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
@pytest.mark.parametrize("lora", [False, True])
def test_fifty_steps_of_a_small_wan_follow_plain_pytorch(device, lora):
    ours, plain, dense = (fine_tune(attention, lora) for attention in ("jitkern", "plain", "dense"))
    gaps = [float(((losses - plain).abs() / plain).max()) for losses in (ours, dense)]
    print(f"loss {ours[0]:.4f} to {ours[-1]:.4f}, and {plain[0]:.4f} to {plain[-1]:.4f} in PyTorch")
    print(f"the largest relative gap is {gaps[0]:.5f}, and with dense attention {gaps[1]:.5f}")
    assert ours[-1] < 0.8 * ours[0]
    assert gaps[0] < min(0.01, gaps[1] / 2)
