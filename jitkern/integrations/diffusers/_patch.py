"""Changes to a model that can be taken back."""

from collections.abc import Callable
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
        attention.set_processor(processor)
        self._undo.append(lambda: attention.set_processor(previous))

    def _set_class(self, module: nn.Module, subclass: type[nn.Module]) -> None:
        """Swap a module's class. Unlike a new `forward`, it survives copies and offload hooks."""
        previous = type(module)
        module.__class__ = subclass
        self._undo.append(lambda: setattr(module, "__class__", previous))


def find_modules(model: object, kind: type[nn.Module], wanted: str) -> list[Any]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if found := [module for module in modules if isinstance(module, kind)]:
        return found
    raise TypeError(f"expected {wanted}, not {type(model).__name__}")


def refuse_twice(already: bool, what: str) -> None:
    """Refuse a second patch of one kind: removing both in order would leave the first on."""
    if already:
        raise ValueError(f"this model already has {what}; call remove() on the earlier patch first")
