"""The lock that lets one process compile a key while the others wait for its entry."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from jitkern._events import count
from jitkern._settings import log

if TYPE_CHECKING:
    from filelock import BaseFileLock

_LOOK_SECONDS = 0.25

# A child forked in the middle of another thread's import would wait for that import for ever.
importing = threading.RLock()
os.register_at_fork(
    before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release
)


@contextmanager
def key_lock(path: Path, label: str, timeout: float, done: Callable[[], bool]) -> Iterator[None]:
    """Hold the lock if it can be had. It only saves work, so the body runs either way.

    The wait ends early when `done()`, since a frozen holder's other waiters publish too.
    """
    with importing:
        from filelock import FileLock  # slow to import, and hits take no lock

    # A soft lock would outlive a killed holder.
    lock = FileLock(path, fallback_to_soft=False)
    try:
        _acquire(lock, label, timeout, done)
    except OSError as error:
        log.info("compiling %s without a lock: %s", label, error)
    try:
        yield
    finally:
        with suppress(OSError):
            lock.release()


def _acquire(lock: "BaseFileLock", label: str, timeout: float, done: Callable[[], bool]) -> None:
    with suppress(TimeoutError):
        lock.acquire(blocking=False)
        return
    start = time.monotonic()
    _wait(lock, label, timeout, done)
    count("lock_waits", label, time.monotonic() - start)


def _wait(lock: "BaseFileLock", label: str, timeout: float, done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + timeout
    announced = False
    while True:
        with suppress(TimeoutError):
            lock.acquire(timeout=min(timeout, _LOOK_SECONDS), poll_interval=0.01)
            return
        if done():
            return
        if time.monotonic() >= deadline:
            log.warning("waited %g s for another process to compile %s; going on", timeout, label)
            return
        if not announced:
            log.info("waiting for another process to compile %s", label)
            announced = True
