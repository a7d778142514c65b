"""Stand-ins for other packages. `finder.py` imports each folder here under its own name."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, ParamSpec, TypeVar

from jitkern._base.environment import PROVIDE

P = ParamSpec("P")
R = TypeVar("R")


def lacks(name: str) -> str:
    package = name.partition(".")[0]
    return (
        f"{name} is not implemented by jitkern, which provides {package} here. "
        f"To use the real package, leave {package} out of {PROVIDE}."
    )


def refuse_attributes(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(lacks(f"{module}.{name}"))

    return refuse


def refuse_calls(name: str) -> Callable[..., NoReturn]:
    """For a function that hosts must be able to import, and need not call."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(lacks(name))

    return refuse


def naming_jitkern(function: Callable[P, R]) -> Callable[P, R]:
    """A caller may not know whose limit it has met."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except ValueError as error:
            raise ValueError(f"{error} (in jitkern, which {PROVIDE} puts here)") from None

    return call
