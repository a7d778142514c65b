"""Functions that are written at run time, where a general one would slow every launch."""

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any


def define(name: str, source: str, scope: Mapping[str, object]) -> FunctionType:
    """The function `name` of `source`, whose globals are `scope`."""
    defined: dict[str, Any] = dict(scope)
    exec(compile(source, f"<jitkern {name}>", "exec"), defined)
    function: FunctionType = defined[name]
    return function


def renamed(
    function: FunctionType, name: str, first: int, parameters: Sequence[str]
) -> Callable[..., Any]:
    """With a kernel's names on its parameters, so that Python itself matches keywords to them.

    The user's text is thus never in the source. No other variable can be taken for one of them.
    """
    names = [f"<{variable}>" for variable in function.__code__.co_varnames]
    names[first : first + len(parameters)] = parameters
    function.__code__ = function.__code__.replace(co_varnames=tuple(names))
    function.__qualname__ = name
    return function
