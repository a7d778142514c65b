import copy
import pickle

import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn

from jitkern import Variant
from jitkern.integrations.diffusers import enable_attention, enable_sparse_attention, remove_patches
from jitkern.ops._attention import attention as op
from tests.ops import conftest
from tests.support import dense_models, models, video_models
from tests.support.attention import at_any_length, reference
from tests.support.block_sparse import assert_accurate
from tests.support.devices import half
from tests.support.devices import hopper as our_kernels

device = conftest.device  # which can emulate Hopper
emulated = pytest.mark.parametrize("device", ["emulator"], indirect=True)


def small(name, device):
    tokens = (1, 5, 6) if device == "cpu" else (1, 31, 40)
    make = dense_models.CASES[name]
    return make(device, tokens, text=12, narrow=device == "cpu", num_layers=1)


@pytest.fixture
def launched(monkeypatch, device):
    """The sources of the attention kernels that were launched, and "torch" for its calls."""
    names, bind, in_torch = [], Variant.bind, op.attend_in_torch

    def noting(variant, *args):
        bound, source = bind(variant, *args), variant.kernel.source
        return lambda bases: (source.suffix == ".cu" and names.append(source.name), bound(bases))

    at_any_length(monkeypatch)
    monkeypatch.setattr(Variant, "bind", noting)
    monkeypatch.setattr(op, "attend_in_torch", lambda *x: names.append("torch") or in_torch(*x))
    return names


@our_kernels
@pytest.mark.parametrize("name", dense_models.CASES)
def test_every_attention_of_a_model_is_ours_until_it_is_removed(device, launched, name):
    case = small(name, device)
    stock, layers = case.run(), len(case.model.attn_processors)
    # HunyuanVideo's refiners of the prompt have a mask that differs from query to query.
    refiners = case.model.config.get("num_refiner_layers", 0)
    with enable_attention(case.model):
        assert models.relative_error(case.run(), stock) < models.WAN_TOLERANCE
    assert launched == ["torch"] * refiners + ["attention_sm90.cu"] * (layers - refiners)
    launched.clear()
    assert torch.equal(case.run(), stock) and not launched


@pytest.mark.gpu(arch=90)
@pytest.mark.parametrize("device", ["best"], indirect=True)
@pytest.mark.parametrize("name", ["flux", "cogvideox"])
def test_a_model_in_8_bits(device, launched, name):
    case = small(name, device)
    stock = case.run()
    with enable_attention(case.model, precision="8-bit"):
        assert models.relative_error(case.run(), stock) < models.WAN_TOLERANCE
    assert set(launched) == {"attention_8bit_sm90.cu"}


@our_kernels
@pytest.mark.parametrize(("name", "precision"), [("jitkern", "16bit"), ("jitkern_8bit", "8bit")])
def test_the_back_ends_by_name_and_a_mask_of_two_axes(device, launched, name, precision):
    q, k, v = torch.randn(3, 2, 40, 2, 64, device=device).to(half(device))
    mask = torch.rand(2, 40, device=device) < 0.7
    with attention_backend(name):
        out = dispatch_attention_fn(q, k, v, mask)
    expected = reference(*(x.transpose(1, 2) for x in (q, k, v)), mask[:, None, None])[0]
    assert_accurate(out, expected.transpose(1, 2), precision)
    assert out.is_contiguous() and ["8bit" in x for x in launched] == [precision == "8bit"]


@emulated
def test_set_attention_backend_outlasts_the_patch(device, launched):
    case = small("flux", device)
    with enable_attention(case.model, precision="8bit"):
        case.model.set_attention_backend("JITKERN")
    case.run()
    assert launched == ["attention_sm90.cu"] * 3


@our_kernels
@pytest.mark.parametrize("name", ["flux", "cogvideox"])
def test_a_patched_model_compiles_whole(device, launched, name):
    case = small(name, device)
    enable_attention(case.model)
    eager, count = case.run(), len(launched)
    torch.compiler.reset()
    compiled = torch.compile(case.model, backend="aot_eager", fullgraph=True)
    assert (
        models.relative_error(case._replace(model=compiled).run(), eager) < models.LAYER_TOLERANCE
    )
    assert len(launched) == 2 * count > 0


@emulated
@pytest.mark.parametrize("name", ["flux", "cogvideox"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_a_patch_of_its_own(device, launched, name, clone):
    case = small(name, device)
    with enable_attention(case.model):
        twin = case._replace(model=clone(case.model))
    twin.run()
    assert launched
    launched.clear()
    remove_patches(twin.model)
    assert torch.equal(twin.run(), case.run()) and not launched


@pytest.mark.parametrize("name", ["flux", "cogvideox"])
@torch.enable_grad()
def test_a_patched_model_trains_as_the_stock_one(name):
    case = small(name, "cpu")
    stock = case.gradients()
    with enable_attention(case.model, precision="8bit"):
        assert torch.equal(case.gradients(), stock)


@emulated
def test_the_sparse_patchs_dense_layers_are_ours(device, launched):
    case = video_models.wan(device)
    with enable_sparse_attention(case.model, topk=1, dense_steps=1):
        case.run()
    assert launched == ["attention_sm90.cu"] * 2


def test_what_has_no_attention_is_an_error():
    with pytest.raises(TypeError, match="expected a model with attention processors, not Linear"):
        enable_attention(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match='must be "16bit" or "8bit"'):
        enable_attention(small("flux", "cpu").model, precision="fp8")
