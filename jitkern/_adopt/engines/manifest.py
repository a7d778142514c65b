"""The section of a manifest for what engines save, and the artifacts that its rows ask for."""

from collections.abc import Iterator
from functools import partial

from jitkern._adopt.engines.code import edited
from jitkern._adopt.engines.keys import saved_key
from jitkern._manifest.ecosystems import Row, Section
from jitkern._manifest.findings import Finding, Note, Requirement, Wanted
from jitkern._manifest.format import Manifest
from jitkern._manifest.trust import check_voucher
from jitkern._model.arch import arch_name

SECTIONS = {
    "engines": Section(
        dict.fromkeys(("op", "id", "sha256", "engine", "model"), str) | {"code": dict},
        {"gpu": str, "arch": str},
        check_voucher,
    )
}


def wanted(manifest: Manifest, arch: int) -> Iterator[Finding]:
    for row in manifest.rows["engines"]:
        if row.get("arch") in (None, arch_name(arch)):
            yield Wanted(saved_key(row), manifest.path, sha256=row["sha256"])
            yield Requirement(row["op"], partial(_outdated, row, manifest))


def _outdated(row: Row, manifest: Manifest) -> Iterator[Note]:
    """Only a note, since the engine can do without, and no compiler is needed for that."""
    if names := ", ".join(edited(row["code"], [manifest.path.absolute().parent])):
        what = f"{saved_key(row)} will not be used, since {names} is absent or has changed"
        yield Note(row["op"], f"{what}. The engine starts slower until you record again.")
