"""The gates of the coarse term, which FastVideo's checkpoints have and diffusers drops."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch.nn.functional as F
from diffusers.hooks.group_offloading import _GROUP_OFFLOADING
from torch import Tensor, nn

from jitkern.integrations.diffusers._checkpoints import GATE, Checkpoint, read_gates
from jitkern.integrations.diffusers._patch import Patch

Gate = Callable[[Tensor], Tensor]

_NAME = re.compile(rf"(?:.*diffusion_model\.)?(\w+\.\d+)\.(?:attn1?\.)?{GATE}\.(weight|bias)")


class GivenGate(nn.Module):
    """A caller's own gate. It moves with the model, and stays out of the state dict."""

    def __init__(self, gate: Gate) -> None:
        super().__init__()
        self._gate = (gate,)

    def _apply(self, function: Any, recurse: bool = True) -> Self:
        if isinstance(gate := self._gate[0], nn.Module):
            gate._apply(function)
        return self

    def forward(self, x: Tensor) -> Tensor:
        # Offloading by layers moves the whole model off the GPU, and brings back what it knows of.
        weight = getattr(gate := self._gate[0], "weight", None)
        if isinstance(gate, nn.Module) and weight is not None and weight.is_cpu and x.is_cuda:
            gate.to(x.device)
        return gate(x)


class LoadedGate(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        # Offloading that was set up before the patch does not fetch these weights.
        bias = None if self.bias is None else self.bias.to(x.device)
        return F.linear(x, self.weight.to(x.device), bias)


def load_gates(checkpoint: Checkpoint, attentions: Mapping[str, Any]) -> dict[str, nn.Module]:
    """A layer for each block that the checkpoint has a gate for, by the block's name."""
    weights: dict[str, dict[str, Tensor]] = {}
    for name, tensor in read_gates(checkpoint).items():
        if not (parts := _NAME.fullmatch(name)):
            raise ValueError(f"{checkpoint[0]} has {name}, which is no plain weight of a gate")
        weights.setdefault(parts[1], {})[parts[2]] = tensor
    if unknown := sorted(weights.keys() - attentions.keys()):
        raise ValueError(f"{checkpoint[0]} has a gate for {unknown[0]}, which this model lacks")
    return {name: _linear(name, weights[name], attentions[name]) for name in weights}


def _linear(block: str, weights: dict[str, Tensor], attention: Any) -> nn.Module:
    like = attention.norm_q.weight  # which no quantiser touches
    device = "cpu" if like.is_meta else like.device  # accelerate's offloading leaves it on "meta"
    sizes = attention.to_q.in_features, attention.to_q.out_features
    layer = LoadedGate(*sizes, bias="bias" in weights, device="meta")
    # A copy, since the file is mapped and may be saved over.
    copies = {name: x.to(device, like.dtype, copy=True) for name, x in weights.items()}
    try:
        layer.load_state_dict(copies, assign=True)
    except RuntimeError as error:
        raise ValueError(f"the gate of {block} does not fit this model: {error}") from None
    layer.requires_grad_(like.requires_grad)
    if (mesh := getattr(getattr(attention.to_q, "weight", None), "device_mesh", None)) is not None:
        _shard(layer, mesh)
    return layer


def _shard(layer: nn.Module, mesh: Any) -> None:
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    parallelize_module(layer, mesh, ColwiseParallel(), src_data_rank=None)  # each rank has read it


def add_gates(patch: Patch, model: Any, gates: Mapping[Any, nn.Module]) -> None:
    """Give each of these attentions its gate, and tell the rest of diffusers of the new layers."""
    for attention, gate in gates.items():
        patch._set(attention, GATE, gate)
    layers = [name for name, module in model.named_modules() if isinstance(module, LoadedGate)]
    if not layers:
        return
    if model._tp_plan is not None:
        patch._set(model, "_tp_plan", model._tp_plan | dict.fromkeys(layers, "colwise"))
    _add_to_offloaded_groups(model)
    patch._wrap(model, "save_pretrained", _save_pretrained, model)
    patch._on_removal(model, model.register_load_state_dict_pre_hook(_from_fastvideo).remove)


def _add_to_offloaded_groups(model: nn.Module) -> None:
    """A group may keep a copy on the host of each weight of its blocks, and expects all of them."""
    for module in model.modules():
        hooks = getattr(getattr(module, "_diffusers_hook", None), "hooks", {})
        if (hook := hooks.get(_GROUP_OFFLOADING)) and (copies := hook.group.cpu_param_dict):
            for weight in (x for block in hook.group.modules for x in block.parameters()):
                if weight not in copies:
                    copies[weight] = hook.group._to_cpu(weight, hook.group.low_cpu_mem_usage)


# FastVideo has Wan's gate on the block, and MiniMax-H3's on the attention, as we have all of them.


def _fastvideo_name(name: str) -> str:
    return name.replace(f".attn1.{GATE}.", f".{GATE}.")


def _save_pretrained(save: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any) -> None:
    with model.register_state_dict_post_hook(_to_fastvideo):
        save(*args, **kwargs)


def _to_fastvideo(model: nn.Module, state: dict[str, Any], *_: object) -> None:
    for name in list(state):
        state[_fastvideo_name(name)] = state.pop(name)


def _from_fastvideo(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, _weight in model.named_parameters():
        if (saved := prefix + _fastvideo_name(name)) in state:
            state[prefix + name] = state.pop(saved)
