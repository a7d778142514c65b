"""A snapshot of a kernel's source and of every project file that it includes or imports.

The key hashes the snapshot and the compiler is given nothing else, so the two cannot disagree.
Files go by relative names, which stay the same when the project moves. A hit makes the snapshot
too, so the thorough readers are imported only for a source that needs them.
"""

import ast
import os
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from jitkern._base.errors import CompileError
from jitkern._base.locking import importing
from jitkern._model.key import Snapshot

MAX_FILE_BYTES = 16 << 20
MAX_FILES = 4096

Sources = tuple[Snapshot, Sequence[str]]  # with the variables whose values reach the kernel


def read_file(path: Path) -> str | None:
    """The text of a file, which may lie in a zip archive, or `None` if there is none."""
    try:
        status = os.stat(path)
    except NotADirectoryError:
        return _read_zipped(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return _decoded(path, status.st_size, lambda: path.read_text(encoding="utf-8"))


def _read_zipped(path: Path) -> str | None:
    with importing:
        import zipfile

    archive = next(folder for folder in path.parents if folder.exists())
    with suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(archive) as files:
        member = files.getinfo(os.path.normpath(path.relative_to(archive)))
        file = zipfile.Path(files, member.filename)
        return _decoded(path, member.file_size, lambda: file.read_text(encoding="utf-8"))
    return None


def _decoded(path: Path, size: int, read: Callable[[], str]) -> str:
    if size > MAX_FILE_BYTES:
        raise CompileError(f"{path}: a kernel source may be at most {MAX_FILE_BYTES >> 20} MiB")
    try:
        return read().removeprefix("\ufeff")
    except (OSError, UnicodeDecodeError) as error:
        raise CompileError(f"cannot read kernel source {path}: {error}") from None


def is_file(path: Path) -> bool:
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except NotADirectoryError:
        return _read_zipped(path) is not None
    except (OSError, ValueError):
        return False


def add_file(files: Snapshot, name: str, path: Path) -> str:
    if len(files) >= MAX_FILES:
        raise CompileError(f"{path}: a kernel may use at most {MAX_FILES} files")
    if (text := read_file(path)) is None:
        raise CompileError(f"cannot read kernel source {path}: there is no such file")
    files[name] = text
    return text


def parse(name: str, text: str) -> ast.Module:
    try:
        return ast.parse(text, name)
    except (SyntaxError, ValueError) as error:
        line, cause = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        raise CompileError(f"{name}:{line}: {cause}") from None
