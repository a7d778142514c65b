"""Adds what a process uses to the manifest that `JITKERN_RECORD` names."""

import atexit
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jitkern._base.events import warn_once
from jitkern._base.memo import Memo
from jitkern._base.settings import current_settings
from jitkern._manifest.ecosystems import Row
from jitkern._manifest.file import Addition, ManifestFile
from jitkern._manifest.format import Source
from jitkern._model.key import canonical_json

_SHORT_WAIT = 1.0  # seconds, which a live holder of the lock never needs


class _Recorder:
    def __init__(self, path: Path) -> None:
        self.file = ManifestFile(Path(os.path.realpath(path)))
        self.seen: set[str] = set()
        self.waiting: list[Addition] = []  # kept out by another process's lock

    def write(self, lock_timeout: float) -> None:
        try:
            self.file.add(self.waiting, lock_timeout)
        except TimeoutError:
            raise
        except (OSError, ValueError):
            self.waiting.clear()
            raise
        self.waiting.clear()


_recorders: Memo[Path, _Recorder] = Memo()


def _recorder(path: Path) -> _Recorder:
    return _recorders.once(path, lambda: _Recorder(path))


def record(section: str, row: Row, sources: Sequence[Source] = ()) -> None:
    """Add a row, if this process records. A failure only gives a warning that names the op."""
    settings, text = current_settings(), canonical_json(row)
    if (path := settings.record) is None:
        return
    recorder = _recorder(path)
    if text in recorder.seen:
        return
    with _recorders.lock(path):
        # A frozen holder of the lock is waited for once, not once for each row.
        patience = 0 if recorder.waiting else max(settings.lock_timeout, _SHORT_WAIT)
        recorder.waiting.append((section, row, sources))
        try:
            recorder.write(patience)
        except TimeoutError:
            cause = "another process holds its lock; it is tried again later, and at exit"
            warn_once((path, "lock"), f"cannot record {row['op']} in {path} yet: {cause}")
        except (OSError, ValueError) as error:
            warn_once((path, row["op"]), f"cannot record {row['op']} in {path}: {error}")
        recorder.seen.add(text)


def recorded_choice(section: str, problem: Row) -> Row | None:
    """The row in which an earlier recording made a choice for the same problem."""
    if path := current_settings().record:
        with _recorders.lock(path), suppress(OSError, ValueError):  # `record` will say so
            return _recorder(path).file.current().find(section, problem)
    return None


@atexit.register
def _finish() -> None:
    for path, recorder in list(_recorders.items()):
        if not _recorders.lock(path).acquire(timeout=_SHORT_WAIT):
            continue
        lost = ", ".join(sorted({row["op"] for _, row, _ in recorder.waiting}))
        try:
            recorder.write(lock_timeout=_SHORT_WAIT)
            recorder.file.tidy(lock_timeout=_SHORT_WAIT)
        except (OSError, ValueError) as error:
            if lost:
                warn_once((path, "exit"), f"cannot record {lost} in {path}: {error}")
