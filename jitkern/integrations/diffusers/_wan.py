"""Video sparse attention for the self-attention of `WanTransformer3DModel`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers.models.transformers.transformer_wan import WanTransformer3DModel
from torch import Tensor, nn

from jitkern import ops
from jitkern.integrations.diffusers._patch import Patch, find_modules, refuse_twice
from jitkern.ops._block_sparse.tiles import tile_volume
from jitkern.ops._shared.checks import triple

Gate = Callable[[Tensor], Tensor]


def enable_wan_sparse_attention(
    model: nn.Module,
    *,
    sparsity: float,
    tile_size: Sequence[int] = ops.VSA_TILE_SIZE,
    gates: Sequence[Gate] | None = None,
) -> Patch:
    """Run self-attention through `video_sparse_attn_3d`. Sparsity changes the model's output.

    `gates` has one layer for each block, from the attention's input to the gate of the coarse
    branch. Without them the gate is zero, as a checkpoint trained with dense attention needs.
    """
    transformers = find_modules(model, WanTransformer3DModel, "a WanTransformer3DModel")
    layers = [block.attn1 for transformer in transformers for block in transformer.blocks]
    ours = any(isinstance(layer.processor, SparseProcessor) for layer in layers)
    refuse_twice(ours, "sparse attention")
    if not 0 <= sparsity <= 1:
        raise ValueError(f"sparsity is the share of key tiles left out, 0 to 1, not {sparsity}")
    if gates is not None and len(gates) != len(layers):
        raise ValueError(f"the model has {len(layers)} blocks, but there are {len(gates)} gates")
    tile = triple("tile_size", tile_size)
    tile_volume(tile)  # refused now, rather than in the first step

    patch = Patch()
    for transformer in transformers:
        patch._undo.append(transformer.rope.register_forward_hook(_turns_on_the_grid).remove)
    for index, layer in enumerate(layers):
        gate = None if gates is None else gates[index]
        patch._set_processor(layer, SparseProcessor(sparsity, tile, gate))
    return patch


def _turns_on_the_grid(rope: Any, inputs: tuple[Tensor], tables: Sequence[Tensor]) -> Tensor:
    """RoPE's (cos, sin) as `[1, T, H, W, 1, D / 2, 2]`, which tells the processors the grid too."""
    grid = [n // side for n, side in zip(inputs[0].shape[2:], rope.patch_size, strict=True)]
    turns = torch.stack([table[..., ::2].float() for table in tables], dim=-1)
    return turns.unflatten(1, grid)  # type: ignore[no-any-return]


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Apply RoPE as one complex product: three passes over memory rather than eight."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.view_as_complex(turns)).flatten(-2)


class SparseProcessor:
    # diffusers sets this on the processors that have it, when it splits the tokens between devices.
    _parallel_config = None

    def __init__(self, sparsity: float, tile_size: Sequence[int], gate: Gate | None) -> None:
        self.sparsity, self.tile_size, self.gate = sparsity, tile_size, gate

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None,
        attention_mask: Tensor | None,
        rotary_emb: Tensor,
    ) -> Any:
        if encoder_hidden_states is not None or attention_mask is not None:
            raise ValueError("sparse attention takes neither encoder states nor a mask")
        if self._parallel_config is not None:
            raise ValueError("sparse attention does not work with context parallelism")
        if attn.fused_projections:
            query, key, value = attn.to_qkv(hidden_states).chunk(3, dim=-1)
        else:
            query, key, value = (to(hidden_states) for to in (attn.to_q, attn.to_k, attn.to_v))

        shape = (len(value), *rotary_emb.shape[1:4], attn.heads, -1)
        value = value.view(shape)
        query = _rotate(attn.norm_q(query).view(shape), rotary_emb).to(value.dtype)
        key = _rotate(attn.norm_k(key).view(shape), rotary_emb).to(value.dtype)
        if self.gate is None:
            gate = value.new_zeros(value.shape[-1]).expand_as(value)
        else:
            gate = self.gate(hidden_states).reshape(shape)
        attended = ops.video_sparse_attn_3d(
            query, key, value, sparsity=self.sparsity, tile_size=self.tile_size, gate=gate
        )
        return attn.to_out[1](attn.to_out[0](attended.reshape(*hidden_states.shape[:2], -1)))
