"""Where a kernel came from, so that another process can find it again."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import FrameType


def declaring_module(frame: FrameType) -> str | None:
    """The module, or script's absolute path, whose import runs `frame`. `None` if none does."""
    caller = frame.f_globals
    while frame.f_code.co_name != "<module>":
        if frame.f_back is None:
            return None
        frame = frame.f_back
    if frame.f_globals is not caller and frame.f_globals.get("__name__") == "__main__":
        return None  # a library declared it on demand, while the program ran
    spec, file = frame.f_globals.get("__spec__"), frame.f_globals.get("__file__")
    if spec and spec.name != "__main__" and (spec.name in sys.modules or module_file(spec.name)):
        return str(spec.name)
    return os.path.realpath(file) if file and os.path.isfile(file) else None


def module_file(module: str, folders: Sequence[Path] = ()) -> Path | None:
    """Find a module's file without importing it, since the import may need torch or a GPU.

    `folders` are searched first, as the folder of a worker's script is.
    """
    top, *rest = module.split(".")
    with suppress(ImportError, ValueError):
        local = PathFinder.find_spec(top, [*map(str, folders), *sys.path]) if folders else None
        if spec := local or importlib.util.find_spec(top):
            if not rest:
                return Path(spec.origin) if spec.origin and spec.has_location else None
            # A namespace package has no file, and takes its modules from every folder.
            places = [] if spec.origin else [folder / top for folder in folders]
            for folder in (*places, *(spec.submodule_search_locations or ())):
                for tail in (".py", "/__init__.py"):
                    if os.path.isfile(path := Path(folder, "/".join(rest) + tail)):
                        return path
    return None


@cache
def holds_wheels(folder: str) -> bool:
    """Whether packages are installed there, as they are in the folder of `pip install --target`."""
    return folder.endswith("-packages") or any(Path(folder).glob("*.dist-info"))
