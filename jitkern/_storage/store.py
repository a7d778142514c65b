"""One cache directory: where entries lie, and how they are read, published and removed.

    v1/<arch>/<op>/<dtype>-<tile>-<digest>/<compiler>-<version>.jkc
    v1/locks/<digest>.lock
    v1/owners/<digest>, v1/owners/received
    v1/trusted/<id>/<sha256>
    v1/tmp/<random>.part

A key has a folder of its own, so finding another compiler's entry never lists the whole cache.
"""

import errno
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from jitkern._base.errors import DamagedEntry, JitkernError
from jitkern._base.locking import importing
from jitkern._base.settings import NO_HOME, Settings
from jitkern._model.entry import MAX_BYTES, Entry, decode
from jitkern._model.key import FORMAT, artifact_digest, digest

R = TypeVar("R")

ROOT = f"v{FORMAT}"

# A write takes milliseconds, so a partial file this old has lost its writer.
DEBRIS_SECONDS = 600

_TRANSIENT = frozenset({errno.ESTALE, errno.EBUSY, errno.EIO, errno.EAGAIN})
_RETRY_PAUSES = (0.0, 0.01, 0.05, 0.2)
_ARCH_FOLDER = r"sm_\d+"
_KEY_FOLDER = r"[^/]+-[0-9a-f]{32}"
_ENTRY_NAME = rf"{ROOT}/{_ARCH_FOLDER}/[^/]+/{_KEY_FOLDER}/[^/]+\.jkc"
_RECEIVED = "received"
_PARTIAL = r"[0-9a-f]{32}\.part"


def _retrying(action: Callable[[], R], errors: frozenset[int] = _TRANSIENT) -> R:
    for pause in _RETRY_PAUSES:
        try:
            return action()
        except OSError as error:
            if error.errno not in errors:
                raise
        time.sleep(pause)
    return action()


def _children(folder: str | Path) -> list[str]:
    try:
        return sorted(_retrying(lambda: os.listdir(folder)))
    except (FileNotFoundError, NotADirectoryError):
        return []


def digest_of(path: Path) -> str:
    return path.parts[-2].rpartition("-")[2]


def folder_name(recipe: Mapping[str, Any]) -> str:
    leaf = f"{recipe['dtype']}-{recipe['tile']}-{digest(recipe)}"
    return f"{ROOT}/{recipe['arch']}/{recipe['op']}/{leaf}"


def entry_name(recipe: Mapping[str, Any], compiler_version: str) -> str:
    """Where an entry lies within a cache, a bundle or the shared tier."""
    return f"{folder_name(recipe)}/{recipe['compiler']}-{compiler_version}.jkc"


def is_entry_name(name: str) -> bool:
    """Whether an entry may lie there. No such name leads out of the cache."""
    if not re.fullmatch(_ENTRY_NAME, name) or not name.isprintable():
        return False
    return all(part not in (".", "..") and len(part.encode()) < 256 for part in name.split("/"))


def newest_first(files: Iterable[str]) -> list[str]:
    """The entries among the files of one key's folder, by their compiler's version."""
    entries = [file for file in files if file.endswith(".jkc")]
    return sorted(entries, key=lambda file: list(map(int, re.findall(r"\d+", file))), reverse=True)


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise DamagedEntry(f"it is larger than {MAX_BYTES >> 20} MiB")


def decode_named(data: bytes, name: str) -> Entry:
    """The entry in `data`, which must be the one that belongs at `name`."""
    entry = decode(data)
    with suppress(AttributeError, KeyError, TypeError):
        if entry_name(entry.recipe, entry.compiler_version) == name:
            named = artifact_digest(entry.recipe)
            if named is not None and named != hashlib.sha256(entry.cubin).hexdigest():
                raise DamagedEntry("it is not the artifact that its key names")
            return entry
    raise DamagedEntry("it holds another key's entry")


