"""Reports a kernel or a graph that its library compiles, because the cache cannot keep it."""

from jitkern._base.errors import CacheMiss
from jitkern._base.events import count, warn_once
from jitkern._base.locking import importing
from jitkern._base.settings import current_settings


def note(op: str, name: str, reason: str) -> None:
    count("uncached", name)
    warn_once((name, reason), f"{name} cannot be recorded or cached: {reason}")
    if current_settings().record:
        with importing:
            from jitkern._manifest.recording import record

        record("unrecorded", {"op": op, "reason": reason})


def forbid_if_strict(op: str, name: str, reason: str) -> None:
    if current_settings().strict:
        note(op, name, reason)
        raise CacheMiss(f"strict mode forbids compiling {name}, and it cannot be cached: {reason}")
