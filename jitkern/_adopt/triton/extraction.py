"""Writes a live Triton function, and all that it refers to, as files that import only Triton.

A library may need torch or a GPU just to be imported, and may build its kernels in closures. The
files need neither, and hold exactly the values that this process would have compiled with. Their
text is part of the key: a change in how they are written makes every warmed cache miss.
"""

import ast
import dataclasses
import enum
import math
import pkgutil
import re
import symtable
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any, cast

import triton.language as tl
from triton.runtime.jit import ConstexprFunction, JITCallable, JITFunction

from jitkern._adopt.triton.homes import is_lasting, origin_of
from jitkern._adopt.triton.patches import foreign_home
from jitkern._compilers.modules import module_name
from jitkern._manifest.format import Source
from jitkern._manifest.freshness import ORIGINAL
from jitkern._model.key import Constant, Snapshot, is_op_name

_HEADER = "from __future__ import annotations\nfrom pkgutil import resolve_name as _named"
_COMPUTING = (ast.Attribute, ast.BinOp, ast.Call, ast.Subscript, ast.UnaryOp)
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

    def __init__(self, kernel: Any, literal: bool = False) -> None:
        """`literal` keeps every module's name in the files' names, as release 0.1.0 did."""
        self.files: Snapshot = {}
        self.drops_a_name = False
        self._literal = literal
        self._written: dict[int, tuple[str, Any]] = {}  # functions and enums, and their files
        self.op = _definition(kernel).name
        if not is_op_name(self.op):
            raise Unreplayable("its name is not 1 to 100 ASCII characters")
        self._file(kernel, self.op, self._write)

    def sources(self) -> list[Source]:
        return [Source(f, self.files[f], *origin_of(owner)) for f, owner in self._written.values()]

    def texts(self) -> list[str]:
        """Those of its functions, as their library has them."""
        return [getattr(owner, "src", "") for _, owner in self._written.values()]

    def label(self, value: Any) -> str:
        """Text that only has to tell values apart, as for an autotuning key."""
        if isinstance(value, tuple) and not hasattr(value, "_fields"):
            return f"({', '.join(map(self.label, value))}{',' * (len(value) == 1)})"
        if isinstance(value, enum.Enum) or _is_from(value, "torch", "dtype", "device"):
            return ascii(repr(value))
        return self.expression(value.item() if _is_numpy_number(value) else value)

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
        if kind in (tuple, list) or _is_from(value, "torch", "Size"):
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
            return self._reference(value, _definition(value).name, self._write)
        if isinstance(value, enum.Enum):
            return f"{self.expression(kind)}({self.expression(value.value)})"
        if isinstance(value, enum.EnumType) and _is_plain_enum(value):
            return self._reference(value, value.__name__, self._write_enum)
        if _is_numpy_number(value):  # its arithmetic is not that of Python's numbers
            return f"_named('numpy:{kind.__name__}')({self.expression(value.item())})"
        if _is_from(value, "torch", "dtype"):  # a kernel can only compare it with another
            return ascii(str(value).encode())
        if _is_plain_named_tuple(value):
            return f"_named('collections:namedtuple')({value.__name__!r}, {value._fields!r})"
        if _is_plain_named_tuple(kind):
            return f"{self.expression(kind)}({', '.join(map(self.expression, value))})"
        if dataclasses.is_dataclass(kind) and _public_name(kind):  # Gluon's layouts
            names = [field.name for field in dataclasses.fields(kind) if field.init]
            fields = ", ".join(f"{n}={self.expression(getattr(value, n))}" for n in names)
            return f"{self.expression(kind)}({fields})"
        if name := _name_in_triton(value):
            return f"_named({name!r})"
        named = getattr(value, "__qualname__", None)
        what = f"{named}, which is plain Python" if named else f"a {kind.__qualname__} object"
        raise Unreplayable(f"it uses {what} and cannot be written into a manifest")

    def _reference(self, owner: Any, name: str, write: Callable[[Any], str]) -> str:
        return f"_named('{module_name(self._file(owner, name, write))}:{name}')"

    def _file(self, owner: Any, name: str, write: Callable[[Any], str]) -> str:
        if id(owner) not in self._written:
            # Under `spawn`, a script's children know it by another name.
            home = str(owner.__module__).replace("__mp_main__", "__main__")
            if not (self._literal or is_lasting(home)):
                home, self.drops_a_name = "_", True
            stem = re.sub(r"[^\w.]", "_", f"{home}.{name}", flags=re.ASCII)
            while module_name(f"{stem}.py") in map(module_name, self.files):
                stem += "_"
            self._written[id(owner)] = f"{stem}.py", owner
            self.files[f"{stem}.py"] = ""  # takes its place before the functions that it calls
            self.files[f"{stem}.py"] = write(owner)
        return self._written[id(owner)][0]

    def _write_enum(self, kind: Any) -> str:
        base = next(base for base in kind.__mro__ if base.__module__ == "enum")
        members = self.expression([(name, one.value) for name, one in kind.__members__.items()])
        name, mixin = kind.__name__, kind._member_type_
        mixed = "" if issubclass(base, mixin) else f", type={self.expression(mixin)}"
        return f"{_HEADER}\n{name} = {self.expression(base)}({name!a}, {members}{mixed})"

    def _write(self, function: Any) -> str:
        if home := foreign_home(function.parse) or foreign_home(function.get_capture_scope):
            raise Unreplayable(f"{home} changes how Triton reads {function.__name__}")
        definition = _definition(function)
        name, bindings = definition.name, list(self._bindings(function, definition))
        lost = {line.removesuffix(" = None") for line in bindings if line.endswith(" = None")}
        text = _without_defaults(function.src, definition, lost)
        if text != function.src:
            bindings.append(f"{ORIGINAL} = {function.src!a}")
        lines = [_HEADER, *bindings, "", text.rstrip(), ""]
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


