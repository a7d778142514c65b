"""Tells one build of an installed package from another, without reading all of its files.

A wheel's `RECORD` has the size and SHA-256 of each file, and an installer writes it last. So only a
file that has another size, or that was touched after it, is read.
"""

import binascii
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jitkern._base.settings import current_settings
from jitkern._model.key import FORMAT

_LARGE_BYTES = 4 << 20
_SETTLED_SECONDS = 2  # after which a write can no longer leave a file's time as it is
_REMEMBERED = f"v{FORMAT}/hashes"
_URL_SAFE = bytes.maketrans(b"+/", b"-_")


class Build:  # not a NamedTuple, since making one would slow every worker's first hit
    def __init__(self, digest: str, is_edited: bool) -> None:
        self.digest = digest  # the same wherever the same files lie
        self.is_edited = is_edited  # false only if every file is known to be as its wheel had it


def build_of(
    package: Path,
    endings: tuple[str, ...],
    skip: tuple[str, ...] = (),
    wheel: Path | None = None,
    searched: str = "",
) -> Build:
    """The build of the package's files that have one of `endings` and start with none of `skip`.

    Both apply to names such as `language/core.py`. `wheel` is its `.dist-info` folder, if known.
    A file that was removed counts as it was installed: it can fail a compile, but not change one.
    Outside the folder `searched`, a new file is used only if another was edited to name it.
    """
    root, (_, lines, installed) = f"{package}/", next(_records(package, wheel), (None, [], None))
    written, placed = (installed.st_mtime_ns, installed.st_ctime_ns) if installed else (-1, -1)
    recorded, hashes, folders = {}, {}, {""}

    def is_touched(status: os.stat_result) -> bool:
        if status.st_mtime_ns < written and status.st_ctime_ns <= placed:
            return False
        # Times that were set back or flattened leave a doubt, which is cheap to settle if small.
        return status.st_mtime_ns > written or status.st_size < _LARGE_BYTES

    for line in lines:
        name, _, rest = line.partition(",sha256=")
        if name.endswith(endings) and not name.startswith(skip):
            recorded[name], _, size = rest.partition("\n")[0].rstrip().partition(",")
            folders.add(name[: name.rfind("/") + 1])
            try:
                if is_touched(status := os.stat(root + name)) or str(status.st_size) != size:
                    hashes[name] = _as_recorded(root + name)
            except OSError:
                continue

    def added(folder: str) -> Iterator[str]:
        for entry in os.scandir(root + folder):
            name = folder + entry.name + "/" * entry.is_dir()
            if not (name in recorded or name in folders or name.startswith(skip)):
                if entry.is_dir() and entry.name != "__pycache__":
                    yield from added(name)
                elif name.endswith(endings) and entry.is_file():
                    yield name

    is_as_installed = recorded and hashes.items() <= recorded.items()
    for folder in [f for f in folders if f.startswith(searched) or not is_as_installed]:
        with suppress(OSError):
            if is_touched(os.stat(root + folder)):
                hashes.update((name, _as_recorded(root + name)) for name in added(folder))
    files = recorded | hashes
    text = "\n".join(map(" ".join, sorted(files.items())))
    return Build(hashlib.sha256(os.fsencode(text)).hexdigest()[:12], files != recorded)


def wheel_of(package: Path) -> Path | None:
    """The `.dist-info` folder of the wheel that installed a package."""
    return next((wheel for wheel, _, _ in _records(package, None)), None)


def _records(package: Path, wheel: Path | None) -> Iterator[tuple[Path, list[str], os.stat_result]]:
    """Its wheel, the `RECORD` split after each `<package>/` that starts a line, and its status."""
    for folder in _wheels_beside(package, wheel):
        with suppress(OSError, ValueError), open(folder / "RECORD", "rb") as file:
            text = "\n" + file.read().decode()
            if f"\n{package.name}/__init__.py," in text:
                yield folder, text.split(f"\n{package.name}/")[1:], os.fstat(file.fileno())


def _wheels_beside(package: Path, likeliest: Path | None) -> Iterator[Path]:
    if likeliest and likeliest.parent == package.parent:
        yield likeliest
    yield from sorted(package.parent.glob("*.dist-info"), key=lambda f: package.name not in f.name)


def _as_recorded(path: str) -> str:
    encoded = binascii.b2a_base64(bytes.fromhex(file_sha256(path)))
    return encoded.translate(_URL_SAFE, b"=\n").decode()


def file_sha256(path: str) -> str:
    """A file's hash. That of a large one is kept in the cache, so that workers need not read it."""
    with open(path, "rb") as file:
        if (status := os.fstat(file.fileno())).st_size < _LARGE_BYTES:
            return hashlib.sha256(file.read()).hexdigest()
        # An image keeps a file's path, its size and the whole seconds of its time.
        state = f"{os.path.realpath(path)} {status.st_size} {int(status.st_mtime)}"
        name, settings = hashlib.sha256(os.fsencode(state)).hexdigest()[:32], current_settings()
        for cache in filter(None, (*settings.cache_layers, settings.cache_dir)):
            with suppress(OSError, ValueError):
                if len(kept := bytes.fromhex((cache / _REMEMBERED / name).read_text())) == 32:
                    return kept.hex()
        is_settled = time.time() - status.st_mtime > _SETTLED_SECONDS
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if is_settled and settings.cache_dir and os.path.isdir(settings.cache_dir):
        with suppress(OSError):  # the cache may be read-only
            os.makedirs(settings.cache_dir / _REMEMBERED, exist_ok=True)
            (settings.cache_dir / _REMEMBERED / name).write_text(found)
    return found
