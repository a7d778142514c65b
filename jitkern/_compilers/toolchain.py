"""What the cache asks of a compiler, and the finding of one without importing or running it.

Every hit does this, so it reads a usual wheel's version off the name of its `.dist-info` folder.
`importlib.metadata` takes milliseconds over it, and is left for the unusual cases.
"""

import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Self

from jitkern._base.errors import CompilerMissing
from jitkern._base.locking import importing
from jitkern._base.memo import Memo
from jitkern._model.entry import Entry
from jitkern._model.key import ARTIFACT_FORMAT, Key
from jitkern._model.kinds import KINDS

TOOLCHAINS = "triton", "nvrtc"  # the folders beside this file; each is also the name of a kind
METADATA = ".dist-info"

Wheels = dict[str, Path]  # the folder of each one's metadata, by its name with underscores
Tools = dict[str, Any]  # all that a back end is told of this machine, as JSON

_classes: dict[str, type["Toolchain"]] = {}
_installed: Memo[str, Any] = Memo()


class Toolchain:
    """An installed compiler. Kinds name a subclass, and their back ends build with its `tools`."""

    name: str
    backend: str  # the module that loads it in the compiler's process
    probe: tuple[str, dict[str, Any], str]  # the file, options and text of a kernel for `doctor`
    import_path: tuple[Path, ...] = ()  # what the compiler's process must search first

    def __init_subclass__(cls) -> None:
        _classes[cls.name] = cls

    @classmethod
    def find(cls) -> Self | None:
        raise NotImplementedError

    @classmethod
    def installed(cls) -> Self | None:
        def find() -> Self | None:
            with importing:
                return cls.find()

        found: Self | None = _installed.once(cls.name, find)
        return found

    def versions(self) -> Iterator[str]:
        """Each version that it may give an entry, the usual one first."""
        raise NotImplementedError

    def tools(self) -> Tools:
        return {"version": next(self.versions())}

    def objection(self, entry: Entry) -> str | None:
        """Why a binary that has one of its `versions` is still not what it would build."""
        return None

    def may_stand_in(self, key: Key, entry: Entry, is_last_resort: bool) -> bool:
        """Whether another version's binary will do. It is a last resort if only it can load."""
        return True


def toolchain(kind: str) -> Toolchain | None:
    """The installed compiler for a kind of entry."""
    if (name := KINDS[kind].toolchain) is None:
        return None
    if name not in _classes:
        with importing:
            importlib.import_module(f"{__package__}.{name}")
    return _classes[name].installed()


def installed_version(kind: str) -> str | None:
    return next(installed_versions(kind), None)


def installed_versions(kind: str) -> Iterator[str]:
    if KINDS[kind].toolchain is None:
        yield ARTIFACT_FORMAT
    elif found := toolchain(kind):
        yield from found.versions()


def missing_compiler(key: Key, cause: str = "is not installed") -> CompilerMissing:
    return CompilerMissing(
        f"{key} is not in the cache, and {key.kind.toolchain} {cause}. "
        f"Install {key.kind.install}, or use a cache warmed where it is installed."
    )


def package_of(module: str) -> Path | None:
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(module)
        if spec and not getattr(spec, "origin", None):  # a proxy has taken the module's place
            spec = PathFinder.find_spec(module)
        if spec and spec.origin:
            return Path(spec.origin).parent
    return None


def installed_wheels(folders: list[str] | None = None) -> Wheels:
    """The first on `sys.path` of each wheel that may be part of a compiler."""
    found: Wheels = {}
    for folder in folders or sys.path:
        with suppress(OSError):
            found = _wheels_in(os.path.abspath(folder), os.stat(folder or ".").st_mtime_ns) | found
    return found


@lru_cache
def _wheels_in(folder: str, modified: int) -> Wheels:
    names = [name for name in os.listdir(folder) if "cuda" in name or "triton" in name]
    ours = (name for name in names if name.endswith(METADATA))
    return {name.partition("-")[0]: Path(folder, name) for name in ours}


def release_of(wheel: Path) -> str:
    return wheel.stem.partition("-")[2]


def version_of(package: Path, wheels: Wheels, *usual_names: str) -> str:
    """The version of the distribution that installed `package`, with its name if unusual."""
    for wheel in filter(None, map(wheels.get, usual_names)):
        if wheel.parent == package.parent and release_of(wheel).replace(".", "").isdecimal():
            return release_of(wheel)
    from importlib import metadata

    # The likely ones first, as reading every RECORD is slow.
    folders = sorted(package.parent.glob(f"*{METADATA}"), key=lambda f: package.name not in f.name)
    for found in map(metadata.Distribution.at, folders):
        if f"\n{package.name}/__init__.py," in f"\n{found.read_text('RECORD')}":
            name = re.sub(r"[\W_]+", "_", found.name.lower())
            return found.version if name in usual_names else f"{found.version}-{name}"
    for name in usual_names:  # an editable install lies apart from its metadata
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    files = [package / "_version.py", package / "__init__.py"]
    text = "".join(file.read_text() for file in files if file.is_file())
    stated = re.search(r"""__version__ = ['"]([\w.+]+)""", text)
    return f"{stated[1] if stated else 0}-unpackaged"
