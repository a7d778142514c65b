"""Writes a live Triton function, and all that it refers to, as files that import only Triton.

A library may need torch or a GPU just to be imported, and may build its kernels in closures. The
files need neither, and hold exactly the values that this process would have compiled with. Their
text is part of the key: a change in how they are written makes every warmed cache miss.
"""

import ast
import dataclasses
import math
import os
import pkgutil
import re
import symtable
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.runtime.jit import ConstexprFunction, JITCallable, JITFunction

from jitkern._base.origins import module_file
from jitkern._base.settings import current_settings
from jitkern._compilers.modules import module_name
from jitkern._manifest.format import Source
from jitkern._manifest.freshness import still_holds
from jitkern._model.key import Constant, Snapshot, is_op_name

_HEADER = "from __future__ import annotations\nfrom pkgutil import resolve_name as _named"
_DTYPE_NAMES = {value.name: name for name, value in vars(tl).items() if type(value) is tl.dtype}


class Unreplayable(Exception):
    """Another process could not build the same kernel. The message says why."""


@contextmanager
def surprises_as_unreplayable() -> Iterator[None]:
    """Turn any error into `Unreplayable`, so that Triton still gets to run the kernel."""
    try:
        yield
    except Unreplayable:
        raise
    except Exception as error:
        raise Unreplayable(f"reading it raised {type(error).__name__}: {error}") from error


class Extraction:
    """A kernel as source files: its own first, then one for each function that it uses."""

    def __init__(self, kernel: Any) -> None:
        self.files: Snapshot = {}
        self._functions: dict[int, tuple[str, Any]] = {}
        self.op = _definition(kernel).name
        if not is_op_name(self.op):
            raise Unreplayable("its name is not 1 to 100 ASCII characters")
        self._function(kernel)

    def sources(self) -> list[Source]:
        return [Source(f, self.files[f], _origin(fn)) for f, fn in self._functions.values()]

    def constant(self, value: Any) -> Constant:
        """A number or a bool as itself, and anything else as an expression."""
        plain = type(value) in (bool, int) or (type(value) is float and math.isfinite(value))
        return value if plain else self.expression(value)

    def expression(self, value: Any) -> str:
        kind = type(value)
        if kind is float and not math.isfinite(value):
            return f"_named('builtins:float')('{value}')"
        if value is None or kind in (bool, int, float, str, bytes):
            return ascii(value)
        if kind in (tuple, list):
            items = ", ".join(map(self.expression, value))
            return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
        if kind is tl.constexpr:
            return f"_named('triton.language:constexpr')({self.expression(value.value)})"
        if kind is tl.dtype and value.name in _DTYPE_NAMES:
            return f"_named('triton.language:{_DTYPE_NAMES[value.name]}')"
        if kind is tl.pointer_type:
            fields = f"{self.expression(value.element_ty)}, const={value.const}"
            if value == tl.pointer_type(value.element_ty, const=value.const):
                return f"_named('triton.language:pointer_type')({fields})"
        if name := _public_name(value):
            return f"_named({name!r})"
        if isinstance(value, JITCallable):
            return f"_named('{module_name(self._function(value))}:{_definition(value).name}')"
        if _is_plain_named_tuple(value):
            return f"_named('collections:namedtuple')({value.__name__!r}, {value._fields!r})"
        if _is_plain_named_tuple(kind):
            return f"{self.expression(kind)}({', '.join(map(self.expression, value))})"
        if dataclasses.is_dataclass(kind) and _public_name(kind):  # Gluon's layouts
            names = [field.name for field in dataclasses.fields(kind) if field.init]
            fields = ", ".join(f"{n}={self.expression(getattr(value, n))}" for n in names)
            return f"{self.expression(kind)}({fields})"
        named = getattr(value, "__qualname__", None)
        what = f"{named}, which is plain Python" if named else f"a {kind.__qualname__} object"
        raise Unreplayable(f"it uses {what} and cannot be written into a manifest")

    def _function(self, function: Any) -> str:
        if id(function) not in self._functions:
            # Under `spawn`, a script's children know it by another name.
            home = function.__module__.replace("__mp_main__", "__main__")
            stem = re.sub(r"[^\w.]", "_", f"{home}.{_definition(function).name}", flags=re.ASCII)
            while module_name(f"{stem}.py") in map(module_name, self.files):
                stem += "_"
            self._functions[id(function)] = f"{stem}.py", function
            self.files[f"{stem}.py"] = ""  # takes its place before the functions that it calls
            self.files[f"{stem}.py"] = self._write(function)
        return self._functions[id(function)][0]

    def _write(self, function: Any) -> str:
        definition = _definition(function)
        name = definition.name
        lines = [_HEADER, *self._bindings(function, definition), "", function.src.rstrip(), ""]
        # A default was fixed when the function was defined, whatever its name means by now.
        if defaults := function.fn.__defaults__:
            lines.append(f"{name}.__defaults__ = {self.expression(defaults)}")
        for parameter, value in (function.fn.__kwdefaults__ or {}).items():
            lines.append(f"{name}.__kwdefaults__[{parameter!r}] = {self.expression(value)}")
        return "\n".join([*lines, f"{name} = {_decorated(function, name)}"])

    def _bindings(self, function: Any, definition: ast.FunctionDef) -> Iterator[str]:
        scope = function.get_capture_scope()
        outer = symtable.symtable(function.src, "<kernel>", "exec")
        in_signature = {s.get_name() for s in outer.get_symbols() if s.is_referenced()}
        in_body = set(_globals_used(outer))
        chains = sorted(set(_chains(definition)))
        for name in sorted(in_signature | in_body):
            if name == definition.name and name in in_body and scope.get(name) is not function:
                raise Unreplayable(f"inside {name}, that name means something else")
            if "isinstance" in in_body and _is_plain_named_tuple(scope.get(name)):
                raise Unreplayable(
                    f"it may test for the class {name}, of which it would get a copy"
                )
            if name in scope and name != definition.name:
                paths = [chain[1:] for chain in chains if chain[0] == name]
                yield from self._bind(name, scope[name], paths, needed=name in in_body)
            elif name not in in_body and name not in vars(sys.modules["builtins"]):
                yield f"{name} = None"

    def _bind(
        self, target: str, value: Any, paths: list[tuple[str, ...]], needed: bool
    ) -> Iterator[str]:
        """Lines that set `target` to `value`. `paths` are the attributes taken of it."""
        if isinstance(value, ModuleType) and not _public_name(value):
            if () in paths:
                raise Unreplayable(f"it passes the module {value.__name__} around")
            yield f"{target} = _named('types:ModuleType')({value.__name__!r})"
            for name in sorted({path[0] for path in paths if hasattr(value, path[0])}):
                rest = [path[1:] for path in paths if path[0] == name]
                yield from self._bind(f"{target}.{name}", getattr(value, name), rest, needed)
            return
        if isinstance(value, ModuleType):
            for path in paths:
                _refuse_if_patched(value, path)
        try:
            yield f"{target} = {self.expression(value)}"
        except Unreplayable:
            if needed:
                raise
            yield f"{target} = None"


