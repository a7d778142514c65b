"""A manifest on disk, to which any number of processes add rows at a cost that does not grow.

A small one is rewritten whole, sorted. A large one gets new rows appended under "recent", and is
sorted when a recording process exits. Either way each row is in the file as soon as it is added.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from jitkern._base.files import replacing
from jitkern._manifest.format import (
    FORMAT,
    Addition,
    Manifest,
    check_manifest_size,
    read_or_start,
    recent_item,
)

REWRITTEN_BYTES = 32 << 10

_OPEN = b',\n  "recent": [\n    '
_NEXT = b",\n    "
_CLOSE = b"\n  ]\n}\n"
_END = b"\n}\n"


class ManifestFile:
    """Adds rows, for one thread at a time. An `OSError` or `ValueError` loses no row."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest = Manifest(path)
        self._seen: tuple[int, int, int] | None = None  # the file's inode, size and time
        # The bytes that open "recent", or none if the file does not end in that section.
        self._tail = b""
        self._tail_start = self._tail_end = 0  # the next row goes at the end

    def current(self) -> Manifest:
        """What the file holds now. Of a large one, only what others have added is read."""
        if (now := self._status()) != self._seen or now is None:
            if not (now and self._seen and now[1] > self._seen[1] and self._read_recent()):
                self._seen, self._tail = None, b""
                self._manifest = read_or_start(self.path)
                if now and now[1] > REWRITTEN_BYTES:
                    self._note_tail(self.path.read_bytes()[: now[1]])
            self._seen = now
        return self._manifest

    def add(self, additions: Sequence[Addition], lock_timeout: float) -> None:
        with suppress(ValueError):  # it may be in the middle of another process's write
            if all(self.current().has(section, row) for section, row, _ in additions):
                return
        with self._lock(lock_timeout):
            for section, row, sources in additions:
                if (manifest := self.current()).has(section, row):
                    continue
                new = [source for source in sources if source.name not in manifest.sources]
                size, self._seen = self._seen[1] if self._seen else 0, None  # until it is written
                manifest.sources.update((source.name, source) for source in new)
                manifest.add(section, row)
                if self._tail and manifest.format == FORMAT:
                    self._append(recent_item(section, row, new))
                else:
                    self._rewrite(leave_open=size > REWRITTEN_BYTES)

    def tidy(self, lock_timeout: float) -> None:
        self.current()
        if self._tail:
            with self._lock(lock_timeout):
                self.current()
                self._rewrite(leave_open=False)

    def _lock(self, timeout: float) -> FileLock:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        path = self.path.with_name(f".{self.path.name}.lock")
        return FileLock(path, timeout, fallback_to_soft=False, poll_interval=0.005)

    def _status(self) -> tuple[int, int, int] | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _note_tail(self, data: bytes) -> None:
        start = data.rfind(_OPEN)
        # The first item is a random mark, by which a process knows the file that it read.
        if start >= 0 and data.endswith(_CLOSE):
            self._tail = data[start:].partition(b"}")[0]
            self._tail_start, self._tail_end = start, len(data) - len(_CLOSE)

    def _read_recent(self) -> bool:
        """Read the rows that others appended. False if the file changed in any other way."""
        if not self._tail:
            return False
        with self.path.open("rb") as file:
            if os.pread(file.fileno(), len(self._tail), self._tail_start) != self._tail:
                return False
            file.seek(self._tail_end)
            added = file.read()
        if not (added.startswith(_NEXT) and added.endswith(_CLOSE)):
            return False
        try:
            for item in json.loads(b"[" + added[1 : -len(_END)]):
                self._manifest.add_recent(item)
        except ValueError:
            return False
        self._tail_end += len(added) - len(_CLOSE)
        return True

    def _append(self, item: bytes) -> None:
        data = _NEXT + item + _CLOSE
        check_manifest_size(self._tail_end + len(data))
        with self.path.open("r+b", buffering=0) as file:
            try:
                if os.pwrite(file.fileno(), data, self._tail_end) < len(data):
                    raise OSError("the disk is full")
            except OSError:
                os.pwrite(file.fileno(), _CLOSE, self._tail_end)
                file.truncate(self._tail_end + len(_CLOSE))
                raise
        self._tail_end += len(data) - len(_CLOSE)
        self._seen = self._status()

    def _rewrite(self, leave_open: bool) -> None:
        data = self._manifest.encode()
        if leave_open:
            mark = json.dumps({"mark": os.urandom(8).hex()}).encode()
            data = data.removesuffix(_END) + _OPEN + mark + _CLOSE
        check_manifest_size(len(data))
        with replacing(self.path, self.path.with_name(f".{self.path.name}.part")) as file:
            file.write(data)
        self._manifest.format, self._tail = FORMAT, b""
        self._note_tail(data)
        self._seen = self._status()
