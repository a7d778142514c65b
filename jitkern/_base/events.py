"""What the cache did: counts, which `metrics.py` makes public, and warnings given once."""

import os
from collections.abc import Callable
from pathlib import Path

from jitkern._base.memo import Memo
from jitkern._base.settings import current_settings, log, until_configured

_TIMED = {"compiles": "compile_seconds", "lock_waits": "lock_wait_seconds"}

counts: Memo[str, float] = Memo()
hooks: Memo[object, Callable[[str, str, float], None]] = Memo()
_warned: Memo[object, None] = Memo()
missed_ops: Memo[str, None] = Memo()  # those for which this process has lacked an entry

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
    if path := until_configured.once("metrics", lambda: current_settings().metrics):
        _share(path, additions)
    for hook in hooks.copy().values():
        hook(event, str(subject), seconds)


def _share(path: Path, additions: dict[str, float]) -> None:
    """One short append needs no lock, and outlasts a process that is killed."""
    try:
        with open(path, "a") as file:
            file.write("".join(f"{name} {amount:f}\n" for name, amount in additions.items()))
    except OSError as error:
        warn_once(path, f"cannot add to the counts in {path}: {error.strerror}")


def records_everything() -> bool:
    """A server records only the ops that have missed, so that its hits stay quick."""
    return bool((settings := current_settings()).record and not settings.serve)


def recording_to(op: str) -> Path | None:
    settings = current_settings()
    return settings.record if op in missed_ops or not settings.serve else None


def warn_once(topic: object, message: str) -> None:
    # Logged rather than `warnings.warn`ed: `-W error` must not cost a worker its kernel.
    _warned.once(topic, lambda: log.warning("%s", message))
