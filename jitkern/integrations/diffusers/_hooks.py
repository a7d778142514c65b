"""Lets a fusion stand in for layers whose weights are offloaded, or stored in another dtype."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from jitkern._cuda.torch_state import PLAIN_TENSORS

# These only see to a layer's weights during its call. By name, as accelerate is optional.
_BRING_WEIGHTS = {
    "AlignDevicesHook",
    "GroupOffloadingHook",
    "LayerExecutionTrackerHook",
    "LayerwiseCastingHook",
    "LazyPrefetchGroupOffloadingHook",
    "PeftInputAutocastDisableHook",
}


def _hooks(module: nn.Module) -> list[Any]:
    """accelerate's and diffusers', outermost first."""
    own = vars(module)
    if "forward" not in own:
        return []
    found = list(own["_diffusers_hook"].hooks.values()) if "_diffusers_hook" in own else []
    if "_hf_hook" in own:
        found += getattr(own["_hf_hook"], "hooks", [own["_hf_hook"]])[::-1]
    return found[::-1]


def _has_own_forward(module: nn.Module) -> bool:
    """Below all the hooks. One that was removed leaves the class's method on the instance."""
    if "forward" not in vars(module):
        return True
    forward: Any = module.forward
    while _hooks(module) and isinstance(forward, partial) and forward.args == (module,):
        forward = vars(forward).get("__wrapped__")
    return getattr(forward, "__func__", None) is type(module).forward


def why_not_plain(kind: type | tuple[type, ...], *modules: nn.Module) -> str:
    """What keeps a fusion from standing in for these, if anything."""
    for module in modules:
        name = type(module).__name__
        if type(module) not in (kind if isinstance(kind, tuple) else (kind,)):
            return f"a layer is a {type(module).__module__}.{name}"
        is_watched = module._forward_hooks or module._forward_pre_hooks
        others = [hook for hook in _hooks(module) if type(hook).__name__ not in _BRING_WEIGHTS]
        if is_watched or others or not _has_own_forward(module):
            return f"a {name} has a hook that must see its call"
        if any(type(weight) not in PLAIN_TENSORS for weight in module.parameters(recurse=False)):
            return f"a {name} is quantised or sharded"
    return ""


@contextmanager
def in_place_of(module: nn.Module) -> Iterator[bool]:
    """Runs the module's hooks as its call would, and gives whether there are any."""
    hooks = _hooks(module)
    for hook in hooks:
        hook.pre_forward(module)
    try:
        yield bool(hooks)
    finally:
        for hook in hooks[::-1]:
            hook.post_forward(module, None)


def weights_of(layer: nn.Module, *names: str) -> list[Tensor]:
    """As the layer's call would find them."""
    if not _hooks(layer):
        return [getattr(layer, name) for name in names]
    with in_place_of(layer):
        # Copies, since a hook may give their memory to another stream as soon as it is done.
        found = (getattr(layer, name) for name in names)
        return [x.detach().clone().requires_grad_(x.requires_grad) for x in found]
