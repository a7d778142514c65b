"""When a fusion steps aside for eager code, and how it says why."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from jitkern._cuda.device_cache import device_cache
from jitkern._cuda.devices import device_info
from jitkern._cuda.torch_state import PLAIN_TENSORS, is_traced
from jitkern._declare.kernel import Kernel
from jitkern._declare.variant import record_declared
from jitkern.ops._shared import checks, tally
from jitkern.ops._shared.implementations import (
    Declined,
    explaining,
    note_choice,
    require,
    would_load,
)
from jitkern.ops._shared.registration import has_tangent

P = ParamSpec("P")
R = TypeVar("R")

FUSION_ARCHS = (90, 100, 103)

_FLOAT32 = torch.finfo(torch.float32)


def fusion(function: Callable[P, R]) -> Callable[P, R | None]:
    """A function that returns None where this one declines."""

    name = function.__name__

    @functools.wraps(function)
    def attempt(*args: P.args, **kwargs: P.kwargs) -> R | None:
        if torch.compiler.is_compiling():  # logging would break the graph
            tally.count(name, "torch", (("jitkern", "torch.compile fuses this itself"),))
            return None
        try:
            result = function(*args, **kwargs)
        except Declined as reason:
            note_choice("torch", {"portable": str(reason)}, name)
            return None
        tally.count(name, "jitkern")
        return result

    return attempt


@device_cache(maxsize=256)
def _record_once(device: torch.device, kernel: Kernel, arch: int) -> None:
    """Record a kernel that cannot run here, so that warming for another arch builds it."""
    record_declared(kernel.variant(), arch)


def nvidia_arch(device: torch.device) -> int | None:
    """The arch of an NVIDIA GPU, else None. A ROCm torch calls its devices "cuda" too."""
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return explanation.arch if (explanation := explaining.get()) else None
    return device_info(device).arch


def require_usable(kernel: Kernel, *tensors: Tensor) -> None:
    """Decline unless torch's state, the tensors and the kernel all suit a fusion."""
    require(not is_traced(), "a tracer or a dispatch mode is active")
    require(not torch.is_grad_enabled(), "grad mode is on")
    # Whether autocast takes the norm to fp32 depends on the version of torch.
    require(not torch.is_autocast_enabled("cuda"), "autocast is on")
    device: Any = getattr(tensors[0], "device", None)
    for tensor in tensors:
        require(type(tensor) in PLAIN_TENSORS, "an input is not a plain tensor")
        require(tensor.layout == torch.strided and not tensor.is_nested, "an input is not dense")
        require(tensor.dtype == torch.bfloat16, "an input is not bfloat16")
        require(not tensor.is_neg(), "an input is a view with the negative bit")
        require(not has_tangent(tensor), "an input has a forward-mode tangent")
        require(tensor.numel(), "an input is empty")
        on_one_gpu = checks.on_gpu(tensor) and tensor.device == device
        require(on_one_gpu, "the inputs are not on one CUDA device")
    explanation = explaining.get()
    if (arch := nvidia_arch(device)) not in FUSION_ARCHS:
        if arch is not None and not explanation:
            _record_once(device, kernel, arch)
        raise Declined("the device is not sm_90, sm_100 or sm_103")
    # These kernels are portable already, so the `portable` setting leaves them on.
    variant, ordinal = kernel.variant(), tensors[0].get_device()
    loads = would_load(variant, explanation) if explanation else variant.loads(ordinal)
    require(loads, "its kernel cannot be built or loaded")


def is_float32(value: object, least: float = -_FLOAT32.max) -> bool:
    return isinstance(value, int | float) and least <= value <= _FLOAT32.max


def require_known_norm(eps: float, *operands: Tensor) -> None:
    """Decline unless `F.rms_norm` would take the path whose arithmetic the kernels copy."""
    require(is_float32(eps, least=_FLOAT32.tiny), "eps is not a positive, normal float32")
    # It copies a strided operand, but gives a dense one that is misaligned to another kernel.
    misaligned = any(x.is_contiguous() and x.data_ptr() % 8 for x in operands)
    require(not misaligned, "an operand of the norm does not start on 8 bytes")
