"""Settings: a value given to `configure`, else the variable, else the default.

They are read when a kernel is looked up, never at import and never during a launch.
"""

import logging
import math
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from jitkern._base.environment import OFF, ON, anchor
from jitkern._base.memo import Memo

log = logging.getLogger("jitkern")

MAX_TIMEOUT = 86_400
MAX_NEIGHBORS = 10_000
NO_HOME = "this user has no home directory and JITKERN_CACHE_DIR is not set"

overrides: Memo[str, Any] = Memo()
# What each call needs to know of the settings, and has no time to read again.
until_configured: Memo[object, Any] = Memo()


class Settings(NamedTuple):
    cache_dir: Path | None = None
    strict: bool = False
    lock_timeout: float = 60.0
    log: int | None = None
    record: Path | None = None
    cache_layers: tuple[Path, ...] = ()
    max_size: int | None = None
    remote: str | None = None
    remote_timeout: float = 10.0
    compile_timeout: float = 900.0
    exact: bool = False
    background: bool = False
    trust: tuple[Path, ...] = ()
    portable: bool = False
    tune: bool = False
    serve: bool = False
    metrics: Path | None = None
    neighbors: int = 16

    @property
    def expects_hits(self) -> bool:
        """Whether this is a worker whose cache was filled ahead of time."""
        return self.strict or self.serve


def _path(value: Any) -> Path:
    if isinstance(value, str) and "://" in value:
        scheme, _, rest = value.partition("://")
        if scheme.lower() != "file":
            raise ValueError("a path (only the shared tier, JITKERN_REMOTE, may be a URL)")
        from urllib.parse import unquote

        value = unquote(rest)
    if value == "" or not isinstance(value, str | os.PathLike):
        raise ValueError("a path")
    return Path(os.path.expanduser(value)).absolute()


def _or_off(parse: Callable[[Any], Any], example: str) -> Callable[[Any], Any]:
    """Wrap the parser of a path or URL, which people may mistake for an on/off switch."""

    def parse_or_off(value: Any) -> Any:
        word = "" if isinstance(value, os.PathLike) else str(value).strip().lower()
        if word in ON:
            raise ValueError(f"{example}, or 0 for none")
        return None if word in (*OFF, "none") else parse(value)

    return parse_or_off


def _paths(value: Any) -> tuple[Path, ...]:
    if isinstance(value, str):
        value = [part.strip() for part in re.split(rf"{os.pathsep}(?!//)", value)]
    # Unlike in PATH, an empty part is not the current directory, which nobody means to trust.
    parts = value if isinstance(value, Iterable) else [value]
    return tuple(dict.fromkeys(_path(part) for part in parts if part != ""))


def _url(value: object) -> str:
    if not (text := str(value).strip()):
        raise ValueError("a URL such as s3://bucket/kernels, or a path")
    scheme, separator, rest = text.partition("://")
    if not separator:
        return text if "::" in text else str(_path(text))
    return f"{scheme.lower()}://{rest.rstrip('/') or rest}"


def _cap(value: object) -> int:
    from jitkern._base.units import parse_size  # only a worker with a cap pays for the import

    # To some caches 0 means no cap, and to others no room.
    if size := parse_size(value):
        return size
    raise ValueError("above 0 (leave it unset for no cap)")


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in (*ON, *OFF):
        raise ValueError("1 or 0")
    return word in ON


def _seconds(value: object) -> float:
    text, seconds = str(value).strip(), math.inf
    if text.replace(".", "", 1).isdecimal():
        seconds = float(text)
    else:
        from jitkern._base.units import parse_duration

        with suppress(ValueError):
            seconds = parse_duration(text)
    if seconds > MAX_TIMEOUT:
        raise ValueError(f"0 to {MAX_TIMEOUT} seconds, or a time such as 10s or 2 min")
    return seconds


def _positive_seconds(value: object) -> float:
    if seconds := _seconds(value):
        return seconds
    raise ValueError("above 0")


