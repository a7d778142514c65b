"""diffusers' LTX-2 decoder with seeded random weights, against itself as it ships.

The GPU runs the released architecture. The CPU runs the same classes with fewer, narrower blocks.
"""

import copy
from contextlib import ExitStack

import pytest
import torch

from jitkern.integrations.diffusers import enable_ltx2_attention, enable_ltx2_fusions
from jitkern.ops._shared import checks
from tests.support import models
from tests.support.ltx2 import assert_same, every_fusion_applied, normal, stock
from tests.support.processes import python

SMALL = {
    "decoder_stage_channels": (512, 256, 256, 256, 256),
    "decoder_upsample_channel_reductions": (2, 1, 1, 1),
    "decoder_stage_depths": (1, 1, 1, 1, 2),
    "decoder_stage_kernels": ((1, 1, 3), (1, 1, 3), (1, 1, 3), (3, 1, 3)),
    "decoder_stage5_kernel": (3, 3, 5),
    "decoder_upsample_strides": ((1, 1, 1), (1, 1, 1), (2, 1, 1), (1, 3, 2)),
    "temporal_compression_ratio": 2,
}


@pytest.fixture
def model(device):
    with models.stock_attention_in_slices():
        yield models.decoder(device, **(SMALL if device == "cpu" else {}))


@pytest.fixture
def latent(model, device):
    return normal(1, 128, *((2, 1, 3) if device == "cpu" else (3, 7, 7)), device=device)


def test_the_fusions_alone_change_no_bit(model, latent, warned):
    assert all(weight.any() for weight in model.parameters())
    expected = models.decode(model, latent)
    with enable_ltx2_fusions(model), every_fusion_applied(compare=True) as calls:
        actual = models.decode(model, latent)
    assert expected.isfinite().all()
    assert_same(actual, expected, "the decoded video")
    depths = model.config.decoder_stage_depths
    last = depths[-1]
    assert calls == {"qk": sum(depths), "swiglu": sum(depths), "norm": 2 * last, "add3": last}
    assert warned() == []


@pytest.mark.exhaustive
def test_the_fusions_stay_on_offloaded_layers(device):
    model = models.decoder(device, **SMALL | {"decoder_stage_depths": (1, 1, 1, 1, 1)})
    block, x = model.decoder.diff_blocks[0], normal(1, 3, 3, 5, 256, device=device)
    inputs = x, normal(*x.shape[:4], block.context_proj.in_features, device=device)
    inputs += (tuple(normal(len(block.scale_shift_table), 1, 1, 1, 1, 256, device=device)),)
    block.attn.set_processor(lambda attn, x, mask: sum(attn.project_qkv(x)).flatten(-2))
    expected = block(*inputs)
    pytest.importorskip("accelerate").cpu_offload(block, x.device)
    with enable_ltx2_fusions(block), every_fusion_applied() as calls:
        assert_same(block(*inputs), expected)
    assert calls == {"qk": 1, "swiglu": 1, "norm": 2, "add3": 1}


def test_our_attention_stays_within_the_tolerance(model, latent):
    """Layer by layer too, since a window that is slightly wrong hardly shows in the video."""
    layer_errors = []

    def compare(layer, inputs, expected):
        with enable_ltx2_attention(layer):
            layer_errors.append(models.relative_error(layer.forward(inputs[0]), expected))

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, stock.LTX2VideoVaeNeighborhoodAttention):
                hooks.enter_context(layer.register_forward_hook(compare))
        expected = models.decode(model, latent)
    without_stock = models.stock_attention_through(make_mask=None, attend=None)
    with without_stock, enable_ltx2_attention(model), enable_ltx2_fusions(model):
        error = models.relative_error(models.decode(model, latent), expected)
    print(f"relative error {error:.4f}; by layer", *(f"{x:.4f}" for x in layer_errors))
    assert all(x < models.LAYER_TOLERANCE for x in layer_errors)
    assert len(layer_errors) == sum(model.config.decoder_stage_depths)
    assert error < models.DECODER_TOLERANCE


