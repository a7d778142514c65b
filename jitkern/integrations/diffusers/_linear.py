"""A linear layer as its matrices, with those of its LoRAs, so that a fusion can multiply them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jitkern.integrations.diffusers._hooks import in_place_of, weights_of, why_not_plain


class Linear(NamedTuple):
    """x @ weight.T + bias + x @ lora_a.T @ lora_b.T"""

    weight: Tensor
    bias: Tensor
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None


def _is_lora(layer: nn.Module) -> bool:
    """By name, as peft is optional."""
    return (type(layer).__module__, type(layer).__name__) == ("peft.tuners.lora.layer", "Linear")


def _adapters(layer: Any) -> list[str]:
    is_off = layer.disable_adapters or layer.merged
    return [] if is_off else [name for name in layer.active_adapters if name in layer.lora_A]


def why_not_linear(layer: Any) -> str:
    if not _is_lora(layer):
        return why_not_plain(nn.Linear, layer)
    if layer.disable_adapters and layer.merged:
        return "a LoRA waits to be unmerged"
    parts = [layer.base_layer]
    for name in _adapters(layer):
        drops = layer.training and not isinstance(layer.lora_dropout[name], nn.Identity)
        if drops or name in layer.lora_variant or layer.lora_B[name].bias is not None:
            return "a LoRA has dropout or a bias, or is a variant such as DoRA"
        parts += layer.lora_A[name], layer.lora_B[name]
    return why_not_plain(type(layer), layer) or why_not_plain(nn.Linear, *parts)


def matrices_of(layer: Any, dtype: torch.dtype) -> Linear:
    """Several LoRAs become one, whose rank is a multiple of 8, as cuBLAS prefers."""
    if not _is_lora(layer):
        weight, bias = weights_of(layer, "weight", "bias")
        return Linear(weight.to(dtype), bias.to(dtype))
    with in_place_of(layer):
        base, a, b = matrices_of(layer.base_layer, dtype), [], []
        for name in _adapters(layer):
            a.append(weights_of(layer.lora_A[name], "weight")[0].to(dtype))
            b.append((weights_of(layer.lora_B[name], "weight")[0] * layer.scaling[name]).to(dtype))
    if not a:
        return base
    missing = -sum(len(one) for one in a) % 8
    padded = F.pad(torch.cat(a), (0, 0, 0, missing)), F.pad(torch.cat(b, 1), (0, missing))
    return Linear(base.weight, base.bias, *padded)
