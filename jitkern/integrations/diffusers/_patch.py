"""Changes to a model that can be taken back."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any, Self

from torch import nn

_CHANGES = "_jitkern_changes"  # on a module: its `_Changes` by the kind of patch


class _Changes(ExitStack):
    """What one patch did to one module. The module holds it, so a copy can be unpatched too."""

    is_copy = False

    def __init__(self, module: nn.Module, kind: str) -> None:
        super().__init__()
        self.kind = kind
        vars(module).setdefault(_CHANGES, {})[kind] = self
        self.add(_forget, module, kind)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, is_copy=True)

    def add(self, undo: Callable[..., object], *args: object) -> None:
        # `callback` makes a closure, which `deepcopy` would leave pointing at the original.
        self.push(partial(_undo, undo, args))


def _undo(undo: Callable[..., object], args: tuple[object, ...], *exception: object) -> None:
    undo(*args)


def _forget(module: nn.Module, kind: str) -> None:
    del vars(module)[_CHANGES][kind]
    if not vars(module)[_CHANGES]:
        del vars(module)[_CHANGES]


def _changes_in(model: nn.Module) -> Iterator[_Changes]:
    for module in list(model.modules()):
        yield from list(vars(module).get(_CHANGES, {}).values())


def remove_patches(model: nn.Module) -> None:
    """Undo every patch on `model`. This is the way for a copy, which has no `Patch` of its own."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    for changes in _changes_in(model):
        changes.close()


class Patch:
    """What an `enable_*` call changed. `remove()` undoes it, as does the end of a `with` block."""

    def __init__(self, model: nn.Module, kind: str) -> None:
        """Take the place of the patch of this kind that `model` was copied with, if any."""
        earlier = [changes for changes in _changes_in(model) if changes.kind == kind]
        if not all(changes.is_copy for changes in earlier):
            raise ValueError(
                f"this model already has {kind}; call remove() on the earlier patch first"
            )
        for changes in earlier:
            changes.close()
        self._kind = kind
        self._changes: dict[nn.Module, _Changes] = {}

    def remove(self) -> None:
        while self._changes:
            self._changes.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def _on_removal(self, module: nn.Module, undo: Callable[..., object], *args: object) -> None:
        if module not in self._changes:
            self._changes[module] = _Changes(module, self._kind)
        self._changes[module].add(undo, *args)

    def _set(self, module: nn.Module, name: str, value: object) -> None:
        if name in vars(module):
            self._on_removal(module, setattr, module, name, vars(module)[name])
        else:
            self._on_removal(module, delattr, module, name)
        setattr(module, name, value)

    def _wrap(self, module: nn.Module, name: str, wrapper: Callable[..., Any], *args: Any) -> None:
        """Make a method call `wrapper(method, *args, ...)`. diffusers reads their signatures."""
        method = getattr(module, name)
        self._set(module, name, update_wrapper(partial(wrapper, method, *args), method))

    def _set_processor(self, attention: Any, processor: object) -> None:
        self._on_removal(attention, _restore_processor, attention, processor, attention.processor)
        _hand_over(attention, processor)


def _hand_over(attention: Any, processor: object) -> None:
    """diffusers notes these choices on the processor, whether before a patch or during it."""
    for name in ("_attention_backend", "_parallel_config"):
        if hasattr(processor, name) and hasattr(attention.processor, name):
            setattr(processor, name, getattr(attention.processor, name))
    attention.set_processor(processor)


def _restore_processor(attention: Any, ours: object, previous: object) -> None:
    if attention.processor is ours:  # or the caller has since chosen another
        _hand_over(attention, previous)


def with_fused_classes(
    model: nn.Module, fused: Mapping[type, type[nn.Module]], kind: str = "the fusions"
) -> Patch:
    """Swap modules' classes. Unlike a new `forward`, that stays below any hook, and is copied."""
    patch = Patch(model, kind)
    for module in model.modules():
        if (stock := type(module)) in fused:
            set_class(module, fused[stock])
            patch._on_removal(module, set_class, module, stock)
    return patch


def set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """diffusers' and accelerate's hooks keep the method that they wrap, even once removed."""
    previous, module.__class__ = type(module).forward, kind
    links = getattr(getattr(module, "_diffusers_hook", None), "_fn_refs", ())
    for holder in map(vars, (module, *links)):
        for name in ("forward", "original_forward", "_old_forward"):
            if getattr(holder.get(name), "__func__", None) is previous:
                holder[name] = kind.forward.__get__(module)


def find_modules(model: object, kind: Any, wanted: str) -> list[Any]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if found := [module for module in modules if isinstance(module, kind)]:
        return found
    raise TypeError(f"expected {wanted}, not {type(model).__name__}")
