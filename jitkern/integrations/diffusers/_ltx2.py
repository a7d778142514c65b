"""Neighbourhood attention and the exact fusions for `LTX2VideoDiffusionDecoderModel`."""

# mypy: disable-error-code="misc"

from typing import Any

from diffusers.models.autoencoders.ltx2_diffusion_decoder import (
    LTX2VideoVaeDiffusionNABlock,
    LTX2VideoVaeNeighborhoodAttention,
    LTX2VideoVaeRotaryPosEmbed3D,
    LTX2VideoVaeSwiGLU,
)
from torch import Tensor, nn

from jitkern.integrations.diffusers._patch import Patch, find_modules, refuse_twice
from jitkern.ops import ltx2, neighborhood_attention_3d

_MODEL = "an LTX2VideoDiffusionDecoderModel"


def enable_ltx2_attention(model: nn.Module) -> Patch:
    """Run the attention of every stage through `neighborhood_attention_3d`."""
    layers = find_modules(model, LTX2VideoVaeNeighborhoodAttention, _MODEL)
    ours = any(isinstance(layer.processor, NeighborhoodProcessor) for layer in layers)
    refuse_twice(ours, "jitkern's attention")
    patch = Patch()
    for layer in layers:
        patch._set_processor(layer, NeighborhoodProcessor())
    return patch


def enable_ltx2_fusions(model: nn.Module) -> Patch:
    """Use the fusions of `jitkern.ops.ltx2` wherever they apply. No output bit changes."""
    find_modules(model, LTX2VideoVaeNeighborhoodAttention, _MODEL)
    refuse_twice(any(type(module) in _FUSED.values() for module in model.modules()), "the fusions")
    patch = Patch()
    for module in model.modules():
        if type(module) in _FUSED:
            patch._set_class(module, _FUSED[type(module)])
    return patch


class NeighborhoodProcessor:
    def __call__(self, attn: Any, hidden_states: Tensor, block_mask: object = None) -> Any:
        query, key, value = attn.project_qkv(hidden_states)
        # Autocast may leave the normed two in fp32. The query is already scaled.
        query, key = query.to(value.dtype), key.to(value.dtype)
        attended = neighborhood_attention_3d(query, key, value, attn.kernel_size, scale=1.0)
        return attn.to_out[0](attended.flatten(-2))


def _is_bare(kind: type[nn.Module], *modules: nn.Module) -> bool:
    """Whether a fusion may stand in for these: no adapter, quantiser or hook is on them."""
    return all(
        type(module) is kind
        and getattr(module, "bias", None) is None
        and "forward" not in vars(module)
        and not (module._forward_hooks or module._forward_pre_hooks)
        for module in modules
    )


# These name their base rather than use `super()`: a hook may still hold one of their methods after
# the module has gone back to its own class.


class FusedAttention(LTX2VideoVaeNeighborhoodAttention):
    def project_qkv(self, hidden_states: Tensor) -> Any:
        norm_q, norm_k, rope = self.norm_q, self.norm_k, self.rope
        bare = _is_bare(nn.RMSNorm, norm_q, norm_k) and _is_bare(LTX2VideoVaeRotaryPosEmbed3D, rope)
        if not (bare and norm_q.eps == norm_k.eps):
            return LTX2VideoVaeNeighborhoodAttention.project_qkv(self, hidden_states)
        query, key = (
            project(hidden_states).unflatten(-1, (self.heads, -1))
            for project in (self.to_q, self.to_k)
        )
        settings = norm_q.eps, self.scale, rope.rope_dim_split, rope.base
        query, key = ltx2.try_qk_rms_norm_scale_rope_3d_exact(
            query, key, norm_q.weight, norm_k.weight, *settings
        ) or (rope(norm_q(query) * self.scale), rope(norm_k(key)))
        # Last, so that it can take the memory of the unrotated two.
        return query, key, self.to_v(hidden_states).unflatten(-1, (self.heads, -1))


class FusedSwiGLU(LTX2VideoVaeSwiGLU):
    def forward(self, hidden_states: Tensor) -> Any:
        layers = self.w_gate, self.w_up, self.w_down
        if _is_bare(nn.Linear, *layers):
            out = ltx2.try_swiglu_tiled_exact(hidden_states, *(layer.weight for layer in layers))
            if out is not None:
                return out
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
        if not _is_bare(nn.RMSNorm, self.norm1, self.norm2):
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
    out = ltx2.try_residual_rms_norm_modulate_exact(x, a, b, norm.weight, scale, shift, norm.eps)
    if out is not None:
        return out
    terms[:] = [sum(terms[1:], terms[0])]
    return norm(terms[0]) * (1 + scale) + shift


_FUSED: dict[type, type[nn.Module]] = {
    LTX2VideoVaeNeighborhoodAttention: FusedAttention,
    LTX2VideoVaeSwiGLU: FusedSwiGLU,
    LTX2VideoVaeDiffusionNABlock: FusedDiffusionBlock,
}
