"""The changes that one adoption makes to a library, each made as its module is imported."""

import functools
import inspect
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from jitkern._adopt._shared.startup import after_import, pass_on
from jitkern._base.errors import JitkernError
from jitkern._base.events import records_everything, warn_once
from jitkern._base.locking import importing

Original = Callable[..., Any]  # what a replacement is given first

_active: dict[str, "Patches"] = {}


class Patches(ExitStack):
    """Closing it undoes them all, as the pytest fixture does."""

    owner: str | None = None  # the module whose import asked for them

    def set(self, holder: object, name: str, value: object) -> None:
        if name in vars(holder):
            self.callback(setattr, holder, name, vars(holder)[name])
        else:
            self.callback(delattr, holder, name)
        setattr(holder, name, value)

    def set_variable(self, name: str, value: str) -> None:
        if name in os.environ:
            self.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            self.callback(os.environ.pop, name, None)
        os.environ[name] = value

    def when_imported(self, module: str, action: Callable[[ModuleType], object]) -> None:
        def act(loaded: ModuleType) -> None:
            with importing:
                if self in _active.values():
                    action(loaded)

        after_import(module, act)

    def wrap(self, place: str, replacement: Callable[..., Any], optional: bool = False) -> None:
        """Send the calls of `module:name` or `module:Class.name` to `replacement(original, ...)`.

        If this version of the library has no such function, `optional` makes that only a warning.
        """
        module, _, path = place.partition(":")
        *holders, name = path.split(".")

        def replace(loaded: ModuleType) -> None:
            try:
                holder = functools.reduce(getattr, holders, loaded)
                before = vars(holder)[name]
            except (AttributeError, KeyError):
                problem = f"jitkern cannot see {module} compile: this version has no {path}"
                if optional:
                    return warn_once(place, problem)
                raise JitkernError(f"{problem}. Upgrade jitkern.") from None
            original = getattr(before, "__func__", before)

            @functools.wraps(original)
            def wrapper(*args: Any, **options: Any) -> Any:
                if options:  # by position, so that a replacement may name them as it likes
                    call = inspect.signature(original).bind(*args, **options)
                    args, options = call.args, call.kwargs
                return replacement(original, *args, **options)

            self.set(holder, name, wrapper if original is before else type(before)(wrapper))

        self.when_imported(module, replace)


def begin(name: str, owner: str | None) -> Patches | None:
    """Start an adoption, unless it has begun. `owner` is the module that asks for it."""
    if _active.setdefault(name, patches := Patches()) is not patches:
        return None
    patches.callback(_active.pop, name)
    patches.callback(pass_on(name))
    patches.owner = owner
    return patches


@contextmanager
def temporary_adoptions() -> Iterator[None]:
    """Undo the adoptions made inside, unless the module that asked for them stays imported."""
    before = list(_active.values())
    try:
        yield
    finally:
        for patches in reversed([one for one in _active.values() if one not in before]):
            if patches.owner not in sys.modules:
                patches.close()


def is_recording() -> bool:
    """For the moment of an import, which a bad setting must not fail. A look-up will report it."""
    try:
        return records_everything()
    except ValueError:
        return False


def can_write(folder: Path) -> bool:
    """Whether this user may write in the folder, or make it."""
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return folder.is_absolute() and existing.is_dir() and os.access(existing, os.W_OK)


def use_temporary_folder(variable: str, prefix: str) -> None:
    """For a library whose default folder is in a home that this user cannot write."""
    if variable not in os.environ:
        os.environ[variable] = os.path.join(tempfile.gettempdir(), f"{prefix}_uid_{os.getuid()}")
