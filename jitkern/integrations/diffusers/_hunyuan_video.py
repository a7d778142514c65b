"""Sparse attention for HunyuanVideo 1.5, whose sequence is the video and then its padded prompt."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import HunyuanVideo15Transformer3DModel
from diffusers.models.embeddings import apply_rotary_emb
from torch import Tensor

from jitkern.integrations.diffusers._adapter import Adapter, grid_of
from jitkern.integrations.diffusers._attention import SparseProcessor, Tokens


class HunyuanVideoProcessor(SparseProcessor):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor,
        image_rotary_emb: Sequence[Tensor],
    ) -> tuple[Tensor, Tensor]:
        if self._parallel_config is not None:
            raise ValueError("diffusers has no context parallelism for HunyuanVideo 1.5")
        (*tables, grid), inputs = image_rotary_emb, (hidden_states, encoder_hidden_states)
        layers = (
            (attn.to_q, attn.to_k, attn.to_v),
            (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj),
        )
        video, text = (
            [to(x).unflatten(2, (attn.heads, -1)) for to in three]
            for x, three in zip(inputs, layers, strict=True)
        )
        for i, norms in enumerate(
            [(attn.norm_q, attn.norm_added_q), (attn.norm_k, attn.norm_added_k)]
        ):
            video[i] = apply_rotary_emb(norms[0](video[i]), tables, sequence_dim=1)
            text[i] = text[i] if norms[1] is None else norms[1](text[i])
        qkv = [torch.cat(pair, dim=1) for pair in zip(video, text, strict=True)]
        # The model puts each prompt's real tokens ahead of its padding.
        tokens = Tokens(grid, text_lengths=attention_mask.sum(1))
        out, split = self.attend(attn, inputs, qkv, tokens), hidden_states.shape[1]
        return attn.to_out[1](attn.to_out[0](out[:, :split])), attn.to_add_out(out[:, split:])


class HunyuanVideo(Adapter):
    models, processor = (HunyuanVideo15Transformer3DModel,), HunyuanVideoProcessor
    masks_every_pair = True

    def layout(self, rope: Any, rope_input: Tensor) -> tuple[Tensor, ...]:
        return (grid_of(rope_input, (rope.patch_size_t, rope.patch_size, rope.patch_size)),)
