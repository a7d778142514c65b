"""diffusers' video transformers with seeded random weights, against themselves as they ship."""

import copy
import math
from unittest import mock

import pytest
import torch
from diffusers.models.transformers import transformer_wan

from jitkern import ops
from jitkern.integrations.diffusers import (
    _wan_fusions,
    enable_sparse_attention,
    enable_wan_fusions,
)
from tests.support import models, routed, video_models
from tests.support.models import WAN_TOLERANCE, relative_error
from tests.support.plans import dispatched_on_the_cpu
from tests.support.processes import REPO, finish, in_a_new_process, start

SMALL = {"num_attention_heads": 2, "ffn_dim": 64, "num_layers": 2, "text_dim": 32}


def test_sparsity_zero_matches_stock_and_sparsity_changes_the_output(device):
    on_cpu = device == "cpu"
    model = models.wan(device, **(SMALL if on_cpu else models.WAN_1_3B))
    assert all(weight.any() for weight in model.parameters())
    inputs = models.wan_inputs(model, *((1, (2, 6, 10)) if on_cpu else (2, (9, 22, 26))))
    expected, errors = models.denoise(model, inputs), []
    for sparsity in (0, 0.8):
        with enable_sparse_attention(model, sparsity=sparsity):
            errors.append(models.relative_error(models.denoise(model, inputs), expected))
    print(f"relative error {errors[0]:.4f} at sparsity 0, and {errors[1]:.4f} at 0.8")
    assert errors[0] < min(models.WAN_TOLERANCE, errors[1] / 2)
    assert torch.equal(models.denoise(model, inputs), expected)


@pytest.mark.parametrize(
    "name",
    video_models.sweep(video_models.CASES, quick=["wan_vace", "hunyuan_video", "minimax_h3"]),
)
def test_each_model_follows_the_rule_and_gets_its_bits_back(device, name):
    case, topk = video_models.CASES[name](device), 1 if device == "cpu" else 8
    stock, reference = case.run(), case.by_the_rule(topk)
    with enable_sparse_attention(case.model, sparsity=0) as patch:
        assert relative_error(case.run(), stock) < WAN_TOLERANCE
        patch.set_schedule(topk=10**6)  # all tiles too, but on our kernel
        assert relative_error(case.run(), stock) < WAN_TOLERANCE
        patch.set_schedule(topk=topk)
        error = relative_error(case.run(), reference)
    assert error < min(WAN_TOLERANCE, relative_error(stock, reference) / 2)
    assert torch.equal(case.run(), stock)


@pytest.mark.parametrize("name", video_models.sweep(video_models.CASES, quick=["minimax_h3"]))
def test_each_model_is_routed_in_tile_order_with_its_other_tokens_exact(device, monkeypatch, name):
    """No pair passes this threshold, so rounding cannot move one across it."""
    if device == "cpu":
        monkeypatch.setattr(video_models, "CPU_GRID", (2, 9, 14))
    case = video_models.CASES[name](device)
    stock, reference = case.run(), case.by_the_rule(math.inf, routed.in_tile_order)
    with enable_sparse_attention(case.model, threshold=math.inf) as patch:
        error = relative_error(case.run(), reference)
        patch.set_schedule(threshold=lambda step, layer: -math.inf)
        assert relative_error(case.run(), stock) < WAN_TOLERANCE
    assert error < min(WAN_TOLERANCE, relative_error(stock, reference) / 2)


@pytest.mark.parametrize("name", video_models.sweep(["wan", "hunyuan_video"], quick=["wan"]))
def test_a_dense_layer_keeps_the_gated_coarse_term(device, name):
    case = video_models.CASES[name](device)
    stock, gates = case.run(), video_models.random_gates(case)
    with enable_sparse_attention(case.model, topk=10**6, gates=gates) as patch:
        ours = case.run()
        patch.set_schedule(topk=1, dense_steps=1)
        assert relative_error(case.run(), ours) < min(
            WAN_TOLERANCE, relative_error(stock, ours) / 2
        )


@pytest.fixture
def calls(monkeypatch):
    """The top-k and precision of each sparse call, which does no work."""
    seen = []

    def note(q, k, v, topk, precision, **_):
        seen.append((topk, precision))
        return v.clone(memory_format=torch.contiguous_format)

    monkeypatch.setattr(ops, "joint_video_sparse_attn", note)
    return seen


def steps(case, calls, timesteps):
    for timestep in timesteps:
        calls.clear()
        case.run(timestep=torch.tensor([timestep]))
        yield list(calls)


def by_step(step, layer):
    return 10 * step + layer


