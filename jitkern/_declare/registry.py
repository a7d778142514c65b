"""The owner of all declarations: those made so far, and the loading of modules that make more."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from jitkern._base.errors import JitkernError
from jitkern._base.memo import Memo

if TYPE_CHECKING:
    from jitkern._declare.kernel import Kernel

BUILT_IN = "jitkern._builtin"
ENTRY_POINT_GROUP = "jitkern.kernels"


class Family:
    """The kernels of a built-in op, of which a call picks some by the arch and its inputs.

    A *use* of the op is a dtype and a value for each trait. It outlives tiles, files and helpers,
    so it is all that replay trusts of a row from another arch or an older revision. A helper is a
    kernel with no dtype, and belongs to every use.
    """

    def __init__(
        self,
        traits: Sequence[str] = (),
        revision: int = 1,
        once_unrecorded: Sequence[Mapping[str, Any]] = (),
        is_backward: bool = False,
    ) -> None:
        self.traits = traits  # the constants that the caller's inputs decide
        self.revision = revision  # raise it when a call may need a variant that it did not before
        self.once_unrecorded = once_unrecorded  # uses that older revisions left out of manifests
        self.is_backward = is_backward  # whether only gradients need it


# The module whose import made each adoption, and the way to undo it.
adoptions: list[tuple[str | None, Callable[[], None]]] = []
declared: list["Kernel"] = []
families: dict[str, Family] = {}
_loaded: Memo[tuple[str, Path], None] = Memo()


def known_kernels() -> list["Kernel"]:
    """The built-in kernels, and all others that have been declared so far."""
    import_module(BUILT_IN)
    return list(declared)


def discover(modules: Sequence[str]) -> list["Kernel"]:
    """The known kernels, with those that installed packages announce and `modules` declare."""
    from importlib.metadata import entry_points

    known_kernels()
    for point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            point.load()
        except (Exception, SystemExit) as error:
            raise JitkernError(f"cannot load the kernels of {point.value}: {error!r}") from None
    for module in modules:
        load(module, Path.cwd())
    return known_kernels()


def load(module: str, folder: Path) -> None:
    """Run a module or a `.py` file for its declarations. Raises `ValueError` with the cause."""
    _loaded.once((module, folder), lambda: _load(module.strip(), folder))


def _load(module: str, folder: Path) -> None:
    from jitkern._declare.loading import home_of, run_module

    before, name = len(declared), home_of(module, folder)
    if os.path.isabs(name) and any(k._module == name for k in declared):
        return  # it may be the very script that is calling `warm`
    try:
        scope = run_module(module, folder)
    except SystemExit:
        guard = 'put that under `if __name__ == "__main__":`'
        raise ValueError(f"{module} exits as it is imported; {guard}") from None
    except Exception as error:
        raise ValueError(f"cannot import {module} ({type(error).__name__}: {error})") from error
    has_kernels = declared[before:] or any(f"{k._module}.".startswith(f"{name}.") for k in declared)
    if not (has_kernels or any(map(_leads_to_kernels, scope.values()))):  # loaded before it
        raise ValueError(f"{module} ({scope.get('__file__')}) declares no kernel as it is imported")


def _leads_to_kernels(value: object) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    packages = {k._module.partition(".")[0] for k in declared if k._module and not k._is_built_in}
    return any(value is k for k in declared) or str(home).partition(".")[0] in packages


@contextmanager
def temporary_declarations() -> Iterator[None]:
    """Undo the declarations and adoptions made inside, unless their module stays imported."""
    kernels, adopted = len(declared), len(adoptions)
    try:
        yield
    finally:
        declared[kernels:] = [k for k in declared[kernels:] if k._module in sys.modules]
        for module, undo in reversed(adoptions[adopted:]):
            if module not in sys.modules:
                adoptions.remove((module, undo))
                undo()
