"""Finds the kernels there are: built in, announced by packages, or declared by named modules."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType

from jitkern._base.errors import JitkernError
from jitkern._base.memo import Memo
from jitkern._declare.declaration import BUILT_IN
from jitkern._declare.kernel import Kernel, declared
from jitkern._model.dtypes import parse_dtype

ENTRY_POINT_GROUP = "jitkern.kernels"

_loaded: Memo[tuple[str, Path], None] = Memo()


def known_kernels() -> list[Kernel]:
    """The built-in kernels, and all others that have been declared so far."""
    import_module(BUILT_IN)
    return list(declared)


def choose(what: str, typed: Iterable[str], choices: Iterable[str]) -> set[str]:
    """The ops or dtypes that people mean by these lists. A public function stands for its ops."""

    def plain(name: str) -> str:
        return name.lower().replace("-", "_")

    known, chosen = sorted(set(choices)), set[str]()
    functions = import_module(BUILT_IN).FUNCTIONS if what == "op" else {}
    meant = {name: {*ops}.intersection(known) for name, ops in functions.items()}
    # An op's own name prevails, or a check would ask for more than `warm` once built under it.
    meant |= {plain(one): {other for other in known if plain(other) == plain(one)} for one in known}
    for word in (w for text in typed for w in re.findall(r"[^\s;,]+", text) or [""]):
        name = plain(word)
        with suppress(ValueError):
            name = parse_dtype(word) if what == "dtype" else name
        if not meant.get(name):
            names = ", ".join(dict.fromkeys([*known, *filter(meant.get, functions)]))
            raise ValueError(f"unknown {what} {word!r:.120}; choose from {names}")
        chosen |= meant[name]
    return chosen


def discover(modules: Sequence[str]) -> list[Kernel]:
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
    if os.path.isabs(name) and any(k.module == name for k in declared):
        return  # it may be the very script that is calling `warm`
    try:
        scope = run_module(module, folder)
    except SystemExit:
        guard = 'put that under `if __name__ == "__main__":`'
        raise ValueError(f"{module} exits as it is imported; {guard}") from None
    except Exception as error:
        raise ValueError(f"cannot import {module} ({type(error).__name__}: {error})") from error
    has_kernels = declared[before:] or any(f"{k.module}.".startswith(f"{name}.") for k in declared)
    if not (has_kernels or any(map(_leads_to_kernels, scope.values()))):  # loaded before it
        raise ValueError(f"{module} ({scope.get('__file__')}) declares no kernel as it is imported")


def _leads_to_kernels(value: object) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    packages = {k.module.partition(".")[0] for k in declared if k.module and not k.is_built_in}
    return any(value is k for k in declared) or str(home).partition(".")[0] in packages


@contextmanager
def temporary_declarations() -> Iterator[None]:
    """Undo the declarations made inside, unless their module stays imported."""
    before = len(declared)
    try:
        yield
    finally:
        declared[before:] = [k for k in declared[before:] if k.module in sys.modules]
