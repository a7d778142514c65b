"""Wan's blocks with their norms, modulation, RoPE and residuals fused, under any attention."""

# mypy: disable-error-code="misc"

import dataclasses
from typing import Any

import torch
from diffusers.hooks._helpers import TransformerBlockRegistry
from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from diffusers.models.normalization import FP32LayerNorm
from diffusers.models.transformers import transformer_wan
from diffusers.models.transformers.transformer_wan import (
    WanAttention,
    WanAttnProcessor,
    WanTimeTextImageEmbedding,
    WanTransformerBlock,
)
from diffusers.models.transformers.transformer_wan_vace import WanVACETransformerBlock
from torch import Tensor, nn

from jitkern._cuda.torch_state import is_capturing
from jitkern.integrations.diffusers._attention import SparseProcessor
from jitkern.integrations.diffusers._custom_op import op_if_compiled
from jitkern.integrations.diffusers._hooks import in_place_of, weights_of, why_not_plain
from jitkern.integrations.diffusers._linear import matrices_of, why_not_linear
from jitkern.integrations.diffusers._patch import Patch, find_modules, with_fused_classes
from jitkern.integrations.diffusers._report import is_fused
from jitkern.integrations.diffusers._wan import Wan, rotated_qkv
from jitkern.ops._shared import tally
from jitkern.ops._wan.fusions import refuse, residual_norm

Terms = tuple[Tensor | None, Tensor | None]  # of a modulation, in fp32 and in 16 bits

_MLP_ROWS = 16384  # at a time, since the hidden layer would be the block's largest tensor
# diffusers marks this class in a way that keeps Dynamo from looking up its methods.
_stock_block = WanTransformerBlock.forward


def enable_wan_fusions(model: nn.Module) -> Patch:
    """Run each block's elementwise work as cached kernels, which compute in fp32."""
    find_modules(model, Wan.models, "a WanTransformer3DModel or WanVACETransformer3DModel")
    return with_fused_classes(model, _FUSED)


# These name their base rather than use `super()`: a hook may still hold one of their methods after
# the module has gone back to its own class.


class FusedAttention(WanAttention):
    is_fused = True

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Any = None,
        **kwargs: Any,
    ) -> Any:
        processor, others = self.processor, (encoder_hidden_states, attention_mask, rotary_emb)
        is_ours = encoder_hidden_states is None and not isinstance(processor, SparseProcessor)
        is_plain = type(processor) is WanAttnProcessor and rotary_emb is not None and not kwargs
        refusal = refuse(hidden_states) if is_plain else "it has another processor"
        if not (is_ours and is_fused("QK norm and RoPE", refusal)):
            return WanAttention.forward(self, hidden_states, *others, **kwargs)
        out = transformer_wan.dispatch_attention_fn(
            *rotated_qkv(self, hidden_states, *rotary_emb),
            attn_mask=attention_mask,
            backend=processor._attention_backend,
            parallel_config=processor._parallel_config,
        )
        return self.to_out[1](self.to_out[0](out.flatten(2)))


class FusedEmbedding(WanTimeTextImageEmbedding):
    """Wan 2.2's 5B model has a timestep for each token, but only one or two different ones."""

    def forward(
        self,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_image: Tensor | None = None,
        timestep_seq_len: int | None = None,
    ) -> Any:
        stock, others = (
            WanTimeTextImageEmbedding.forward,
            (encoder_hidden_states, encoder_hidden_states_image),
        )
        if timestep_seq_len is None or not is_fused("distinct timesteps", _why_not_once(others[0])):
            return stock(self, timestep, *others, timestep_seq_len)
        distinct, places = timestep.view(-1, timestep_seq_len).unique(return_inverse=True)
        temb, modulation, *embedded = stock(self, distinct, *others)
        return temb[places], modulation[places], *embedded


def _why_not_once(x: Tensor) -> str:
    if torch.compiler.is_compiling() or is_capturing(x.device):
        return "a graph cannot wait for their values"
    return refuse(x)


class FusedBlock(WanTransformerBlock):
    def forward(
        self, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
    ) -> Any:
        forward = _fused if _can_fuse(self, hidden_states) else _stock_block
        return forward(self, hidden_states, encoder_hidden_states, temb, rotary_emb)


class FusedControlBlock(WanVACETransformerBlock):
    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        control_hidden_states: Tensor,
        temb: Tensor,
        rotary_emb: Any,
    ) -> Any:
        x = control_hidden_states
        if not _can_fuse(self, x):
            others = encoder_hidden_states, x, temb, rotary_emb
            return WanVACETransformerBlock.forward(self, hidden_states, *others)
        x = x if self.proj_in is None else self.proj_in(x) + hidden_states
        x = _fused(self, x, encoder_hidden_states, temb, rotary_emb)
        return None if self.proj_out is None else self.proj_out(x), x


