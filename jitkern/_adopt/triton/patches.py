"""Finds what a program has replaced inside Triton. The compiler's process would not see it.

An attribute is a patch if it has changed since it was first seen, or if its code is neither
Triton's nor Python's. It counts for a kernel if a chain of names leads to it from the kernel's text
or from the compiler, so one library's shim does not cost every other kernel its place in the cache.
"""

import importlib
import linecache
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from operator import is_
from types import CodeType, FunctionType, ModuleType
from typing import Any

from triton.runtime.jit import JITCallable

_COMPILER = ("triton.compiler", "triton.backends.compiler", "triton.backends.nvidia.compiler")
_BINDINGS = "triton._C."
_WATCHED = (*_COMPILER, _BINDINGS, "triton.language", "triton.experimental.gluon", "triton.tools")
# These store, load and launch a binary, and do not shape it.
_AFTER_COMPILING = {"CompiledKernel", "get_cache_key", "get_cache_manager", "max_shared_mem"}
_OWN = {"triton", "nanobind", "pybind11_builtins", *sys.stdlib_module_names}
_INSIDE = ("__func__", "fget", "__wrapped__")


def foreign_home(value: Any) -> str | None:
    """The module that wrote a callable, unless that is in Triton or the standard library.

    `functools.wraps` copies a function's name and module, but not its globals.
    """
    for _ in range(16):  # a proxy may wrap itself
        if not (callable(value) or isinstance(value, classmethod | property)):
            break
        if isinstance(value, JITCallable):
            text = "".join(value.raw_src)
            if not (text.endswith(value.src) or textwrap.dedent(text).endswith(value.src)):
                return "the program"
            value = value.fn
        if isinstance(value, partial) and hasattr(value, "__wrapped__"):
            return "the program"
        homes = [getattr(value, "__module__", None) if callable(value) else None]
        if isinstance(value, FunctionType) and value.__globals__.get("__builtins__") != {}:
            homes.append(value.__globals__.get("__name__"))  # a named tuple's have no builtins
        for home in homes:
            if isinstance(home, str) and home.partition(".")[0] not in _OWN:
                return home
        value = _inside(value)
    return None


def _inside(value: Any) -> Any:
    if isinstance(value, type | ModuleType):
        return None
    return next((x for name in _INSIDE if (x := getattr(value, name, None)) is not None), None)


def _is_swapped(owner: Any, key: str, value: Any) -> bool:
    """Whether a class has one of its methods under another's name, and its source does not."""
    if not (isinstance(owner, type) and isinstance(value, FunctionType)) or value.__name__ == key:
        return False
    if value.__qualname__ != f"{owner.__qualname__}.{value.__name__}":
        return False
    text = "".join(linecache.getlines(value.__code__.co_filename))
    return f" def {key}(" in text and not re.search(rf"(?m)^    (\w+ = )*{key} = ", text)


class _Namespace:
    """A module or a class of Triton's, and what it held at first."""

    def __init__(self, name: str, owner: Any) -> None:
        self.name, self.is_class = name, isinstance(owner, type)
        self.now: Mapping[str, Any] = vars(owner)
        held = self.now.copy()
        self._swapped = [key for key, x in held.items() if _is_swapped(owner, key, x)]
        self._first = {key: x for key, x in held.items() if not foreign_home(x)}
        self._texts = [(k, x, x.src) for k, x in self._first.items() if isinstance(x, JITCallable)]

    def patched(self) -> list[str]:
        first, now = self._first, self.now
        edited = self._swapped + [key for key, one, text in self._texts if one.src != text]
        if len(now) == len(first) and all(map(is_, now.values(), first.values())):
            return edited
        return edited + [
            key
            for key, value in list(now.items())
            if (value is not first[key] if key in first else foreign_home(value))
        ]


_namespaces: dict[str, _Namespace] = {}
_modules_seen = [0]


def watch() -> None:
    """Note what Triton's loaded modules hold, if they are new."""
    if _modules_seen[0] == (count := len(sys.modules)):
        return
    for name, module in sys.modules.copy().items():
        if (name.startswith(_WATCHED) or name == "triton") and name not in _namespaces and module:
            if getattr(module.__spec__, "_initializing", False) and name != "triton":
                count = 0  # another thread is importing it
                continue
            _namespaces[name] = _Namespace(name, module)
            for key, kind in [] if name.startswith(_BINDINGS) else vars(module).copy().items():
                if isinstance(kind, type) and kind.__module__ == name:
                    _namespaces[f"{name}.{key}"] = _Namespace(f"{name}.{key}", kind)
    _modules_seen[0] = count


def patch_in_reach(texts: Iterable[str]) -> str | None:
    """The name of a patch that may shape a kernel that has these sources and constants."""
    watch()
    patches = [(space, key) for space in list(_namespaces.values()) for key in space.patched()]
    # No kernel calls this name, which the adoption of Inductor wraps.
    patches = [(space, key) for space, key in patches if (space.name, key) != ("triton", "compile")]
    if not patches:
        return None
    own = set(re.findall(r"\w+", " ".join(texts)))
    reached = _reached(own)
    for space, key in patches:
        if _AFTER_COMPILING.isdisjoint((key, space.name.rpartition(".")[2])):
            is_called_unnamed = space.name.startswith(_COMPILER) or key.startswith("__")
            if key in (own if space.name == "triton" else reached) or (
                space.is_class and is_called_unnamed
            ):
                return f"{space.name}.{key}"
    return None


_names_used: dict[str, set[str]] = {}  # by Triton's functions of each name; "" is the compiler
_spaces_read: set[str] = set()


def _reached(words: set[str]) -> set[str]:
    importlib.import_module("triton.compiler.code_generator")
    importlib.import_module("triton.language.semantic")
    watch()
    for space in [one for one in list(_namespaces.values()) if one.name not in _spaces_read]:
        for key, value in list(space.now.items()):
            is_root = space.name.startswith(_COMPILER) or key.startswith("__")
            if space.name != "triton" and not foreign_home(value):
                _names_used.setdefault("" if is_root else key, set()).update(_names_in(value))
        _spaces_read.add(space.name)
    reached, new = set[str](), {"", "compile", *words}
    while new:
        reached |= new
        new = {name for one in new for name in _names_used.get(one, ())} - reached
    return reached


def _names_in(value: Any) -> Iterator[str]:
    if isinstance(value, CodeType):
        yield from value.co_names
        for constant in value.co_consts:
            if isinstance(constant, CodeType):
                yield from _names_in(constant)
    elif isinstance(value, JITCallable):
        yield from _names_in(value.fn)
    elif value is not None:
        if isinstance(value, FunctionType):
            yield from (value.__name__, *_names_in(value.__code__))
        yield from _names_in(_inside(value))
