"""diffusers' models with seeded random weights, and ways to run the stock LTX-2 attention.

As it ships, that attention holds a score for every pair of tokens, which fits in memory only for
toy sizes. The replacements here keep its processor and its rule for the mask.
"""

import functools
import itertools
from contextlib import contextmanager
from unittest import mock

import diffusers
import torch
import torch.nn.functional as F
from diffusers import LTX2VideoDiffusionDecoderModel, WanTransformer3DModel
from diffusers.models.autoencoders import ltx2_diffusion_decoder as stock
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex

# Relative L2 errors. Once any rounding differs, the later ones do too, so they grow with depth.
LAYER_TOLERANCE, WAN_TOLERANCE, DECODER_TOLERANCE = 0.01, 0.02, 0.04

WAN_1_3B = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
WAN_5B = {"num_attention_heads": 24, "ffn_dim": 14336, "num_layers": 30}
WAN_5B |= {"in_channels": 48, "out_channels": 48}
WAN_2_2_VAE = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True}
WAN_2_2_VAE |= {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}

_QUERIES_AT_ONCE = 4096
_FLEX_BLOCK = 128


def _randomised(kind, config, device):
    """In the dtypes that loading in bf16 gives, with no weight left at zero."""
    torch.manual_seed(0)
    with torch.device(device):
        model = kind(**config).eval()
    for name, weight in model.named_parameters():
        if "norm" in name or "table" in name:
            weight.data += 0.2 * torch.randn_like(weight)
        elif weight.dim() > 1:
            weight.data.normal_(std=weight[0].numel() ** -0.5)
        if not set(name.split(".")) & set(model._keep_in_fp32_modules or ()):
            weight.data = weight.data.bfloat16()
    return model


def decoder(device, **config):
    return _randomised(LTX2VideoDiffusionDecoderModel, config, device)


def wan(device, **config):
    return _randomised(WanTransformer3DModel, config, device)


def wan_vae(device, dtype, **config):
    """Its weights are bf16 values in any dtype, and most of a decoded video escapes the clamp."""
    torch.manual_seed(0)
    with torch.device(device):
        model = diffusers.AutoencoderKLWan(**config).eval()
    for name, weight in model.named_parameters():
        if name.endswith("gamma"):
            weight.data += 0.2 * torch.randn_like(weight)
        elif weight.dim() > 1:
            weight.data.normal_(std=weight[0].numel() ** -0.5)
        weight.data = weight.data.bfloat16().to(dtype)
    return model


def transformer(name, device, **config):
    return _randomised(getattr(diffusers, name), config, device)


@torch.no_grad()
def decode(model, latent):
    return model.decode(latent, generator=torch.Generator(latent.device).manual_seed(1)).sample


def wan_inputs(model, batch, latent_grid, text_tokens=512):
    like = {"dtype": torch.bfloat16, "device": model.device}
    return {
        "hidden_states": torch.randn(batch, model.config.in_channels, *latent_grid, **like),
        "timestep": torch.full((batch,), 500, device=model.device),
        "encoder_hidden_states": torch.randn(batch, text_tokens, model.config.text_dim, **like),
    }


@torch.no_grad()
def denoise(model, inputs):
    return model(**inputs).sample


def relative_error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


_stock_block_mask = stock._neighborhood_block_mask


def mask_rule(frames, height, width, window):
    """The stock function of (batch, head, query, key) that says whether a query sees a key."""
    with mock.patch.object(flex, "create_block_mask", lambda rule, **sizes: rule):
        return _stock_block_mask(frames, height, width, window, None)


@contextmanager
def stock_attention_through(make_mask, attend):
    """`attend(q, k, v, mask, scale)` takes and gives `[B, heads, tokens, D]`."""

    def dispatch(query, key, value, attn_mask, scale, **backend):
        inputs = (x.transpose(1, 2) for x in (query, key, value))
        return attend(*inputs, attn_mask, scale).transpose(1, 2)

    with mock.patch.multiple(
        stock, _neighborhood_block_mask=make_mask, dispatch_attention_fn=dispatch
    ):
        yield


def stock_attention_in_slices():
    """Dense attention under the stock mask, a few thousand queries at a time."""

    def make_mask(frames, height, width, window, device):
        rule = mask_rule(frames, height, width, window)
        tokens = torch.arange(frames * height * width, device=device)
        return [rule(0, 0, part[:, None], tokens) for part in tokens.split(_QUERIES_AT_ONCE)]

    @sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])  # cuDNN plans each shape anew
    def attend(q, k, v, masks, scale):
        parts = zip(q.split(_QUERIES_AT_ONCE, dim=2), masks, strict=True)
        attention = functools.partial(F.scaled_dot_product_attention, scale=scale)
        return torch.cat([attention(queries, k, v, mask) for queries, mask in parts], dim=2)

    return stock_attention_through(make_mask, attend)


@functools.cache
def flex_block_mask(frames, height, width, window, device):
    """The stock `BlockMask`, from the two ends of each line of each window."""
    grid, count = (frames, height, width), frames * height * width
    tokens = torch.arange(count, device=device)
    places = zip(torch.unravel_index(tokens, grid), grid, window, strict=True)
    t, h, w = ((place - side // 2).clamp(0, length - side) for place, length, side in places)
    corners, query_blocks = (t * height + h) * width + w, tokens // _FLEX_BLOCK
    seen = torch.zeros([-(-count // _FLEX_BLOCK)] * 2, dtype=torch.int32, device=device)
    for dt, dh, dw in itertools.product(range(window[0]), range(window[1]), (0, window[2] - 1)):
        seen[query_blocks, (corners + (dt * height + dh) * width + dw) // _FLEX_BLOCK] = 1
    lists = seen.sum(dim=1), seen.argsort(dim=1, descending=True, stable=True)
    return flex.BlockMask.from_kv_blocks(
        *(x.int()[None, None] for x in lists),
        BLOCK_SIZE=_FLEX_BLOCK,
        mask_mod=mask_rule(frames, height, width, window),
        seq_lengths=(count, count),
    )


def stock_attention_compiled():
    """FlexAttention under `torch.compile`, with masks that are built once and kept."""
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    return stock_attention_through(
        flex_block_mask, lambda q, k, v, mask, scale: compiled(q, k, v, None, mask, scale)
    )