@pytest.fixture
def block():
    """A block of the last stage, and a function that runs it or another on fixed inputs."""
    block = models.decoder("cpu", **SMALL).decoder.diff_blocks[0]
    x, context = normal(2, 2, 3, 3, 5, 256, device="cpu")
    modulation = tuple(normal(7, 2, 1, 1, 1, 256, device="cpu"))
    with models.stock_attention_in_slices():
        yield block, lambda block=block: block(x, context, modulation)


def test_where_no_fusion_applies_the_eager_code_runs(block):
    block, run = block
    expected = run()
    with enable_ltx2_fusions(block):
        assert_same(run(), expected)
        with torch.enable_grad():
            run().sum().backward()
    assert all(weight.grad is not None for weight in block.parameters())


def test_hooked_layers_are_still_called(interpreted, block):
    block, run = block
    for layer in (block.norm2, block.attn.norm_k, block.mlp.w_up):
        layer.register_forward_hook(lambda layer, inputs, out: 2 * out)
    expected = run()
    with enable_ltx2_fusions(block), every_fusion_applied() as calls:
        assert_same(run(), expected)
    assert not calls


def test_a_copy_runs_the_fusions_on_its_own_weights(interpreted, block):
    block, run = block
    expected = run()
    with enable_ltx2_fusions(block):
        duplicate = copy.deepcopy(block)
    block.mlp.w_down.weight.zero_()
    with every_fusion_applied() as calls:
        assert_same(run(duplicate), expected)
    assert calls.total() == 5


def test_a_patched_block_compiles_to_one_graph(block, monkeypatch):
    block, run = block
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return lambda *inputs: inputs[:1]

    monkeypatch.setattr(checks, "on_gpu", lambda tensor: True)
    with enable_ltx2_attention(block), enable_ltx2_fusions(block):
        run(torch.compile(block, backend=keep, fullgraph=True))
    [code] = graphs
    assert "jitkern.neighborhood_attention_3d" in code
    assert "ltx2_norm_rope" in code and "ltx2_mlp" in code, "compiled, these two are far slower"


def test_the_compiled_fusions_change_no_bit(interpreted, block):
    block, _ = block
    x = normal(1, 2, 2, 3, 256, device="cpu")

    def run():
        return *block.attn.project_qkv(x), block.mlp(x)

    expected = run()
    with enable_ltx2_fusions(block), every_fusion_applied() as calls:
        actual = torch.compile(run, backend="aot_eager", fullgraph=True)()
    assert all(map(torch.equal, actual, expected))
    assert calls == {"qk": 1, "swiglu": 1}


def test_patches_come_off_in_any_order_and_go_on_once():
    with torch.device("meta"):
        model = models.LTX2VideoDiffusionDecoderModel()

    def state():
        return [type(module) for module in model.modules()], model.attn_processors

    before, names = state(), list(model.state_dict())
    patches = [enable(model) for enable in (enable_ltx2_attention, enable_ltx2_fusions)]
    assert not set(before[1].values()) & set(model.attn_processors.values())
    assert list(model.state_dict()) == names
    for enable in (enable_ltx2_attention, enable_ltx2_fusions):
        with pytest.raises(ValueError, match="already has"):
            enable(model)
        with pytest.raises(TypeError, match="LTX2VideoDiffusionDecoderModel, not Linear"):
            enable(torch.nn.Linear(1, 1))
    for patch in 2 * patches:
        patch.remove()
    assert state() == before


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_stand_ins_for_stock_attention_agree_with_it():
    grid, window = (5, 9, 31), (3, 5, 7)
    layer, x = stock.LTX2VideoVaeNeighborhoodAttention(64, window), torch.randn(1, *grid, 64)
    theirs, ours = layer.build_block_mask(x), models.flex_block_mask(*grid, window, x.device)
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    expected = layer(x, theirs)
    with models.stock_attention_in_slices():
        torch.testing.assert_close(layer(x), expected)


def test_without_diffusers_the_error_names_the_extra():
    code = """
        import sys
        sys.modules["diffusers"] = None
        try:
            import jitkern.integrations.diffusers
        except ImportError as error:
            print(error)
    """
    assert "diffusers extra" in python(code).stdout
