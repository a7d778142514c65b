"""Counts of what the cache did, and warnings that are given once."""

from jitkern._memo import Memo
from jitkern._settings import log

counts: Memo[str, int] = Memo()
_warned: Memo[object, None] = Memo()


def count(event: str) -> None:
    with counts.lock():
        counts[event] = counts.get(event, 0) + 1


def warn_once(topic: object, message: str) -> None:
    # Logged rather than `warnings.warn`ed: `-W error` must not cost a worker its kernel.
    _warned.once(topic, lambda: log.warning("%s", message))
