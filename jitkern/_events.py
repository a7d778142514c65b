"""What the cache did: counts, hooks for metrics, and warnings that are given once."""

import os
from collections.abc import Callable
from typing import NamedTuple

from jitkern._memo import Memo
from jitkern._settings import log


class Event(NamedTuple):
    """One addition to a count of `stats()`. Read it by field name, since fields may be added."""

    name: str
    subject: str  # the variant or file concerned; may be empty
    seconds: float


_TIMED = {"compiles": "compile_seconds", "lock_waits": "lock_wait_seconds"}
_ALWAYS_REPORTED = (
    "hits",
    "memory_hits",
    "layer_hits",
    "cache_hits",
    "remote_hits",
    "misses",
    "compiles",
    "compile_seconds",
    "lock_waits",
    "lock_wait_seconds",
    "damaged",
    "repairs",
    "evictions",
    "fallbacks",
    "uncached",
    "remote_errors",
    "write_errors",
)

counts: Memo[str, float] = Memo()
hooks: Memo[object, Callable[[Event], object]] = Memo()
_warned: Memo[object, None] = Memo()

# Otherwise a sum over a server's workers would count the parent's work once for each.
os.register_at_fork(after_in_child=counts.clear)


def stats() -> dict[str, float]:
    """This process's counts of hits by tier, compiles, waits, repairs and fallbacks."""
    with counts.lock():
        return {**dict.fromkeys(_ALWAYS_REPORTED, 0), **counts}


def subscribe(hook: Callable[[Event], object]) -> Callable[[], None]:
    """Call `hook` with each `Event`, on the thread that caused it. Returns the way to stop."""
    if not callable(hook):
        raise TypeError(f"a hook must be callable, not {hook!r:.80}")
    token = object()
    hooks[token] = hook

    def unsubscribe() -> None:
        hooks.pop(token, None)

    return unsubscribe


def count(event: str, subject: object = "", seconds: float = 0.0) -> None:
    additions: dict[str, float] = {event: 1}
    if event.endswith("_hits"):
        additions["hits"] = 1
    if event in _TIMED:
        additions[_TIMED[event]] = seconds
    with counts.lock():
        for name, amount in additions.items():
            counts[name] = counts.get(name, 0) + amount
    for token, hook in hooks.copy().items():
        try:
            hook(Event(event, str(subject), seconds))
        except Exception as error:  # broken metrics must not cost a worker its kernel
            warn_once(token, f"the event hook {hook!r} raised {error!r}")


def warn_once(topic: object, message: str) -> None:
    # Logged rather than `warnings.warn`ed: `-W error` must not cost a worker its kernel.
    _warned.once(topic, lambda: log.warning("%s", message))
