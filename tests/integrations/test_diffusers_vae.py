import copy
from collections import Counter

import pytest
import torch
from diffusers.hooks import apply_group_offloading
from diffusers.hooks.group_offloading import ModuleGroup

from jitkern.integrations.diffusers import enable_wan_vae
from jitkern.ops._shared import tally
from tests.support import models
from tests.support.devices import half
from tests.support.models import relative_error
from tests.support.video_models import sweep, wan_vae


@pytest.fixture
def bias_as_on_a_gpu(monkeypatch):
    """There, PyTorch adds it to cuDNN's rounded result. On the CPU, it rounds only the sum."""
    for kind in (torch.nn.Conv2d, torch.nn.Conv3d):

        def convolve(layer, x, weight, bias, stock=kind._conv_forward):
            return stock(layer, x, weight, None) + bias.view(-1, *[1] * (x.dim() - 2))

        monkeypatch.setattr(kind, "_conv_forward", convolve)


def inputs(vae, latent_frames=3, batch=1, latent_size=None):
    """A latent and a video. On a GPU, no side is a multiple of a kernel's tile."""
    sides = latent_size or ((1, 2) if vae.device.type == "cpu" else (7, 9))
    pixels = (vae.spatial_compression_ratio * n for n in sides)
    frames = 1 + 4 * (latent_frames - 1)
    latent, video = (
        torch.randn(batch, vae.z_dim, latent_frames, *sides),
        torch.rand(batch, 3, frames, *pixels),
    )
    return [x.bfloat16().to(vae.device, vae.dtype) for x in (latent, video)]


def decode(vae, latent, video):
    return vae.decode(latent).sample


def encode(vae, latent, video):
    return vae.encode(video).latent_dist.parameters


@pytest.mark.parametrize("run", [decode, encode])
@pytest.mark.parametrize("version", ["2.1", "2.2"])
@pytest.mark.usefixtures("bias_as_on_a_gpu")
def test_it_is_no_further_from_fp32_than_stock(device, version, run):
    for dtype in [torch.float16] + [torch.bfloat16] * (device == "cuda"):
        vae = wan_vae(device, dtype, version)
        given = inputs(vae)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = run(copy.deepcopy(vae).float(), *(x.float() for x in given))
        stock = run(vae, *given)
        with enable_wan_vae(vae):
            ours = run(vae, *given)
        assert (ours.shape, ours.dtype, ours.stride()) == (stock.shape, dtype, stock.stride())
        assert relative_error(ours, exact) <= relative_error(stock, exact)
        assert not torch.equal(ours, stock) and torch.equal(run(vae, *given), stock)


@pytest.mark.parametrize(("version", "run"), [("2.1", encode), ("2.2", decode)])
def test_in_fp32_it_differs_by_that_rounding(device, version, run):
    vae = wan_vae(device, torch.float32, version)
    given = inputs(vae, 2)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        stock = run(vae, *given)
        with enable_wan_vae(vae):
            assert 0 < relative_error(run(vae, *given), stock) < 2e-5


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("how", "run"), [("tiles", decode), ("tiles", encode), ("slices", encode), ("a batch", decode)]
)
def test_tiles_slices_and_batches(device, how, run):
    vae = wan_vae(device, half(device), "2.1")
    side = vae.spatial_compression_ratio
    if how == "tiles":
        vae.enable_tiling(3 * side, 3 * side, 2 * side, 2 * side)
        given = inputs(vae, 1 if device == "cpu" else 2, latent_size=(1, 4))
    else:
        vae.use_slicing = how == "slices"
        given = inputs(vae, 1 if device == "cpu" else 2, batch=2)
    stock = run(vae, *given)
    with enable_wan_vae(vae):
        assert 0 < relative_error(run(vae, *given), stock) < models.DECODER_TOLERANCE


def cpu_offload(vae, device):
    pytest.importorskip("accelerate").cpu_offload(vae, device)


OFFLOADS = {
    "blocks": lambda vae, device: apply_group_offloading(vae, device, num_blocks_per_group=1),
    "leaves": lambda vae, device: apply_group_offloading(vae, device, offload_type="leaf_level"),
    "accelerate": cpu_offload,
}


def spoil_offloaded_weights(monkeypatch):
    """With only a CPU, they would stay where they are."""

    def shift(group, by):
        for weight in (*(x for one in group.modules for x in one.parameters()), *group.parameters):
            weight.data = (weight.data.view(torch.int16) + by).view(weight.dtype)

    monkeypatch.setattr(ModuleGroup, "offload_", lambda group: shift(group, 999))
    monkeypatch.setattr(ModuleGroup, "onload_", lambda group: shift(group, -999))


@pytest.mark.parametrize("how", sweep(OFFLOADS, quick=["blocks"]))
def test_offloading_changes_no_bit(device, how, monkeypatch):
    if device == "cpu":
        spoil_offloaded_weights(monkeypatch)
    vae = wan_vae(device, half(device), "2.1")
    given = inputs(vae, 1)
    enable_wan_vae(vae)
    expected = decode(vae, *given)
    OFFLOADS[how](vae.cpu(), torch.device(device))
    assert torch.equal(decode(vae, *given), expected)


@pytest.mark.gpu
def test_under_autocast():
    vae = wan_vae("cuda", torch.float32, "2.1")
    given = inputs(vae)
    exact = decode(vae, *given)
    with torch.autocast("cuda", torch.bfloat16):
        stock = decode(vae, *given)
        enable_wan_vae(vae)
        ours = decode(vae, *given)
    assert ours.dtype == stock.dtype and relative_error(ours, exact) <= relative_error(stock, exact)


@pytest.mark.gpu
def test_a_patched_decoder_compiles_whole():
    vae = wan_vae("cpu", torch.bfloat16, "2.1").cuda()
    given = inputs(vae, 2)
    enable_wan_vae(vae)
    eager = decode(vae, *given)
    torch.compiler.reset()
    vae.decoder.compile(backend="eager", fullgraph=True)
    assert torch.equal(decode(vae, *given), eager)


REFUSALS = {
    "no gradient": lambda vae: torch.set_grad_enabled(True),
    "bfloat16, float16 or float32": lambda vae: vae.double(),
    "has a hook": lambda vae: vae.decoder.norm_out.register_forward_hook(lambda *args: -args[2]),
    "a layer is a": lambda vae: setattr(vae.decoder, "nonlinearity", torch.nn.ReLU()),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_what_it_cannot_run_is_left_to_stock_with_the_reason(device, reason):
    vae = wan_vae(device, torch.float32, "2.1")
    REFUSALS[reason](vae)
    stock = decode(vae, *(given := inputs(vae, 2)))
    with enable_wan_vae(vae), tally.counting(Counter()) as counts:
        assert torch.equal(decode(vae, *given), stock)
    [(part, implementation, [(_, why)])] = counts
    assert (part, implementation) == ("decoder", "diffusers") and reason in why


def test_another_model_or_a_second_call_is_refused():
    with pytest.raises(TypeError, match="expected an AutoencoderKLWan, not Linear"):
        enable_wan_vae(torch.nn.Linear(1, 1))
    vae = wan_vae("cpu", torch.float32, "2.1")
    with enable_wan_vae(vae), pytest.raises(ValueError, match="already has"):
        enable_wan_vae(vae)
