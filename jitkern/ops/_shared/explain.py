"""Says which implementation a call takes, by making the call on tensors that hold no memory."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from jitkern._builtin import FUNCTIONS
from jitkern._cuda.devices import arch_of, canonicalize_device, device_info
from jitkern._cuda.torch_state import PLAIN_TENSORS
from jitkern.ops._shared.implementations import Explanation, explaining

R = TypeVar("R")


def explain(
    function: Callable[..., object], /, *args: Any, arch: object = None, **named: Any
) -> Explanation:
    """Which implementation `function(*args, **named)` takes, and why not those of higher rank.

    The call itself does not run. With `arch`, the answer is for that arch, no GPU is needed, and
    the tensors may be on any device. Inputs that need gradients get the backward pass's too.
    """
    name, tensors = getattr(function, "__name__", repr(function)), _tensors((args, named))
    if name not in FUNCTIONS or not function.__module__.startswith("jitkern.ops.") or not tensors:
        raise TypeError(f"explain takes a GPU op of jitkern.ops and its arguments, not {name:.80}")
    if arch is not None:
        number, device = arch_of(arch), None
    elif first := [x for x in tensors if x.is_cuda or x.is_meta][:1]:
        device = canonicalize_device("cuda" if first[0].is_meta else first[0].get_device())
        number = device_info(device).arch
    else:
        number, device = None, None

    def stand_in(x: Tensor) -> Tensor:
        if type(x) not in PLAIN_TENSORS or x.layout != torch.strided or x.is_neg():
            raise TypeError(f"explain takes plain, dense tensors, and this {type(x)} is not one")
        if arch is None and not (device and x.is_cuda and x.get_device() == device.index):
            return x.detach().requires_grad_(x.requires_grad)
        size = x.untyped_storage().nbytes() // x.element_size()
        memory = torch.empty(size, dtype=x.dtype, device="meta")
        view = memory.as_strided(x.shape, x.stride(), x.storage_offset())
        return view.requires_grad_(x.requires_grad)

    args, named = tree_map_only(Tensor, stand_in, (args, named))
    found = Explanation(name, number, device)
    results = _filling(found, lambda: function(*args, **named))
    if trained := [x for x in _tensors(results) if x.requires_grad]:
        found.backward = Explanation("its backward pass", number, device)
        gradients = [torch.empty_like(x) for x in trained]
        _filling(found.backward, lambda: torch.autograd.backward(trained, gradients))
    return found


def _tensors(values: object) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def _filling(explanation: Explanation, call: Callable[[], R]) -> R:
    token = explaining.set(explanation)
    try:
        result = call()
    finally:
        explaining.reset(token)
    if not explanation.implementation:  # the op has only one
        explanation.implementation = "portable" if explanation.kernels else "torch"
    return result