@pytest.mark.parametrize("compiled", video_models.sweep([None, "blocks", "whole"], [None, "whole"]))
def test_a_schedule_follows_the_timesteps_and_changes_with_no_recompile(calls, compiled):
    case, graphs = video_models.wan("cpu", num_layers=3), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    if compiled:
        compile = case.model.compile if compiled == "whole" else case.model.compile_repeated_blocks
        compile(backend=backend, fullgraph=True)
    settings = {"topk": by_step, "dense_steps": 1, "dense_layers": [-2]}
    with enable_sparse_attention(case.model, **settings) as patch:
        # Guidance calls the model twice a step, and the second video starts again.
        seen = steps(case, calls, [900, 900, 600, 600, 200, 900, 600])
        topks = [[topk for topk, _ in step] for step in seen]
        assert topks == [[], [], [10, 12], [10, 12], [20, 22], [], [10, 12]]
        patch.set_schedule(topk=5, precision=lambda step, layer: "8 bit" if layer else "16bit")
        assert next(steps(case, calls, [100])) == [(5, "16bit"), (5, "8bit"), (5, "8bit")]
    for topk in range(10):
        with enable_sparse_attention(case.model, topk=topk):
            assert next(steps(case, calls, [100])) == [(topk, "16bit")] * 3
    assert len(graphs) == {None: 0, "blocks": 1, "whole": 2}[compiled]  # the hook has its own


def test_two_transformers_count_their_steps_together_and_a_copy_by_itself(calls):
    first, second = video_models.wan("cpu"), video_models.wan("cpu")
    enable_sparse_attention(torch.nn.ModuleList([first.model, second.model]), topk=by_step)
    twin = first._replace(model=copy.deepcopy(first.model))
    seen = [*steps(first, calls, [9, 8]), *steps(second, calls, [7]), *steps(twin, calls, [6])]
    assert [step[1][0] for step in seen] == [1, 11, 21, 1]


def test_minimax_counts_steps_by_its_videos_rising_timestep(calls):
    case = video_models.minimax_h3("cpu")
    enable_sparse_attention(case.model, topk=by_step)
    for timestep in (0.1, 0.4, 0.8, 0.1):
        case.run(timestep=torch.tensor([0.9, timestep]))
    assert [topk for topk, _ in calls[::2]] == [0, 10, 20, 0]
    with pytest.raises(ValueError, match="one grid, in order"):
        case.run(position_ids=case.inputs["position_ids"].roll(1, 0))


FUSED = ["wan", "wan_vace", "a timestep for each token"]


@pytest.mark.parametrize("name", video_models.sweep(FUSED, quick=FUSED[1:]))
def test_the_fusions_are_no_further_from_fp32_than_stock(device, name, monkeypatch):
    case = video_models.CASES.get(name, video_models.wan)(device)
    if name not in video_models.CASES:
        case.inputs["timestep"] = torch.randint(
            999, [1, torch.Size(case.grid).numel()], device=device
        )
    stock, wide = case.run(), copy.deepcopy(case.model).float()
    floats = {k: x.float() for k, x in case.inputs.items() if x.is_floating_point()}
    exact = case._replace(model=wide).run(**floats)
    with enable_wan_fusions(case.model), enable_wan_fusions(wide):
        fused = case.run()
        assert torch.equal(case._replace(model=wide).run(**floats), exact), "fp32 is left to stock"
        with enable_sparse_attention(case.model, sparsity=0):
            assert relative_error(case.run(), fused) < models.LAYER_TOLERANCE
    assert relative_error(fused, exact) <= relative_error(stock, exact)
    assert not torch.equal(fused, stock) and torch.equal(case.run(), stock)


@torch.no_grad()
def test_the_fused_mlp_works_in_parts_and_leaves_a_changed_one_to_stock(device, monkeypatch):
    monkeypatch.setattr(_wan_fusions, "_MLP_ROWS", 16)
    ffn = video_models.wan(device, num_layers=1).model.blocks[0].ffn
    x = torch.randn(2, 21, ffn.net[2].out_features).to(ffn.net[2].weight)
    exact, stock = copy.deepcopy(ffn).float()(x.float()), ffn(x)
    error = relative_error(_wan_fusions._feed_forward(ffn, x), exact)
    assert error < (0.005 if device == "cpu" else relative_error(stock, exact))
    ffn.net[2].register_forward_hook(lambda module, inputs, out: -out)
    assert torch.equal(_wan_fusions._feed_forward(ffn, x), -stock)