class Store:
    """A cache directory. A storage failure is an `OSError`, for the caller to judge."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._root = directory / ROOT

    def __str__(self) -> str:
        return str(self.directory)

    def path(self, recipe: Mapping[str, Any], compiler_version: str) -> Path:
        return self.directory / entry_name(recipe, compiler_version)

    def name(self, path: Path) -> str:
        return "/".join(path.parts[len(self.directory.parts) :])

    def lock_path(self, recipe: Mapping[str, Any]) -> Path:
        return self._root / "locks" / f"{digest(recipe)}.lock"

    def versions(self, recipe: Mapping[str, Any]) -> list[Path]:
        """The key's entries from every compiler version, newest first."""
        folder = self.directory / folder_name(recipe)
        return [folder / file for file in newest_first(_children(folder))]

    def has_arch(self, name: str) -> bool:
        return os.path.isdir(self._root / name)

    def paths(self, only_op: str | None = None) -> Iterator[Path]:
        """Every file that lies where an entry would, sound or not."""
        for arch in _children(self._root):
            if re.fullmatch(_ARCH_FOLDER, arch):
                for op in [only_op] if only_op else _children(self._root / arch):
                    yield from self._paths_of_op(self._root / arch / op)

    def _paths_of_op(self, op: Path) -> Iterator[Path]:
        for key in _children(op):
            if re.fullmatch(_KEY_FOLDER, key):
                files = _children(f"{op}/{key}")
                yield from (op.joinpath(key, file) for file in files if file.endswith(".jkc"))

    def read(self, path: Path) -> Entry | None:
        """The entry at `path`, or `None` if there is none. Raises `DamagedEntry`."""

        def read_bytes() -> bytes:
            check_size(path.stat().st_size)
            return path.read_bytes()

        try:
            return decode_named(_retrying(read_bytes), self.name(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def status(self, path: Path) -> os.stat_result | None:
        """The file's status, or `None` if another process has removed it."""
        try:
            return _retrying(path.stat)
        except FileNotFoundError:
            return None

    def mark_used(self, path: Path) -> None:
        """Touch the entry. Eviction goes by modification time, which a backup leaves alone."""
        with suppress(OSError):  # the cache may be read-only
            os.utime(path)

    def claim(self, path: Path, owner: str) -> None:
        """Note which declaration uses an entry, so that another project's `prune` spares it.

        The key cannot say, since it leaves out where a project lies.
        """
        with suppress(OSError):  # the cache may be read-only
            if owner and owner not in self.owners(path):
                self._append(digest_of(path), f"{owner} {path.name}")

    def owners(self, path: Path) -> set[str]:
        lines = self._lines(digest_of(path))
        return {line.partition(" ")[0] for line in lines if line.endswith(f" {path.name}")}

    def receive(self, entry: Entry) -> None:
        """Publish an entry that was built elsewhere, by a project that may not be here."""
        path = self.publish(entry)
        with suppress(OSError):
            self._append(_RECEIVED, digest_of(path))

    def received(self) -> Callable[[Path], bool]:
        digests = set(self._lines(_RECEIVED))
        return lambda path: digest_of(path) in digests

    def trust(self, name: str, sha256: str, rank: int = 0) -> None:
        """Let workers load host code. No bundle and no shared tier can carry this mark."""
        os.makedirs(folder := self._root / "trusted" / name, exist_ok=True)
        (folder / sha256).touch()
        if rank:
            (folder / sha256).write_text(str(rank))

    def trusted(self, name: str) -> dict[str, int]:
        """The digest of each entry with this id, and its rank. The highest is tried first."""
        folder = self._root / "trusted" / name
        texts = {mark: (folder / mark).read_bytes() for mark in _children(folder)}
        return {mark: int(text) if text.isdigit() else 0 for mark, text in texts.items()}

    def _lines(self, name: str) -> list[str]:
        try:
            with open(f"{self._root}/owners/{name}", errors="replace") as file:
                return file.read().splitlines()
        except FileNotFoundError:
            return []

    def _append(self, name: str, line: str) -> None:
        os.makedirs(f"{self._root}/owners", exist_ok=True)
        with open(f"{self._root}/owners/{name}", "a") as file:
            file.write(f"{line}\n")

    def publish(self, entry: Entry) -> Path:
        if len(data := entry.encode()) > MAX_BYTES:  # nothing would read it
            what = f"the entry for {entry.recipe['op']} has {len(data)} bytes"
            raise OSError(errno.EFBIG, f"{what}, and one may be at most {MAX_BYTES >> 20} MiB")
        path = self.path(entry.recipe, entry.compiler_version)
        # Eviction removes empty folders, perhaps while we are making them or about to use them.
        _retrying(lambda: self._write(path, data), _TRANSIENT | {errno.ENOENT, errno.EEXIST})
        self.sweep()
        return path

    def _write(self, path: Path, data: bytes) -> None:
        with importing:
            from jitkern._base.files import replacing

        partial = self._root / "tmp" / f"{os.urandom(16).hex()}.part"
        os.makedirs(partial.parent, exist_ok=True)
        with replacing(path, partial) as file:
            file.write(data)
            os.makedirs(path.parent, exist_ok=True)

    def remove(self, path: Path) -> None:
        _retrying(lambda: path.unlink(missing_ok=True))
        with suppress(OSError):
            os.rmdir(folder := os.path.dirname(path))
            with suppress(OSError):
                os.unlink(f"{self._root}/owners/{digest_of(path)}")
            for _ in range(2):  # the op's folder and the arch's
                os.rmdir(folder := os.path.dirname(folder))

    def sweep(self) -> None:
        """Remove what killed writers left. Lock files stay, since one may be in use."""
        with suppress(OSError):
            for name in _children(self._root / "tmp"):
                path = self._root / "tmp" / name
                with suppress(OSError):
                    old = time.time() - path.stat().st_mtime > DEBRIS_SECONDS
                    if old and re.fullmatch(_PARTIAL, name):
                        path.unlink()


def local_stores(settings: Settings) -> list[Store]:
    """The directories that a worker looks in, in order."""
    return [Store(path) for path in (*settings.cache_layers, settings.cache_dir) if path]


def cache_store(settings: Settings) -> Store:
    """The cache, for work that cannot do without one."""
    if (directory := settings.cache_dir) is None:
        raise JitkernError(f"there is no cache: {NO_HOME}")
    if directory.exists() and not directory.is_dir():
        raise JitkernError(f"the cache {directory} is not a directory")
    return Store(directory)
