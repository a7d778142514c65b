"""Says why a key missed the cache, and what to do about it."""

import shlex

from jitkern import _settings
from jitkern._arch import arch_name
from jitkern._entry import Entry
from jitkern._key import Key
from jitkern._settings import NO_HOME, log


def log_compile(key: Key, entry: Entry, seconds: float) -> None:
    log.info("compiled %s with %s in %.2f s", key, entry.built_by, seconds)


def miss_message(key: Key) -> str:
    directory = _settings.current().cache_dir
    if directory is None:
        return f"strict mode forbids compiling {key}, and there is no cache: {NO_HOME}"
    words = ["--arch", arch_name(key.arch), "--op", key.op, "--cache-dir", str(directory)]
    return (
        f"{key} is not in the cache {directory}, and strict mode forbids compiling it. "
        f"Run `jitkern warm {shlex.join(words)}`, adding --module for a kernel of your own."
    )
