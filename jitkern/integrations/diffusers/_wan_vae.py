"""The patch for `AutoencoderKLWan`, below diffusers' own loops over frames, tiles and samples."""

# mypy: disable-error-code="misc"

from typing import Any

import torch
from diffusers.models.autoencoders import autoencoder_kl_wan as stock
from torch import Tensor, nn

from jitkern._builtin.wan_vae import DTYPES, WIDTHS
from jitkern._cuda.torch_state import PLAIN_TENSORS
from jitkern.integrations.diffusers._hooks import why_not_plain
from jitkern.integrations.diffusers._patch import Patch, find_modules, with_fused_classes
from jitkern.integrations.diffusers._report import is_fused
from jitkern.integrations.diffusers._wan_vae_layers import LAYERS, Video
from jitkern.ops._shared import checks

_DTYPES = [getattr(torch, name) for name in DTYPES]
_KNOWN = (
    *LAYERS,
    *(stock.WanCausalConv3d, stock.WanRMS_norm, stock.WanUpsample, stock.DupUp3D, stock.AvgDown3D),
    *(nn.Conv2d, nn.Dropout, nn.Identity, nn.ModuleList, nn.Sequential, nn.SiLU, nn.ZeroPad2d),
)


def enable_wan_vae(vae: nn.Module) -> Patch:
    """Run the encoder and the decoder on cached kernels, with channels last."""
    find_modules(vae, stock.AutoencoderKLWan, "an AutoencoderKLWan")
    return with_fused_classes(vae, _FUSED, "the VAE's kernels")


def _refuse(coder: nn.Module, x: Tensor) -> str:
    """Why the stock code must run, if so."""
    if torch.is_grad_enabled() and checks.needs_gradient(x, *coder.parameters()):
        return "it has no gradient; call it under torch.no_grad()"
    if type(x) not in PLAIN_TENSORS or not checks.on_gpu(x) or not x.numel():
        return "it takes a plain tensor on a CUDA device"
    if x.dtype not in _DTYPES:
        return "it takes bfloat16, float16 or float32"
    layers: list[Any] = list(coder.modules())[1:]
    for layer in layers:
        if isinstance(layer, nn.Dropout) and layer.training and layer.p:
            return "it has no dropout"
        is_norm = isinstance(layer, stock.WanRMS_norm)
        if is_norm and (len(layer.gamma) % 8 or len(layer.gamma) > WIDTHS[-1]):
            return f"it takes up to {WIDTHS[-1]} channels, in multiples of 8"
    return why_not_plain(_KNOWN, *layers)


def _fused(coder: nn.Module, part: str, x: Tensor, cache: list[Any] | None) -> Tensor | None:
    """A video's first frames decide for all. It takes the first place in diffusers' cache."""
    if not cache:
        is_fused(part, "it was called with no cache of frames")
    elif cache[0] is None and is_fused(part, _refuse(coder, x)):
        is_cast = torch.is_autocast_enabled("cuda")
        cache[0] = Video(torch.get_autocast_dtype("cuda") if is_cast else x.dtype)
    if cache and isinstance(cache[0], Video):
        return cache[0].next_frames(coder, x)
    return None


class FusedEncoder(stock.WanEncoder3d):
    def forward(self, x: Tensor, feat_cache: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (out := _fused(self, "encoder", x, feat_cache)) is not None:
            return out
        return stock.WanEncoder3d.forward(self, x, feat_cache, *args, **kwargs)


class FusedDecoder(stock.WanDecoder3d):
    def forward(self, x: Tensor, feat_cache: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (out := _fused(self, "decoder", x, feat_cache)) is not None:
            return out
        return stock.WanDecoder3d.forward(self, x, feat_cache, *args, **kwargs)


_FUSED: dict[type, type[nn.Module]] = {
    stock.WanEncoder3d: FusedEncoder,
    stock.WanDecoder3d: FusedDecoder,
}
