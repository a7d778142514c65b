"""Neighbourhood attention and the exact fusions for `LTX2VideoDiffusionDecoderModel`."""

# mypy: disable-error-code="misc"

from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.ltx2_diffusion_decoder import (
    LTX2VideoVaeDiffusionNABlock,
    LTX2VideoVaeNeighborhoodAttention,
    LTX2VideoVaeRotaryPosEmbed3D,
    LTX2VideoVaeSwiGLU,
)
from torch import Tensor, nn

from jitkern.integrations.diffusers._custom_op import op_if_compiled
from jitkern.integrations.diffusers._hooks import weights_of, why_not_plain
from jitkern.integrations.diffusers._patch import Patch, find_modules, with_fused_classes
from jitkern.integrations.diffusers._report import is_fused
from jitkern.ops import ltx2, neighborhood_attention_3d
from jitkern.ops._shared.registration import like_first

_MODEL = "an LTX2VideoDiffusionDecoderModel"


def enable_ltx2_attention(model: nn.Module) -> Patch:
    """Run the attention of every stage through `neighborhood_attention_3d`."""
    layers = find_modules(model, LTX2VideoVaeNeighborhoodAttention, _MODEL)
    patch = Patch(model, "jitkern's attention")
    for layer in layers:
        patch._set_processor(layer, NeighborhoodProcessor())
    return patch


def enable_ltx2_fusions(model: nn.Module) -> Patch:
    """Use the fusions of `jitkern.ops.ltx2` wherever they apply. No output bit changes."""
    find_modules(model, LTX2VideoVaeNeighborhoodAttention, _MODEL)
    return with_fused_classes(model, _FUSED)


class NeighborhoodProcessor:
    _attention_backend: Any = None  # kept for the processor that comes back

    def __call__(self, attn: Any, hidden_states: Tensor, block_mask: object = None) -> Any:
        query, key, value = attn.project_qkv(hidden_states)
        # Autocast may leave the normed two in fp32. The query is already scaled.
        query, key = query.to(value.dtype), key.to(value.dtype)
        attended = neighborhood_attention_3d(query, key, value, attn.kernel_size, scale=1.0)
        return attn.to_out[0](attended.flatten(-2))


