"""Adds what a process uses to the manifest that `JITKERN_RECORD` names."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from jitkern._base.environment import AT_START
from jitkern._base.events import warn_once
from jitkern._base.locking import importing
from jitkern._base.memo import Memo
from jitkern._base.settings import current_settings
from jitkern._manifest.ecosystems import Row, ecosystems, is_adopted
from jitkern._manifest.format import Addition, Source
from jitkern._model.key import canonical_json

_SHORT_WAIT = 1.0  # seconds, which a live holder of the lock never needs


class _Recorder:
    def __init__(self, path: Path) -> None:
        with importing:  # filelock is slow to import, and most workers record nothing
            from jitkern._manifest.file import ManifestFile

        self.file = ManifestFile(Path(os.path.realpath(path)))
        self.seen: set[str] = set()
        # What a lock or a failed write has kept out so far.
        self.rows: list[Addition] = []
        self.files: list[tuple[str, Callable[[], None]]] = []

    def write(self, lock_timeout: float) -> None:
        """The rows first, so that `warm` can report a file that never follows."""
        self.file.add(self.rows, lock_timeout)
        self.rows.clear()
        failure = None
        for waiting in list(self.files):
            try:
                waiting[1]()
                self.files.remove(waiting)
            except OSError as error:
                failure = error
        if failure:
            raise failure


_recorders: Memo[Path, _Recorder] = Memo()


def _recorder(path: Path) -> _Recorder:
    return _recorders.once(path, lambda: _Recorder(path))


def record(
    section: str, row: Row, sources: Sequence[Source] = (), also: Callable[[], None] | None = None
) -> None:
    """Add a row, if this process records. `also` writes a file that belongs with it.

    A failure only gives a warning, and what it kept out is tried again with each later row.
    """
    if (path := (settings := current_settings()).record) is None:
        return
    recorder, text = _recorder(path), canonical_json(row)
    if text in recorder.seen:
        return
    _finish_with_child(os.getpid())
    with _recorders.lock(path):
        # A frozen holder of the lock is waited for once, not once for each row.
        patience = 0 if recorder.rows else max(settings.lock_timeout, _SHORT_WAIT)
        recorder.rows += [(section, row, sources), *_adoption_of(section)]
        recorder.files += [(row["op"], also)] if also else []
        later = "it is tried again later, and at exit"
        try:
            recorder.write(patience)
        except TimeoutError:
            cause = f"another process holds its lock; {later}"
            warn_once((path, "lock"), f"cannot record {row['op']} in {path} yet: {cause}")
        except (OSError, ValueError) as error:
            warn_once((path, row["op"]), f"cannot record {row['op']} in {path}: {error}; {later}")
        recorder.seen.add(text)


def _adoption_of(section: str) -> Iterator[Addition]:
    """Tell a check that the program adopts by a call, and so needs no JITKERN_ADOPT."""
    for name, ecosystem in ecosystems().items():
        if section in ecosystem.SECTIONS and not is_adopted(name, AT_START):
            yield "adopted_by_call", {"op": name}, ()


@cache
def _finish_with_child(pid: int) -> None:
    """A child of `multiprocessing` ends with no `atexit`, but runs that module's own finalisers."""
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _finish, exitpriority=0)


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
        try:
            recorder.write(lock_timeout=_SHORT_WAIT)
            recorder.file.tidy(lock_timeout=_SHORT_WAIT)
        except (OSError, ValueError) as error:
            ops = {row["op"] for _, row, _ in recorder.rows} | {op for op, _ in recorder.files}
            if lost := ", ".join(sorted(ops)):
                warn_once((path, "exit"), f"cannot record {lost} in {path}: {error}")
        finally:
            _recorders.lock(path).release()
