"""The Python that an engine's saved work rests on, as a digest of each package.

An engine checks only the files whose functions it traced. That misses a constant from another file,
and whatever a layer's `__init__` or a plug-in decided.
"""

import os
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

from jitkern._base.origins import holds_wheels, module_file
from jitkern._compilers.builds import build_of, file_sha256

_KEYED_OTHERWISE = ("jitkern", "torch", "triton")
_SCRIPTS = ("__main__", "__mp_main__")


def digests(modules: Iterable[str]) -> dict[str, str]:
    """Of the package that holds each module. A script goes by `__main__`."""
    tops = {name: name.partition(".")[0] for name in modules}
    ignored = {*_KEYED_OTHERWISE, *sys.stdlib_module_names}
    names = {_package_of(name) for name, top in tops.items() if top not in ignored}
    return {name: digest for name in sorted(names) if (digest := _digest(name, ()))}


def edited(recorded: Mapping[str, str], folders: Sequence[Path] = ()) -> list[str]:
    """`folders` are for a check, which has not imported the program, and so cannot see a script."""
    seen = (name for name in recorded if not (folders and name in _SCRIPTS))
    return [name for name in seen if _digest(name, tuple(folders)) != recorded[name]]


def programs_own() -> list[str]:
    """The imported modules that no wheel has installed."""
    standard, found = sysconfig.get_path("stdlib"), []
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name not in _SCRIPTS and os.path.dirname(file) != standard:
            depth = name.count(".") + file.endswith("/__init__.py")
            root = file.rsplit("/", depth + 1)[0]
            if file.startswith(f"{root}/{name.replace('.', '/')}") and not holds_wheels(root):
                found.append(name)
    return found


def _package_of(module: str) -> str:
    """The outermost that has a file, which a namespace package has not."""
    if module in _SCRIPTS:
        return _SCRIPTS[0]
    parts = module.split(".")
    names = (".".join(parts[:count]) for count in range(1, len(parts)))
    return next((name for name in names if _file_of(name, ())), module)


def _file_of(module: str, folders: Sequence[Path]) -> Path | None:
    if file := getattr(sys.modules.get(module), "__dict__", {}).get("__file__"):
        return Path(file) if os.path.isfile(file) else None
    return module_file(module, folders)


@cache
def _digest(module: str, folders: tuple[Path, ...]) -> str | None:
    if (file := _file_of(module, folders)) is None:
        return None
    if file.name == "__init__.py":
        return build_of(file.parent, (".py",)).digest
    return file_sha256(str(file))[:12]
