"""Lets one thread, and one process, compile a key while the others wait for a limited time."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from jitkern._base.errors import JitkernError
from jitkern._base.events import count
from jitkern._base.settings import log

if TYPE_CHECKING:
    from filelock import BaseFileLock

R = TypeVar("R")

_LEAST_PATIENCE = 1.0  # with none, every thread of a worker would start a compiler
_LOOK_SECONDS = 0.25

# A child forked in the middle of another thread's import would wait for that import for ever.
importing = threading.RLock()
os.register_at_fork(
    before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release
)


class _Flight:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.ended = threading.Event()
        self.error: JitkernError | None = None


_flights: dict[str, _Flight] = {}
# Their leaders are threads that a forked child does not have.
os.register_at_fork(after_in_child=_flights.clear)


def one_at_a_time(name: str, label: object, patience: float, work: Callable[[float], R]) -> R:
    """Wait until no other thread works on `name`, then call `work(seconds left to wait)`.

    After `patience` seconds a waiter takes over. If the working thread fails, so do its waiters.
    """
    mine, left = _Flight(), patience
    while (leader := _flights.setdefault(name, mine)).thread != mine.thread:
        if not leader.ended.wait(max(patience, _LEAST_PATIENCE)):
            if _end(name, leader):
                log.warning("waited %g s for another thread to compile %s; going on", left, label)
                left = 0
        elif leader.error:
            raise type(leader.error)(*leader.error.args)
    try:
        return work(left)
    except JitkernError as error:
        mine.error = error
        raise
    finally:
        _end(name, mine)
        mine.ended.set()


def _end(name: str, flight: _Flight) -> bool:
    return _flights.get(name) is flight and _flights.pop(name, None) is not None


@contextmanager
def key_lock(path: Path, label: str, timeout: float, done: Callable[[], bool]) -> Iterator[None]:
    """Hold the lock if it can be had. It only saves work, so the body runs either way.

    The wait ends early once `done()`: if the holder is frozen, another waiter may write the entry.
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
