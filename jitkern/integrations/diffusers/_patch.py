"""Changes to a model that can be taken back."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from torch import nn


class Patch:
    """What an `enable_*` call changed. `remove()` undoes it, as does the end of a `with` block."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def _set_processor(self, attention: Any, processor: object) -> None:
        previous = attention.processor
        _hand_over(attention, processor)
        self._undo.append(lambda: _hand_over(attention, previous))

    def _add_module(self, parent: nn.Module, name: str, module: nn.Module) -> None:
        parent.add_module(name, module)
        self._undo.append(lambda: delattr(parent, name))

    def _set_class(self, module: nn.Module, subclass: type[nn.Module]) -> None:
        """Swap a module's class. Unlike a new `forward`, it survives copies and offload hooks."""
        previous = type(module)
        module.__class__ = subclass
        self._undo.append(lambda: setattr(module, "__class__", previous))


def _hand_over(attention: Any, processor: Any) -> None:
    """Context parallelism is noted on the processor, whether before a patch or during it."""
    if hasattr(processor, "_parallel_config") and hasattr(attention.processor, "_parallel_config"):
        processor._parallel_config = attention.processor._parallel_config
    attention.set_processor(processor)


def with_fused_classes(model: nn.Module, fused: Mapping[type, type[nn.Module]]) -> Patch:
    refuse_twice(any(type(module) in fused.values() for module in model.modules()), "the fusions")
    patch = Patch()
    for module in model.modules():
        if type(module) in fused:
            patch._set_class(module, fused[type(module)])
    return patch


def is_bare(kind: type[nn.Module], *modules: nn.Module) -> bool:
    """Whether a fusion may stand in for these: no adapter, quantiser or hook is on them."""
    return all(
        type(module) is kind
        and "forward" not in vars(module)
        and not (module._forward_hooks or module._forward_pre_hooks)
        for module in modules
    )


def find_modules(model: object, kind: Any, wanted: str) -> list[Any]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if found := [module for module in modules if isinstance(module, kind)]:
        return found
    raise TypeError(f"expected {wanted}, not {type(model).__name__}")


def refuse_twice(already: bool, what: str) -> None:
    """Refuse a second patch of one kind: removing both in order would leave the first on."""
    if already:
        raise ValueError(f"this model already has {what}; call remove() on the earlier patch first")