def _two_like(query: Tensor, key: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return like_first(query), like_first(key)


# The code that torch.compile would make of these two is several times slower than the fusions.


@op_if_compiled("jitkern_diffusers::ltx2_norm_rope", _two_like)
def _norm_rope(
    query: Tensor,
    key: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    eps: float,
    scale: float,
    split: list[int],
    base: float,
) -> tuple[Tensor, Tensor]:
    tensors, settings = (query, key, query_weight, key_weight), (eps, scale, tuple(split), base)
    if fused := ltx2.try_qk_rms_norm_scale_rope_3d_exact(*tensors, *settings):
        return fused
    rope, size = LTX2VideoVaeRotaryPosEmbed3D(query.shape[-1], base), query.shape[-1:]
    rope.rope_dim_split = tuple(split)
    query = F.rms_norm(query, size, query_weight, eps) * scale
    return rope(query), rope(F.rms_norm(key, size, key_weight, eps))


@op_if_compiled("jitkern_diffusers::ltx2_mlp", like_first)
def _mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    if (out := ltx2.try_swiglu_tiled_exact(x, gate, up, down)) is not None:
        return out
    w_gate, w_up, w_down = (partial(F.linear, weight=weight) for weight in (gate, up, down))
    layers = SimpleNamespace(w_gate=w_gate, w_up=w_up, w_down=w_down)
    return cast(Tensor, LTX2VideoVaeSwiGLU.forward(layers, x))


def _why_not_hidden() -> str:
    """These ops have no gradient, and their dtypes cannot follow autocast."""
    if torch.is_grad_enabled():
        return "grad mode is on"
    return "autocast is on" if torch.is_autocast_enabled("cuda") else ""


# These name their base rather than use `super()`: a hook may still hold one of their methods after
# the module has gone back to its own class.


class FusedAttention(LTX2VideoVaeNeighborhoodAttention):
    def project_qkv(self, hidden_states: Tensor) -> Any:
        norm_q, norm_k, rope = self.norm_q, self.norm_k, self.rope
        refusal = why_not_plain(nn.RMSNorm, norm_q, norm_k) or _why_not_hidden()
        refusal = refusal or why_not_plain(LTX2VideoVaeRotaryPosEmbed3D, rope)
        refusal = refusal or ("" if norm_q.eps == norm_k.eps else "its norms differ in eps")
        if not is_fused("QK norm and RoPE", refusal):
            return LTX2VideoVaeNeighborhoodAttention.project_qkv(self, hidden_states)
        query, key = (
            project(hidden_states).unflatten(-1, (self.heads, -1))
            for project in (self.to_q, self.to_k)
        )
        settings = norm_q.eps, self.scale, rope.rope_dim_split, rope.base
        weights = *weights_of(norm_q, "weight"), *weights_of(norm_k, "weight")
        query, key = _norm_rope(query, key, *weights, *settings)
        # Last, so that it can take the memory of the unrotated two.
        return query, key, self.to_v(hidden_states).unflatten(-1, (self.heads, -1))


class FusedSwiGLU(LTX2VideoVaeSwiGLU):
    def forward(self, hidden_states: Tensor) -> Any:
        layers = self.w_gate, self.w_up, self.w_down
        refusal = _why_not_hidden() or why_not_plain(nn.Linear, *layers)
        refusal = refusal or ("" if all(x.bias is None for x in layers) else "it has a bias")
        if is_fused("SwiGLU", refusal):
            return _mlp(hidden_states, *(weights_of(layer, "weight")[0] for layer in layers))
        return LTX2VideoVaeSwiGLU.forward(self, hidden_states)


class FusedDiffusionBlock(LTX2VideoVaeDiffusionNABlock):
    """A fused block. Each fusion adds up the residuals again, so their sum is never stored."""

    def forward(
        self,
        hidden_states: Tensor,
        latent_context: Tensor,
        modulation: tuple[Tensor, ...],
        block_mask: object = None,
    ) -> Any:
        if not is_fused("norms and residuals", why_not_plain(nn.RMSNorm, self.norm1, self.norm2)):
            return LTX2VideoVaeDiffusionNABlock.forward(
                self, hidden_states, latent_context, modulation, block_mask
            )
        rows = [
            shared + own for shared, own in zip(modulation, self.scale_shift_table, strict=True)
        ]
        terms = [hidden_states, self.context_proj(latent_context)]
        terms.append(self.attn(_modulated(terms, self.norm1, *rows[0:2]), block_mask))
        terms.append(self.mlp(_modulated(terms, self.norm2, *rows[3:5])))
        total = ltx2.try_residual_add3_exact(*terms) if len(terms) == 4 else None
        return sum(terms[1:], terms[0]) if total is None else total


def _modulated(terms: list[Tensor], norm: Any, scale: Tensor, shift: Tensor) -> Any:
    """The sum of `terms`, normed and modulated. Eager code leaves that sum in their place."""
    x, a, b = terms[0], terms[1], terms[2] if len(terms) == 3 else None
    (weight,) = weights_of(norm, "weight")
    out = ltx2.try_residual_rms_norm_modulate_exact(x, a, b, weight, scale, shift, norm.eps)
    if out is not None:
        return out
    terms[:] = [sum(terms[1:], terms[0])]
    return norm(terms[0]) * (1 + scale) + shift


_FUSED: dict[type, type[nn.Module]] = {
    LTX2VideoVaeNeighborhoodAttention: FusedAttention,
    LTX2VideoVaeSwiGLU: FusedSwiGLU,
    LTX2VideoVaeDiffusionNABlock: FusedDiffusionBlock,
}
