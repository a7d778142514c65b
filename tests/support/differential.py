"""What the differential tests share: a trial's three verdicts, and a seeded sample of trials."""

import random
import re

# No trial may reach for a server, or install a compiler.
OUT_OF_BOUNDS = re.compile("remote|redis|url|host|upload|install|compiler_collectives", re.I)


def verdict(served, stock):
    """`served` is the strict worker's report, and `stock()` that of the library alone."""
    if "miss" in served:
        return "miss"
    if "error" in (expected := stock()):
        return "invalid"
    assert served.get("result", served) == expected["result"], (served, expected)
    return "same"


def sample(names, count):
    return random.Random(0).sample(sorted(names), count)
