"""What the cache did: counts, which `metrics.py` makes public, and warnings given once."""

import os
from collections.abc import Callable

from jitkern._base.memo import Memo
from jitkern._base.settings import log

_TIMED = {"compiles": "compile_seconds", "lock_waits": "lock_wait_seconds"}

counts: Memo[str, float] = Memo()
hooks: Memo[object, Callable[[str, str, float], None]] = Memo()
_warned: Memo[object, None] = Memo()

# Otherwise a sum over a server's workers would count the parent's work once for each.
os.register_at_fork(after_in_child=counts.clear)


def count(event: str, subject: object = "", seconds: float = 0.0) -> None:
    additions: dict[str, float] = {event: 1}
    if event.endswith("_hits"):
        additions["hits"] = 1
    if event in _TIMED:
        additions[_TIMED[event]] = seconds
    with counts.lock():
        for name, amount in additions.items():
            counts[name] = counts.get(name, 0) + amount
    for hook in hooks.copy().values():
        hook(event, str(subject), seconds)


def warn_once(topic: object, message: str) -> None:
    # Logged rather than `warnings.warn`ed: `-W error` must not cost a worker its kernel.
    _warned.once(topic, lambda: log.warning("%s", message))
