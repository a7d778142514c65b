"""Reads a kernel's parameter list from its PTX, so that no layout is assumed."""

import re

from jitkern._base.errors import CompileError

_PARAMETER = re.compile(r"\.param\s[^,]*?\.[bsuf](\d+)\s[^,\[]*(?:\[(\d+)\])?")


def parameter_sizes(ptx: str, symbol: str) -> list[int]:
    match = re.search(rf"\.entry\s+{re.escape(symbol)}\s*\(([^)]*)\)", ptx)
    if match is None:
        raise CompileError(f"{symbol} is not a kernel entry point")
    found = _PARAMETER.findall(match[1])
    return [(int(bits) + 7) // 8 * int(length or 1) for bits, length in found]
