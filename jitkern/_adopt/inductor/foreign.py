"""Tells the program's Python from torch's, and hashes it for a key."""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_DEEPEST = 12

# By id, with the thing itself so that the id stays its own.
_hashed: dict[int, tuple[object, str]] = {}


@cache
def _is_foreign_file(file: str) -> bool:
    import torch

    standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    theirs = os.path.dirname(torch.__file__) + os.sep, "<frozen ", "<eval_with_key>"
    return not (standard or file.startswith(theirs) or file.endswith("/typing_extensions.py"))


def _is_foreign_module(name: object) -> bool:
    top = str(name).partition(".")[0]
    return top != "torch" and top not in sys.stdlib_module_names


def is_foreign(thing: object) -> bool:
    """Whether it comes from neither torch nor the standard library, whatever name it has taken."""
    if isinstance(thing, FunctionType):
        return _is_foreign_file(thing.__code__.co_filename)
    if isinstance(thing, ModuleType):
        return _is_foreign_module(thing.__name__)
    return _is_foreign_module(getattr(thing, "__module__", None) or type(thing).__module__)


def fingerprint(thing: object) -> str:
    """A hash of the foreign code inside `thing` and of the values that it reads. Empty if none.

    It is taken once, before that code has run and changed any counter of its own.
    """
    if id(thing) not in _hashed:
        seen: dict[int, object] = {}
        functions = list(_foreign_inside(thing, {}, 3))
        text = "\n".join(line for one in functions for line in _describe(one, seen, _DEEPEST))
        _hashed[id(thing)] = thing, text and hashlib.sha256(ascii(text).encode()).hexdigest()[:16]
    return _hashed[id(thing)][1]


def _foreign_inside(thing: object, seen: dict[int, object], depth: int) -> Iterator[object]:
    """torch wraps what is registered with it in closures of its own."""
    if id(thing) in seen or not (callable(thing) or isinstance(thing, list | tuple)):
        return
    seen[id(thing)] = thing
    if callable(thing) and not isinstance(thing, partial) and is_foreign(thing):
        yield thing
    elif depth:
        for inner in _held(thing):
            if not _is_generated(inner):
                yield from _foreign_inside(inner, seen, depth - 1)


def _is_generated(thing: object) -> bool:
    """torch makes some of its own functions with `exec`, in a scope that is no module's."""
    return isinstance(thing, FunctionType) and "__name__" not in thing.__globals__


def _held(thing: Any) -> list[object]:
    if isinstance(thing, FunctionType):
        return [_content(cell) for cell in thing.__closure__ or ()]
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, MethodType):
        return [thing.__func__, thing.__self__]
    return list(thing) if isinstance(thing, list | tuple) else []


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _describe(
    thing: Any, seen: dict[int, object], depth: int, names: tuple[str, ...] = ()
) -> Iterator[str]:
    """Lines with no path or address. Of a module, only the attributes among `names` count."""
    if type(thing) in _PLAIN:
        yield repr(thing)
        if type(thing) is str and thing.isidentifier() and thing in os.environ:
            yield os.environ[thing]
        return
    yield str(getattr(thing, "__qualname__", None) or type(thing).__qualname__)
    if not depth or id(thing) in seen:
        return
    if not isinstance(thing, ModuleType):
        seen[id(thing)] = thing
    inside: list[object] = []
    if isinstance(thing, CodeType):
        yield f"{thing.co_code.hex()} {thing.co_names}"
        inside = list(thing.co_consts)
    elif isinstance(thing, FunctionType) and is_foreign(thing):
        names = tuple(_names(thing.__code__))
        inside = [thing.__code__, thing.__defaults__, thing.__kwdefaults__, *_held(thing)]
        inside += (thing.__globals__[name] for name in names if name in thing.__globals__)
    elif isinstance(thing, dict):
        inside = [part for item in thing.items() for part in item]
    elif isinstance(thing, set | frozenset):
        yield from sorted(" ".join(_describe(item, {}, 1)) for item in thing)
    elif isinstance(thing, staticmethod | classmethod | property):
        inside = [getattr(thing, "__func__", None) or getattr(thing, "fget", None)]
    elif isinstance(thing, ModuleType):
        inside = [vars(thing)[name] for name in names if name in vars(thing) and is_foreign(thing)]
    elif isinstance(source := getattr(thing, "src", None), str):  # a Triton function
        inside = [source, thing.fn]
    elif is_foreign(thing):
        fields = getattr(thing, "__dict__", {}).items()
        inside = [thing.__bases__ if isinstance(thing, type) else type(thing)]
        inside += (item for item in fields if item[0] not in ("__module__", "__firstlineno__"))
    elif not (inside := _held(thing)) and type(thing).__module__ in ("torch", "torch._ops"):
        yield "" if hasattr(thing, "data_ptr") else str(thing)  # a dtype, a device or an op
    for one in inside:
        yield from _describe(one, seen, depth - 1, names)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