def _without_defaults(text: str, definition: ast.FunctionDef, lost: set[str]) -> str:
    """Put `None` for each default that computes with a name which the file cannot have."""
    lines = [line.encode() for line in text.splitlines(keepends=True)]
    defaults = filter(None, (*definition.args.defaults, *definition.args.kw_defaults))
    for default in reversed(list(defaults)):
        computes = any(isinstance(node, _COMPUTING) for node in ast.walk(default))
        used = {".".join(chain[: n + 1]) for chain in _chains(default) for n in range(len(chain))}
        if computes and used & lost:
            first, last = default.lineno - 1, cast(int, default.end_lineno) - 1
            line = (
                lines[first][: default.col_offset] + b"None" + lines[last][default.end_col_offset :]
            )
            lines[first : last + 1] = [line]
    return b"".join(lines).decode()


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
        if (
            _is_everywhere(module)
            and pkgutil.resolve_name(name) is value
            and not foreign_home(value)
        ):
            return name
    return None


def _name_in_triton(value: Any) -> str | None:
    """The name of something that Triton exports, but not under the name that it gives itself."""
    home = str(getattr(value, "__module__", ""))
    if callable(value) and home.startswith("triton.") and not foreign_home(value):
        modules = [name for name in sys.modules.copy() if name.startswith("triton.")]
        for module in sorted(modules, key=lambda name: (name.count("."), name)):
            for name, exported in vars(sys.modules[module]).items():
                if exported is value:
                    return f"{module}:{name}"
    return None


def _is_from(value: Any, library: str, *types: str) -> bool:
    return type(value).__module__ == library and type(value).__name__ in types


def _is_numpy_number(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.number | numpy.bool_)


def _is_plain_enum(kind: Any) -> bool:
    """Whether its members behave as those of a copy would. A missing method fails the compile."""
    bases = [base for base in kind.__mro__ if not _is_everywhere(base.__module__)]
    special = [value for base in bases for name, value in vars(base).items() if name[0] == "_"]
    return all(_is_everywhere(f.__module__) for f in special if isinstance(f, FunctionType))


def _refuse_if_patched(value: Any, path: tuple[str, ...]) -> None:
    """Refuse a monkey-patched attribute, since the compiler's process sees the original."""
    for name in path:
        if not isinstance(value, ModuleType):
            return
        owner, value = value, getattr(value, name, None)
        home = value.__name__ if isinstance(value, ModuleType) else foreign_home(value)
        if home and not _is_everywhere(home):
            raise Unreplayable(f"{home} has replaced {owner.__name__}.{name}")


def _is_plain_named_tuple(kind: Any) -> bool:
    if not (isinstance(kind, type) and kind.__bases__ == (tuple,) and hasattr(kind, "_fields")):
        return False
    added = {name for name in vars(kind) if not name.startswith("_")} - set(kind._fields)
    return not added and not kind._field_defaults  # type: ignore[attr-defined]
