"""`JITKERN_ADOPT`: adopts each library that it names, as soon as that library is imported.

`jitkern.pth` brings every Python process here at start-up if the variable is set, so this module
imports little, and never the libraries themselves.
"""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from jitkern._base.environment import ADOPT, chosen, ecosystem_names


def chosen_names() -> list[str]:
    return chosen(ADOPT, ecosystem_names())


def pass_on(name: str) -> Callable[[], None]:
    """Make the processes that this one starts adopt `name` too. Returns the way to undo that."""
    before, names = os.environ.get(ADOPT), chosen_names()
    if name not in names:
        os.environ[ADOPT] = ",".join([*names, name])

    def undo() -> None:
        os.environ.pop(ADOPT, None)
        os.environ.update({} if before is None else {ADOPT: before})

    return undo


def watch() -> None:
    try:
        names = chosen_names()
    except ValueError as error:
        # Raising here would stop pip and every other script. Importing a library raises instead,
        # so that no worker goes on unadopted.
        print(f"jitkern: {error}", file=sys.stderr)
        names = ecosystem_names()
    for name in names:
        for library in import_module(f"jitkern._adopt.{name}").LIBRARIES:
            after_import(library, partial(_adopt, name))


def _adopt(name: str, library: ModuleType) -> None:
    import_module(f"jitkern._adopt.{name}.adoption").adopt(owner=__name__)


def after_import(module: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with a module as soon as it has been imported, which may be now."""
    if loaded := sys.modules.get(module):
        action(loaded)
    else:
        _watcher.actions.setdefault(module, []).append(action)
        if _watcher not in sys.meta_path[:1]:  # ahead of any hook that has come since
            sys.meta_path[:] = [_watcher, *(one for one in sys.meta_path if one is not _watcher)]


class _Watcher:
    """An import hook that leaves finding a module to the others, and acts once it has run.

    There is one for all modules, since each hook slows every import.
    """

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.actions:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_act(module: ModuleType) -> None:
                chosen_names()  # before the module runs, since a library may not survive a retry
                run(module)
                for action in list(self.actions[name]):
                    action(module)

            vars(spec.loader)["exec_module"] = run_and_act
        return spec


_watcher = _Watcher()