def _can_fuse(block: Any, x: Tensor) -> bool:
    norms = block.norm1, block.norm2, block.norm3
    return is_fused("norms and residuals", refuse(x) or why_not_plain(FP32LayerNorm, *norms))


def _fused(block: Any, x: Tensor, context: Tensor, temb: Tensor, rotary_emb: Any) -> Tensor:
    # Wan 2.2's 5B model has a modulation for each token, and the others one for each sample.
    dtype, table = x.dtype, block.scale_shift_table.to(temb.device, torch.float32)
    temb = temb.view(len(temb), -1, 6, x.shape[2])
    is_narrow = temb.dtype == dtype  # and so can be added as the kernels run
    rows = (table if is_narrow else table + temb).unbind(-2)
    more = temb.unbind(2) if is_narrow else [None] * 6
    shift, scale, gate, later_shift, later_scale, later_gate = zip(rows, more, strict=True)

    none = None, None
    scale, later_scale = ((1 + wide, narrow) for wide, narrow in (scale, later_scale))
    normed = _add_and_norm(x, None, none, scale, shift, block.norm1.eps)[1]
    branch = block.attn1(normed, None, None, rotary_emb).to(dtype)
    weight, bias = ((one.float(), None) for one in weights_of(block.norm2, "weight", "bias"))
    x, normed = _add_and_norm(x, branch, gate, weight, bias, block.norm2.eps)
    branch = block.attn2(normed, context, None, None).to(dtype)
    x, normed = _add_and_norm(x, branch, none, later_scale, later_shift, block.norm3.eps)
    del branch  # before the block's largest temporary is made
    return _add_and_norm(x, _feed_forward(block.ffn, normed), later_gate, none, none, 0.0)[1]


def _add_and_norm(
    x: Tensor, branch: Tensor | None, gate: Terms, scale: Terms, shift: Terms, eps: float
) -> tuple[Tensor, Tensor]:
    return residual_norm(x, branch, gate[0], scale[0], shift[0], eps, gate[1], scale[1], shift[1])


def _feed_forward(ffn: Any, x: Tensor) -> Any:
    refusal = why_not_plain(FeedForward, ffn) or why_not_plain(GELU, ffn.net[0])
    refusal = refusal or why_not_linear(ffn.net[0].proj) or why_not_linear(ffn.net[2])
    if not is_fused("GELU in the MLP", refusal):
        return ffn(x).to(x.dtype)
    with in_place_of(ffn), in_place_of(ffn.net[0]):
        up, down = matrices_of(ffn.net[0].proj, x.dtype), matrices_of(ffn.net[2], x.dtype)
        weight = up.weight
        if up.lora_a is not None and up.lora_b is not None:
            # As more input channels, so that GELU sees the whole sum.
            x, weight = torch.cat([x, x @ up.lora_a.T], -1), torch.cat([weight, up.lora_b], 1)
        return _mlp(x, weight, up.bias, *down)


def _allocate(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, *others: object) -> Tensor:
    return x.new_empty(*x.shape[:2], len(down))


@op_if_compiled("jitkern_diffusers::gelu_mlp", _allocate)
def _mlp(
    x: Tensor,
    up: Tensor,
    up_bias: Tensor,
    down: Tensor,
    down_bias: Tensor,
    lora_a: Tensor | None,
    lora_b: Tensor | None,
) -> Tensor:
    """cuBLAS applies GELU, in Wan's tanh form, as it writes the first product."""
    tally.count("GELU in the MLP", "cublas")
    out = _allocate(x, up, up_bias, down)
    for rows, results in zip(*(t.flatten(0, 1).split(_MLP_ROWS) for t in (x, out)), strict=True):
        hidden = torch._addmm_activation(up_bias, rows, up.T, use_gelu=True)
        torch.addmm(down_bias, hidden, down.T, out=results)
        if lora_a is not None and lora_b is not None:
            results.addmm_((hidden @ lora_a.T).to(x.dtype), lora_b.T)
        del hidden
    return out


_FUSED: dict[type, type[nn.Module]] = {
    WanAttention: FusedAttention,
    WanTimeTextImageEmbedding: FusedEmbedding,
    WanTransformerBlock: FusedBlock,
    WanVACETransformerBlock: FusedControlBlock,
}
# diffusers finds the blocks to compile by their class's name, and those to cache by their class.
for _stock, _ours in _FUSED.items():
    _ours.__name__ = _stock.__name__
TransformerBlockRegistry.register(
    FusedBlock, dataclasses.replace(TransformerBlockRegistry.get(WanTransformerBlock))
)
