"""Where a kernel came from, so that another process can find it again."""

import importlib.util
import os
import sys
from contextlib import suppress
from pathlib import Path
from types import FrameType

# The module or script whose import declares each op.
declared_in: dict[str, str] = {}


def declaring_module(frame: FrameType) -> str | None:
    """A module's name, or a script's absolute path. `None` if no import would declare it."""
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
    return os.path.abspath(file) if file and os.path.isfile(file) else None


def is_built_in(module: str) -> bool:
    return module.startswith("jitkern.")


def module_file(module: str) -> Path | None:
    """Found with no import, since a library may need torch or a GPU to be imported."""
    top, *rest = module.split(".")
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            if not rest:
                return Path(spec.origin) if spec.origin and spec.has_location else None
            for folder in spec.submodule_search_locations or ():
                for tail in (".py", "/__init__.py"):
                    if os.path.isfile(path := Path(folder, "/".join(rest) + tail)):
                        return path
    return None


def still_holds(file: Path, function: str) -> bool:
    """Whether `file` has the text of `function`, however deep that is indented."""

    def plain(text: str) -> str:
        return "\n".join(line.strip() for line in text.split("\n"))

    try:
        text = importlib.util.decode_source(file.read_bytes())
    except (OSError, ValueError, SyntaxError):
        return False
    return f"\n{plain(function.strip())}\n" in f"\n{plain(text)}\n"
