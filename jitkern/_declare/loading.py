"""Runs a user's module as a worker would import it, whether a flag or a manifest names it."""

import importlib.machinery
import os
import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any


def home_of(module: str, folder: Path) -> str:
    """A module's name or a script's real path, as its kernels know it."""
    is_script = module.endswith(".py")
    return os.path.realpath(folder / os.path.expanduser(module)) if is_script else module


def run_module(module: str, folder: Path) -> dict[str, Any]:
    """Run a module or a `.py` file, and return its globals.

    `folder`, and then the current directory, come before installed packages, as they would for a
    worker that was started there.
    """
    if module.endswith(".py"):
        with _searched_first([os.path.dirname(path := home_of(module, folder))]):
            return runpy.run_path(path)
    folders = list(dict.fromkeys([str(folder), os.getcwd()]))
    top = module.partition(".")[0]
    local = importlib.machinery.PathFinder.find_spec(top, folders)
    hidden = False  # by another module of that name, which this process has imported
    if local and local.origin and top in sys.modules:
        loaded = getattr(sys.modules[top], "__file__", None)
        hidden = not (loaded and os.path.samefile(loaded, local.origin))
    with _searched_first(folders), _set_aside(top) if hidden else nullcontext():
        return vars(import_module(module))


@contextmanager
def _searched_first(folders: Sequence[str]) -> Iterator[None]:
    """Put folders first on `sys.path`, and afterwards last, where they shadow nothing."""
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in folders:
            if folder in sys.path:
                sys.path.remove(folder)
            sys.path.append(folder)


@contextmanager
def _set_aside(package: str) -> Iterator[None]:
    def take() -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.partition(".")[0] == package]
        return {name: sys.modules.pop(name) for name in names}

    saved = take()
    try:
        yield
    finally:
        take()
        sys.modules.update(saved)
