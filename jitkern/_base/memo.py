"""The one home of in-memory state: entries, device facts, loaded modules, tensors, counters.

Holding all of it in `Memo`s is what lets a fork reset the locks and a test set the state aside.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_all: "weakref.WeakValueDictionary[int, Memo[Any, Any]]" = weakref.WeakValueDictionary()
# For state that another library holds for us. It is cleared, and never put back.
on_forget: list[Callable[[], None]] = []
# Each loads an adopted library's binaries onto a device, and says how many.
on_preload: list[Callable[[int], int]] = []


class Memo(dict[K, V]):
    """A dict, so that a hit takes no lock, in which each value is made once."""

    def __init__(self) -> None:
        super().__init__()
        self._locks: dict[object, threading.RLock] = {}
        _all[id(self)] = self

    def lock(self, key: object = None) -> threading.RLock:
        return self._locks.setdefault(key, threading.RLock())

    def once(self, key: K, make: Callable[[], V]) -> V:
        """The value for `key`. Threads that want the same missing key wait; others do not."""
        if key not in self:
            with self.lock(key):
                if key not in self:
                    self[key] = make()
        return self[key]


def _memos() -> list[Memo[Any, Any]]:
    return [memo for ref in _all.valuerefs() if (memo := ref()) is not None]


def forget(keep: Iterable[Memo[Any, Any]] = ()) -> None:
    kept = set(map(id, keep))
    for memo in _memos():
        if id(memo) not in kept:
            memo.clear()
    for clear in on_forget:
        clear()


@contextmanager
def set_aside() -> Iterator[None]:
    """Run with the memory of a new process, then put back what was there."""
    saved = [(memo, dict(memo)) for memo in _memos()]
    forget()
    try:
        yield
    finally:
        forget()
        for memo, contents in saved:
            memo.update(contents)


def _drop_locks() -> None:
    # Their holders are threads that a forked child does not have.
    for memo in _memos():
        memo._locks = {}


os.register_at_fork(after_in_child=_drop_locks)
