"""Imports a Python kernel source from its snapshot, and from nowhere else."""

import ast
import builtins
import importlib
import importlib.abc
import importlib.machinery
import linecache
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from jitkern._model.key import Snapshot

# Under a package of their own, files named `copy.py` or `select.py` shadow nothing.
_ROOT = "jitkern_source"


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, files: Snapshot, trees: Mapping[str, ast.Module]) -> None:
        self._files, self._trees = files, trees
        self._names = {module_name(name): name for name in files}

    def _is_package(self, module: str) -> bool:
        below = any(name.startswith(f"{module}.") for name in self._names)
        return below or self._names.get(module, "").endswith("/__init__.py")

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        package = self._is_package(fullname)
        if package or fullname in self._names:
            return importlib.machinery.ModuleSpec(fullname, self, is_package=package)
        return None

    def exec_module(self, module: ModuleType) -> None:
        if name := self._names.get(module.__name__):
            text = self._files[name]
            # Triton reads a function's source through linecache. `splitlines` would also break at
            # a form feed or U+2028, where Python's own line numbers do not.
            lines = [f"{line}\n" for line in text.split("\n")]
            linecache.cache[name] = (len(text), None, lines, name)
            module.__file__ = name
            module.__dict__["__builtins__"] = {**vars(builtins), "__import__": self._import}
            exec(compile(self._trees.get(name, text), name, "exec"), module.__dict__)

    def _import(
        self, name: str, scope: Any = None, local: Any = None, members: Any = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if not level and top != "triton" and self.find_spec(f"{_ROOT}.{top}", None):
            module = __import__(f"{_ROOT}.{name}", scope, local, members)
            return module if members else sys.modules[f"{_ROOT}.{top}"]
        if level or top == "triton" or top in sys.stdlib_module_names:
            return __import__(name, scope, local, members, level)
        raise ImportError(
            f"a kernel source may import Triton, the standard library and project files, which "
            f"the cache tracks, but {name!r} is none of them. Move host code to another file, or "
            f"add the module's folder to include_dirs."
        )


def module_name(file_name: str) -> str:
    stem = file_name.removesuffix(".py").removesuffix("/__init__")
    return f"{_ROOT}.{stem.replace('.', '_').replace('/', '.')}"


@contextmanager
def importable(files: Snapshot, trees: Mapping[str, ast.Module] = {}) -> Iterator[None]:
    """Inside, each file is found under its `module_name`. `trees` run in the place of texts."""
    importer = _Importer(files, trees)
    sys.meta_path.insert(0, importer)
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
        for name in [name for name in sys.modules if name.partition(".")[0] == _ROOT]:
            del sys.modules[name]


@contextmanager
def imported(files: Snapshot, trees: Mapping[str, ast.Module] = {}) -> Iterator[ModuleType]:
    """The snapshot's first file as a module, which is forgotten afterwards."""
    with importable(files, trees):
        yield importlib.import_module(module_name(next(iter(files))))