def _definition(function: Any) -> ast.FunctionDef:
    node: ast.FunctionDef = function.parse().body[0]
    return node


def _decorated(function: Any, name: str) -> str:
    if isinstance(function, ConstexprFunction):
        return f"_named('triton.runtime.jit:constexpr_function')({name})"
    if not isinstance(function, JITFunction):
        raise Unreplayable(f"it uses {name}, a {type(function).__name__}")
    package = "triton.experimental.gluon" if function.is_gluon() else "triton"
    return f"_named('{package}:jit')({name}{', noinline=True' * bool(function.noinline)})"


def _globals_used(table: symtable.SymbolTable) -> Iterator[str]:
    for inner in table.get_children():
        yield from (s.get_name() for s in inner.get_symbols() if s.is_global())
        yield from _globals_used(inner)


def _chains(node: ast.AST) -> Iterator[tuple[str, ...]]:
    """Every dotted name, such as `("tl", "math", "exp2")`."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield (node.id, *attributes)
    for child in ast.iter_child_nodes(node):
        yield from _chains(child)


def _is_everywhere(module: object) -> bool:
    top = str(module).partition(".")[0]
    return top == "triton" or top in sys.stdlib_module_names


def _public_name(value: Any) -> str | None:
    """The name of something in Triton or the standard library."""
    if isinstance(value, ModuleType):
        module = name = value.__name__
    else:
        module = getattr(value, "__module__", "")
        name = f"{module}:{getattr(value, '__qualname__', '')}"
    with suppress(ImportError, AttributeError, ValueError):
        if _is_everywhere(module) and pkgutil.resolve_name(name) is value:
            return name
    return None


def _refuse_if_patched(value: Any, path: tuple[str, ...]) -> None:
    """Refuse a monkey-patched attribute, since the compiler's process sees the original."""
    for name in path:
        if not isinstance(value, ModuleType):
            return
        owner, value = value, getattr(value, name, None)
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
        if home and not _is_everywhere(home):
            raise Unreplayable(f"{home} has replaced {owner.__name__}.{name}")


def _is_plain_named_tuple(kind: Any) -> bool:
    if not (isinstance(kind, type) and kind.__bases__ == (tuple,) and hasattr(kind, "_fields")):
        return False
    added = {name for name in vars(kind) if not name.startswith("_")} - set(kind._fields)
    return not added and not kind._field_defaults  # type: ignore[attr-defined]


def _origin(function: Any) -> str | None:
    """The module whose file holds this very text. A script is named from the manifest's folder."""
    module: str = function.__module__
    if module in ("__main__", "__mp_main__"):
        file: Path | None = Path(function.fn.__code__.co_filename).resolve()
        if not (file and file.suffix == ".py" and (manifest := current_settings().record)):
            return None
        module = os.path.relpath(file, manifest.parent.resolve())
    else:
        file = module_file(module)
    return module if file and still_holds(file, function.src) else None
