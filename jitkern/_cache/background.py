"""Compiles keys on a thread of its own, one at a time, while the worker goes on without them.

The thread never touches a GPU, so it cannot disturb a graph capture. It does not keep the process
from exiting, and a forked child starts its own for what was left.
"""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from jitkern._base.memo import on_forget
from jitkern._base.settings import log
from jitkern._cache.lookup import get
from jitkern._compilers.process import CompilerProcess
from jitkern._model.entry import Entry
from jitkern._model.key import Key

_jobs: deque[tuple[Key, Callable[[Entry], None] | None]] = deque()  # the first is under way
on_forget.append(_jobs.clear)


class _Compiler:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.thread: threading.Thread | None = None
        self.process = CompilerProcess()

    def wake(self) -> None:
        with self.lock, suppress(RuntimeError):  # no thread starts once Python is exiting
            if _jobs and self.thread is None:
                thread = threading.Thread(target=self._work, name="jitkern-compile", daemon=True)
                thread.start()
                self.thread = thread

    def _work(self) -> None:
        with self.process, suppress(IndexError):
            while job := _jobs[0]:
                self._compile(*job)
                with suppress(ValueError):  # the list may have been cleared meanwhile
                    _jobs.remove(job)
        with self.lock:
            self.thread = None
        self.wake()

    def _compile(self, key: Key, done: Callable[[Entry], None] | None) -> None:
        try:
            entry = get(key, self.process.compile)
        except Exception as error:  # the worker has a binary that runs, so nothing is lost
            if _jobs:
                (log.warning if done else log.info)("in the background: %s", error)
        else:
            if done:
                done(entry)


_compiler = _Compiler()
_inherited: list[_Compiler] = []  # the parent's, whose process this one must leave alone


def compile_later(key: Key, done: Callable[[Entry], None] | None = None) -> None:
    """Put `key` into the cache, and then call `done` on the compiling thread."""
    _jobs.append((key, done))
    _compiler.wake()


def resume() -> None:
    """In a forked child, take up the jobs that the parent had not finished."""
    if _compiler.thread is None:
        _compiler.wake()


def _after_fork() -> None:
    global _compiler
    _inherited.append(_compiler)
    _compiler = _Compiler()


@atexit.register
def _stop() -> None:
    _jobs.clear()
    _compiler.process.interrupt()
    if thread := _compiler.thread:
        thread.join(timeout=1)


os.register_at_fork(after_in_child=_after_fork)
