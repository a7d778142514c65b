"""The gates of the coarse term, which FastVideo's checkpoints have and diffusers drops."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from jitkern._base.settings import log

GATE = "to_gate_compress"

Gate = Callable[[Tensor], Tensor]

_NAME = re.compile(rf"(\w+\.\d+)\.(?:attn1?\.)?{GATE}\.(weight|bias)")
_FOLDERS = ("", "transformer")
_WEIGHTS = "diffusion_pytorch_model*.safetensors"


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


def load_gates(
    source: str | os.PathLike[str], attentions: Mapping[str, Any]
) -> dict[str, nn.Linear]:
    """A layer for each block that the checkpoint has a gate for, by the block's name."""
    weights: dict[str, dict[str, Tensor]] = {}
    for file, names in _gate_names(_local(source, may_download=True)).items():
        with safe_open(file, "pt") as tensors:
            for name in names:
                weights.setdefault(name[1], {})[name[2]] = tensors.get_tensor(name[0])
    if not weights:
        raise ValueError(f"{source} has no {GATE} weights, at its top or under transformer/")
    if unknown := sorted(weights.keys() - attentions.keys()):
        raise ValueError(f"{source} has a gate for {unknown[0]}, which this model lacks")
    return {name: _linear(name, weights[name], attentions[name]) for name in weights}


def _linear(block: str, weights: dict[str, Tensor], attention: Any) -> nn.Linear:
    like = attention.norm_q.weight  # which no quantiser touches
    if like.is_meta:
        raise ValueError("load the gates before offloading, so that they are offloaded too")
    sizes = attention.to_q.in_features, attention.to_q.out_features
    layer = nn.Linear(*sizes, bias="bias" in weights, device="meta")
    try:
        layer.load_state_dict({name: x.to(like) for name, x in weights.items()}, assign=True)
    except RuntimeError as error:
        raise ValueError(f"the gate of {block} does not fit this model: {error}") from None
    return layer.requires_grad_(like.requires_grad)


def warn_of_dropped_gates(transformer: Any) -> None:
    """Look at the checkpoint that the model came from, if it is on this machine."""
    if source := transformer.config.get("_name_or_path"):
        with suppress(OSError, ValueError):
            if _gate_names(_local(source, may_download=False)):
                what = f"{source} was trained with gates, which diffusers does not load"
                log.warning("%s. Pass gates=%r, or the coarse term is left out.", what, str(source))


def _local(source: str | os.PathLike[str], may_download: bool) -> Path:
    if (path := Path(source).expanduser()).exists():
        return path
    patterns = [os.path.join(folder, _WEIGHTS) for folder in _FOLDERS]
    try:
        name, offline = str(source), not may_download
        return Path(snapshot_download(name, allow_patterns=patterns, local_files_only=offline))
    except (OSError, ValueError) as error:
        raise ValueError(f"{source} is no path, and the Hub does not give it: {error}") from error


def _gate_names(path: Path) -> dict[Path, list[re.Match[str]]]:
    """The gates' tensors in each file: of a model's folder, a pipeline's, or that one file."""
    for files in (
        [[path]] if path.is_file() else (sorted((path / f).glob(_WEIGHTS)) for f in _FOLDERS)
    ):
        found = {file: _names_in(file) for file in files}
        if any(found.values()):
            return {file: names for file, names in found.items() if names}
    return {}


def _names_in(file: Path) -> list[re.Match[str]]:
    try:
        with safe_open(file, "pt") as tensors:
            return list(filter(None, map(_NAME.fullmatch, tensors.keys())))
    except SafetensorError as error:
        raise ValueError(f"cannot read {file}: {error}") from None
