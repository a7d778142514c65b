"""Reports a kernel or a graph that its library compiles, because the cache cannot keep it."""

from jitkern._base.errors import CacheMiss
from jitkern._base.events import count, warn_once
from jitkern._base.settings import current_settings, log
from jitkern._manifest.recording import record


def note(op: str, name: str, reason: str) -> None:
    count("uncached", name)
    warn_once((name, reason), f"{name} cannot be recorded or cached: {reason}")
    record("unrecorded", {"op": op, "reason": reason})


def forbid_if_strict(op: str, name: str, reason: str) -> None:
    if current_settings().strict:
        note(op, name, reason)
        raise CacheMiss(f"strict mode forbids compiling {name}, and it cannot be cached: {reason}")


def report(compiler: str, what: str, advice: str) -> None:
    """Count a compile that jitkern can neither keep nor forbid."""
    count("uncached", f"{compiler}: {what}")
    log.info("%s compiles %s", compiler, what)
    if (settings := current_settings()).expects_hits:
        mode = "strict mode" if settings.strict else "jitkern"
        fact = f"{compiler} compiles {what}, which {mode} cannot prevent"
        warn_once(compiler, f"{fact}. {advice}, or make this call before taking traffic.")
