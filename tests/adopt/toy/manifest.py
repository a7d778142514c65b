from jitkern._manifest.ecosystems import Section
from jitkern._manifest.findings import Wanted

from .keys import key_of

SECTIONS = {"toy": Section(dict.fromkeys(("op", "text", "id", "sha256"), str), {})}


def wanted(manifest, arch):
    for row in manifest.rows["toy"]:
        yield Wanted(key_of(row["op"], row["text"]), manifest.path, sha256=row["sha256"])
