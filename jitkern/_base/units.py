"""Sizes and lengths of time as people type them. A `ValueError` says what to type."""

import re

_QUANTITY = re.compile(r"([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})\s*([a-z]*)")
_SIZE_UNIT = re.compile(r"(?:([kmgt])(i?))?(?:b|bytes?)?")
_TIME_UNITS = {
    0.001: ("ms",),
    1: ("s", "sec", "secs", "second", "seconds"),
    60: ("m", "min", "mins", "minute", "minutes"),
    3600: ("h", "hr", "hrs", "hour", "hours"),
    86_400: ("d", "day", "days"),
    604_800: ("w", "week", "weeks"),
}


def parse_size(value: object) -> int:
    """Parse a size into bytes. `G` and `GB` count in thousands, and `Gi` and `GiB` in 1024s."""
    quantity = _QUANTITY.fullmatch(str(value).strip().lower())
    if not quantity or not (unit := _SIZE_UNIT.fullmatch(quantity[2])):
        raise ValueError("a size such as 2GiB or 500 MB")
    power = "kmgt".index(unit[1]) + 1 if unit[1] else 0
    factor: int = (1024 if unit[2] else 1000) ** power
    return round(float(quantity[1]) * factor)


def parse_duration(value: object) -> float:
    """Parse a time into seconds. A bare number is refused, since it could mean days too."""
    if str(value).strip().endswith("M") and not str(value).strip()[-2:-1].isalpha():
        raise ValueError("a time such as 180d or 6 min, since M may mean months or minutes")
    if quantity := _QUANTITY.fullmatch(str(value).strip().lower()):
        for seconds, names in _TIME_UNITS.items():
            if quantity[2] in names or quantity[0] == "0":
                return float(quantity[1]) * seconds
    raise ValueError("a time such as 30d, 12h or 90 min")