def test_fused_blocks_compile_to_one_graph(device, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "rms_norm", torch.rms_norm)  # the CPU's is in NumPy
    case = video_models.wan(device, **{"num_attention_heads": 1} if device == "cpu" else {})
    enable_wan_fusions(case.model)
    enable_sparse_attention(case.model, topk=2, gates=video_models.random_gates(case))
    eager = case.run()
    torch.compiler.reset()
    case.model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
    with dispatched_on_the_cpu(), torch._dynamo.config.patch(recompile_limit=1):
        assert torch.equal(case.run(), eager)


@pytest.mark.gpu
@pytest.mark.usefixtures("shared_cache")
@in_a_new_process
def test_a_schedule_still_changes_under_cuda_graphs():
    case = video_models.wan("cuda")
    patch, expected = enable_sparse_attention(case.model, topk=1), {}
    for topk in (2, 20):
        patch.set_schedule(topk=topk)
        expected[topk] = case.run()
    torch.compiler.reset()
    case.model.compile(mode="reduce-overhead", fullgraph=True)
    for topk in (2, 2, 2, 20):
        patch.set_schedule(topk=topk)
        errors = {one: relative_error(case.run(), out) for one, out in expected.items()}
        assert min(errors, key=errors.get) == topk


@pytest.mark.exhaustive
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_ranks_give_the_result_of_one(place):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    variables = {"TRITON_INTERPRET": 1, "GLOO_SOCKET_IFNAME": "lo"}
    if place == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    ranks = start(
        *torchrun, "--nproc-per-node=2", "-m", "tests.support.ranks", place, cwd=REPO, **variables
    )
    assert finish(ranks).stdout.count("agrees on rank") == 4


@pytest.mark.parametrize("fused", [False, True])
def test_the_op_gets_the_stock_operands_on_their_grid(monkeypatch, fused):
    model = models.wan("cpu", **{**SMALL, "num_layers": 1})
    if fused:
        model.fuse_qkv_projections()
    inputs = models.wan_inputs(model, 2, (3, 8, 10), text_tokens=4)
    dense = mock.Mock(wraps=transformer_wan.dispatch_attention_fn)
    sparse = mock.Mock(side_effect=lambda q, k, v, **settings: v)
    monkeypatch.setattr(transformer_wan, "dispatch_attention_fn", dense)
    monkeypatch.setattr(ops, "joint_video_sparse_attn", sparse)
    models.denoise(model, inputs)
    gates = [model.blocks[0].attn1.to_v]
    with enable_sparse_attention(model, sparsity=0.5, tile_size=[2, 8, 4], gates=gates):
        models.denoise(model, inputs)
    [(operands, settings)] = sparse.call_args_list
    for ours, theirs in zip(operands, dense.call_args_list[0].args, strict=True):
        torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(settings.pop("gate"), operands[2])
    layout = {"grid": (3, 4, 5), "before": (), "after": (), "tile_size": (2, 8, 4)}
    assert settings == {"sparsity": 0.5, "topk": None, "precision": "16bit", **layout}
    assert dense.call_count == 3  # cross-attention stays as it is


def test_bad_settings_are_refused_and_change_nothing():
    model = models.wan("cpu", **SMALL)
    processors = model.attn_processors
    for settings, message in [
        ({"sparsity": 80}, "0 to 1, not 80"),
        ({"sparsity": float("nan")}, "0 to 1"),
        ({"sparsity": 0.5, "gates": [abs]}, "2 blocks, but there are 1 gates"),
        ({"sparsity": lambda step, layer: 2 * layer}, "0 to 1, not 2"),
        ({"sparsity": 0.5, "precision": "4bit"}, "precision must be"),
        ({"sparsity": 0.5, "dense_layers": [2]}, "dense layer must be between -2 and 1"),
        ({"sparsity": 0.5, "tile_size": 64}, "three positive integers"),
        ({"sparsity": 0.5, "tile_size": (3, 3, 3)}, "tile volume 27"),
    ]:
        with pytest.raises(ValueError, match=message):
            enable_sparse_attention(model, **settings)
    with pytest.raises(TypeError, match=r"WanTransformer3DModel, .*, not str"):
        enable_sparse_attention("Wan2.1", sparsity=0.5)
    with enable_sparse_attention(model, sparsity=0.5):
        with pytest.raises(ValueError, match="already has"):
            enable_sparse_attention(model, sparsity=0.8)
        with pytest.raises(ValueError, match="one CUDA device"):
            models.denoise(model, models.wan_inputs(model, 1, (1, 2, 2)))
    assert model.attn_processors == processors
    assert not (model.rope._forward_hooks or model._forward_pre_hooks)
