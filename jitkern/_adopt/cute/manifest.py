"""CuTe DSL's section of a manifest, and the artifacts that its rows ask for."""

from collections.abc import Iterator
from functools import cache

from jitkern._adopt._shared.targets import AGAIN, check_row, wanted_rows
from jitkern._adopt.cute.keys import CuteModule
from jitkern._manifest.ecosystems import Row, Section
from jitkern._manifest.findings import Finding
from jitkern._manifest.format import Manifest

SECTIONS = {
    CuteModule.name: Section(
        {"op": str, "id": str, "sha256": str, "needs": dict}, {"targets": list}, check_row
    )
}


def wanted(manifest: Manifest, arch: int) -> Iterator[Finding]:
    return wanted_rows(manifest, CuteModule.name, arch, _unmet)


def _unmet(row: Row) -> Iterator[str]:
    if (recorded := row["needs"].get("CuTe DSL")) != _installed():
        here = f"this is {_installed()}" if _installed() else "it is not installed"
        yield f"{row['op']} was recorded with CuTe DSL {recorded}, and {here}. {AGAIN}"


@cache
def _installed() -> str | None:
    from importlib.metadata import distributions

    return next((found.version for found in distributions(name="nvidia-cutlass-dsl")), None)
