"""Naming devices, and what is known about each."""

import operator
import re
import sys
from typing import TYPE_CHECKING, Any

from jitkern._cuda.driver import DeviceInfo, current_ordinal, device_facts
from jitkern._model.arch import parse_arch

if TYPE_CHECKING:
    import torch


def canonicalize_device(device: "torch.device | str | int") -> "torch.device":
    """`device` as a `torch.device`, with a bare `"cuda"` resolved to the current device."""
    import torch

    if isinstance(device, int):
        return torch.device("cuda", device)
    if not isinstance(device, torch.device):
        try:
            device = torch.device(device.strip().lower() if isinstance(device, str) else device)
        except RuntimeError as error:
            raise ValueError(f"{device!r:.80} is not a device: {error}") from None
    if device.index is None and device.type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.index is not None and device.type == "cpu" else device


def cuda_ordinal(device: Any) -> int:
    """The index of a CUDA device given as torch or CuPy would, without importing either."""
    if getattr(device, "type", None) == "cuda" and device.index is not None:
        return int(device.index)
    if isinstance(device, int) or hasattr(device, "id"):
        return operator.index(getattr(device, "id", device))
    match = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", str(device).strip().lower())
    if match is None:
        raise ValueError(f"{device!r:.80} is not a CUDA device")
    if match[1]:
        return int(match[1])
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_available():
        return int(torch.cuda.current_device())
    return current_ordinal() or 0


def device_info(device: object = "cuda") -> DeviceInfo:
    """A CUDA device's `name`, `arch` (90 for sm_90), `multiprocessors` and `max_shared_bytes`."""
    return device_facts(cuda_ordinal(device))


def arch_of(spec: object) -> int:
    """`parse_arch`, which here also takes `native` and a CUDA device."""
    return parse_arch(with_devices_read(spec))


def with_devices_read(archs: object) -> str:
    """An arch or a list of them as text, with each `native` and `cuda:N` replaced by its arch."""
    text = str(archs)
    if "native" not in text.lower() and "cuda" not in text.lower():  # spares a hit the pattern
        return text
    devices = r"(?i)(?<![^\s;,])(?:native|(cuda[^\s;,]*))(?![^\s;,])"
    return re.sub(devices, lambda word: str(device_info(word[1] or "cuda").arch), text)
