"""`stats`, `subscribe` and `prometheus`: the cache's counts as a server's metrics take them."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jitkern._base.events import counts, hooks, warn_once
from jitkern._base.settings import current_settings

_ALWAYS_REPORTED = (
    *("hits", "memory_hits", "layer_hits", "cache_hits", "remote_hits", "misses"),
    *("compiles", "compile_seconds", "lock_waits", "lock_wait_seconds", "substitutions"),
    *("damaged", "repairs", "evictions", "fallbacks", "uncached", "remote_errors", "write_errors"),
)


class Event(NamedTuple):
    """One addition to a count of `stats()`. Read it by field name, since fields may be added."""

    name: str
    subject: str  # the op, variant or file concerned
    seconds: float


def stats() -> dict[str, float]:
    """This process's counts of hits by tier, compiles, waits, repairs and fallbacks."""
    with counts.lock():
        return {**dict.fromkeys(_ALWAYS_REPORTED, 0), **counts}


def prometheus() -> str:
    """The counts in Prometheus's text format: all that `JITKERN_METRICS` holds, else `stats()`."""
    totals = _summed(path) if (path := current_settings().metrics) else stats()
    series = {f"jitkern_{name}_total": amount for name, amount in totals.items()}
    return "".join(f"# TYPE {name} counter\n{name} {x:.15g}\n" for name, x in series.items())


def _summed(path: Path) -> dict[str, float]:
    totals = dict.fromkeys(_ALWAYS_REPORTED, 0.0)
    with suppress(FileNotFoundError), open(path, errors="replace") as file:
        for line in file:
            name, _, amount = line.partition(" ")
            if name in totals and line.endswith("\n"):
                with suppress(ValueError):  # a full disk may have cut a line short
                    totals[name] += float(amount)
    return totals


def subscribe(hook: Callable[[Event], object]) -> Callable[[], None]:
    """Call `hook` with each `Event`, on the thread that caused it. Returns the way to stop."""
    if not callable(hook):
        raise TypeError(f"a hook must be callable, not {hook!r:.80}")

    def deliver(name: str, subject: str, seconds: float) -> None:
        try:
            hook(Event(name, subject, seconds))
        except Exception as error:  # broken metrics must not cost a worker its kernel
            warn_once(deliver, f"the event hook {hook!r} raised {error!r}")

    def unsubscribe() -> None:
        hooks.pop(deliver, None)

    hooks[deliver] = deliver
    return unsubscribe