def _budget(value: object) -> int:
    if (text := str(value).strip()).isdecimal() and float(text) <= MAX_NEIGHBORS:
        return int(text)
    raise ValueError(f"a whole number from 0 to {MAX_NEIGHBORS}")


def _level(value: object) -> int:
    word = str(value).strip().upper()
    level = int(word) if word.isdecimal() else logging.getLevelNamesMapping().get(word)
    if level is None:
        raise ValueError("debug, info, warning, error or critical")
    return level


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "cache_dir": _path,
    "strict": _switch,
    "lock_timeout": _seconds,
    "log": _level,
    "record": _or_off(_path, "a file such as kernels.json"),
    "cache_layers": _paths,
    "max_size": _cap,
    "remote": _or_off(_url, "a URL such as s3://bucket/kernels"),
    "remote_timeout": _seconds,
    "compile_timeout": _positive_seconds,
    "exact": _switch,
    "background": _switch,
    "trust": _paths,
    "portable": _switch,
    "tune": _switch,
    "serve": _switch,
    "metrics": _or_off(_path, "a file such as /tmp/jitkern-counts"),
    "neighbors": _budget,
}
VARIABLES = {name: f"JITKERN_{name.upper()}" for name in _PARSERS}


def _parse(name: str, value: object, label: str) -> Any:
    try:
        return _PARSERS[name](value)
    except ValueError as wanted:
        raise ValueError(f"{label} must be {wanted}, not {value!r:.80}") from None


def configure(**settings: object) -> None:
    """Set `cache_dir`, `strict` or any other setting for this process.

    A value takes the place of its `JITKERN_*` variable, and `None` goes back to the variable.
    """
    if unknown := sorted(settings.keys() - _PARSERS.keys()):
        raise TypeError(f"unknown setting {unknown[0]!r}; choose from {', '.join(_PARSERS)}")
    parsed = {k: _parse(k, value, k) for k, value in settings.items() if value is not None}
    for name in settings.keys() - parsed.keys():
        overrides.pop(name, None)
    overrides.update(parsed)
    until_configured.clear()
    if "log" in settings:
        _show_log(parsed.get("log", logging.NOTSET))


def current_settings(cache_dir: object = None) -> Settings:
    values = dict(overrides)
    if cache_dir is not None:
        values["cache_dir"] = _parse("cache_dir", cache_dir, "cache_dir")
    for name, variable in VARIABLES.items():
        if name not in values and (text := anchor(variable)):
            values[name] = _parse(name, text, variable)
    if "cache_dir" not in values:
        values["cache_dir"] = _default_cache_dir()
    if layers := values.get("cache_layers"):
        values["cache_layers"] = tuple(path for path in layers if path != values["cache_dir"])
    if "log" in values:
        _show_log(values["log"])
    elif values.get("serve") and not log.level:
        _show_log(logging.WARNING)  # one of vLLM's packages lets the root logger pass only errors
    return Settings(**values)


def forces_portable() -> bool:
    forced: bool | None = until_configured.get("portable")
    if forced is None:
        forced = until_configured["portable"] = current_settings().portable
    return forced


def _default_cache_dir() -> Path | None:
    """The user's cache directory. Without a home there is none: a shared one would be unsafe."""
    from platformdirs import user_cache_path

    try:
        path = user_cache_path("jitkern")
    except RuntimeError:
        return None
    return path if path.is_absolute() else None


def _is_unheard(record: logging.LogRecord) -> bool:
    """Whether none of the program's handlers takes it. Those may come at any time."""
    handlers = [*log.handlers, *(logging.root.handlers if log.propagate else ())]
    return all(record.levelno < one.level for one in handlers if one is not _to_stderr)


# There is only one, so that threads that race to add it cannot add two.
_to_stderr = logging.StreamHandler()
_to_stderr.setFormatter(logging.Formatter("jitkern: %(message)s"))
_to_stderr.addFilter(_is_unheard)


def _show_log(level: int) -> None:
    log.setLevel(level)
    if level and not log.handlers:
        _to_stderr.stream = sys.stderr
        log.addHandler(_to_stderr)
