"""One cache directory: where entries lie, and how they are read, published and removed.

    v1/<arch>/<op>/<dtype>-<tile>-<digest>/<compiler>-<version>.jkc
    v1/locks/<digest>.lock
    v1/tmp/<random>.part

A key has a folder of its own, so finding another compiler's entry never lists the whole cache.
"""

import errno
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from jitkern._entry import MAX_BYTES, Entry, decode
from jitkern._errors import DamagedEntry
from jitkern._key import FORMAT, digest
from jitkern._settings import Settings

R = TypeVar("R")

# A write takes milliseconds, so a partial file this old has lost its writer.
DEBRIS_SECONDS = 600

_TRANSIENT = frozenset({errno.ESTALE, errno.EBUSY, errno.EIO, errno.EAGAIN})
_RETRY_PAUSES = (0.0, 0.01, 0.05, 0.2)
_KEY_FOLDER = re.compile(r".+-[0-9a-f]{32}")
_PARTIAL = re.compile(r"[0-9a-f]{32}\.part")


def _retrying(action: Callable[[], R], errors: frozenset[int] = _TRANSIENT) -> R:
    for pause in _RETRY_PAUSES:
        try:
            return action()
        except OSError as error:
            if error.errno not in errors:
                raise
        time.sleep(pause)
    return action()


def _children(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(_retrying(lambda: os.listdir(folder)))]
    except (FileNotFoundError, NotADirectoryError):
        return []


class Store:
    """Every method raises `OSError` when the storage fails; the caller decides what that means."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._root = directory / f"v{FORMAT}"

    def _folder(self, recipe: Mapping[str, Any]) -> Path:
        name = f"{recipe['dtype']}-{recipe['tile']}-{digest(recipe)}"
        return self._root.joinpath(recipe["arch"], recipe["op"], name)

    def path(self, recipe: Mapping[str, Any], compiler_version: str) -> Path:
        return self._folder(recipe) / f"{recipe['compiler']}-{compiler_version}.jkc"

    def lock_path(self, recipe: Mapping[str, Any]) -> Path:
        return self._root / "locks" / f"{digest(recipe)}.lock"

    def versions(self, recipe: Mapping[str, Any]) -> list[Path]:
        """The key's entries from every compiler version, newest first."""
        paths = [path for path in _children(self._folder(recipe)) if path.suffix == ".jkc"]
        return sorted(paths, key=lambda p: list(map(int, re.findall(r"\d+", p.stem))), reverse=True)

    def has_arch(self, name: str) -> bool:
        return os.path.isdir(self._root / name)

    def paths(self) -> Iterator[Path]:
        """Every file that lies where an entry would, sound or not."""
        for arch in _children(self._root):
            if re.fullmatch(r"sm_\d+", arch.name):
                for op in _children(arch):
                    for folder in _children(op):
                        if _KEY_FOLDER.fullmatch(folder.name):
                            yield from (p for p in _children(folder) if p.suffix == ".jkc")

    def read(self, path: Path) -> Entry | None:
        """The entry at `path`, or `None` if there is none. Raises `DamagedEntry`."""

        def read_bytes() -> bytes:
            if path.stat().st_size > MAX_BYTES:
                raise DamagedEntry(f"it is larger than {MAX_BYTES >> 20} MiB")
            return path.read_bytes()

        try:
            entry = decode(_retrying(read_bytes))
        except (FileNotFoundError, NotADirectoryError):
            return None
        if self.path(entry.recipe, entry.compiler_version) != path:
            raise DamagedEntry("it holds another key's entry")
        return entry

    def publish(self, entry: Entry) -> None:
        data = entry.encode()
        path = self.path(entry.recipe, entry.compiler_version)
        # ENOENT too: `clear` may remove a folder between our making it and using it.
        _retrying(lambda: self._write(path, data), _TRANSIENT | {errno.ENOENT})
        self.sweep()

    def _write(self, path: Path, data: bytes) -> None:
        partial = self._root / "tmp" / f"{os.urandom(16).hex()}.part"
        os.makedirs(partial.parent, exist_ok=True)
        try:
            with open(partial, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.makedirs(path.parent, exist_ok=True)
            os.replace(partial, path)
        except BaseException:
            with suppress(OSError):
                partial.unlink()
            raise

    def remove(self, path: Path) -> None:
        _retrying(lambda: path.unlink(missing_ok=True))
        with suppress(OSError):
            for folder in path.parents[:3]:
                folder.rmdir()

    def sweep(self) -> None:
        """Remove what killed writers left. Lock files stay, since one may be in use."""
        with suppress(OSError):
            for path in _children(self._root / "tmp"):
                with suppress(OSError):
                    old = time.time() - path.stat().st_mtime > DEBRIS_SECONDS
                    if old and _PARTIAL.fullmatch(path.name):
                        path.unlink()


def local_stores(settings: Settings) -> list[Store]:
    """The directories that a worker looks in, in order."""
    return [Store(settings.cache_dir)] if settings.cache_dir else []
