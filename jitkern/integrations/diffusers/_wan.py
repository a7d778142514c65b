"""Sparse self-attention for Wan and Wan VACE."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from diffusers import WanTransformer3DModel, WanVACETransformer3DModel
from torch import Tensor, nn

from jitkern._builtin.common import DIMS
from jitkern.integrations.diffusers._adapter import Adapter, grid_of, project
from jitkern.integrations.diffusers._attention import SparseProcessor, Tokens
from jitkern.integrations.diffusers._hooks import weights_of, why_not_plain
from jitkern.integrations.diffusers._report import is_fused
from jitkern.ops._wan import fusions


def rotated_qkv(attn: Any, x: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Q, K and V as BSHD. The first two are normed and turned, in one kernel if the patch is on."""
    qkv, norms, dim = project(attn, x), (attn.norm_q, attn.norm_k), cos.shape[-1]
    refusal = why_not_plain(nn.RMSNorm, *norms) if dim in DIMS else "it takes heads of 64 or 128"
    is_patched = getattr(attn, "is_fused", False)
    for i, norm in enumerate(norms):
        if is_patched and is_fused("QK norm and RoPE", fusions.refuse(qkv[i]) or refusal):
            tables = cos.float().reshape(-1, dim), sin.float().reshape(-1, dim)
            weight = weights_of(norm, "weight")[0].to(qkv[i].dtype)
            qkv[i] = fusions.norm_rope(qkv[i], weight, *tables, norm.eps)
        else:
            qkv[i] = _rotate(norm(qkv[i]).unflatten(-1, (-1, dim)), cos, sin).to(qkv[2].dtype)
    return [one.reshape(*x.shape[:2], -1, dim) for one in qkv]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE as one complex product: three passes over memory rather than eight."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    turns = torch.complex(cos[..., ::2].float(), sin[..., ::2].float())
    return torch.view_as_real(pairs * turns).flatten(-2)


class WanProcessor(SparseProcessor):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None,
        attention_mask: Tensor | None,
        rotary_emb: Sequence[Tensor],
    ) -> Any:
        if encoder_hidden_states is not None or attention_mask is not None:
            raise ValueError("sparse attention takes neither encoder states nor a mask")
        cos, sin, grid = rotary_emb
        qkv = rotated_qkv(attn, hidden_states, cos, sin)
        out = self.attend(attn, [hidden_states], qkv, Tokens(grid))
        return attn.to_out[1](attn.to_out[0](out))


class Wan(Adapter):
    models, processor = (WanTransformer3DModel, WanVACETransformer3DModel), WanProcessor
    is_trained_on_tokens = True

    def attentions(self, model: Any) -> Iterator[tuple[str, int, Any]]:
        for layer, block in enumerate(model.blocks):
            yield f"blocks.{layer}", layer, block.attn1
        # A control block counts as the layer that it feeds.
        for i, layer in enumerate(sorted(model.config.get("vace_layers", ()))):
            yield f"vace_blocks.{i}", layer, model.vace_blocks[i].attn1

    def layout(self, rope: Any, rope_input: Tensor) -> tuple[Tensor, ...]:
        return (grid_of(rope_input, rope.patch_size),)
