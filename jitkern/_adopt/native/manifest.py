"""The sections of a manifest for native builds, and the entries that their rows ask for."""

from collections.abc import Iterator
from functools import partial

from jitkern._adopt._shared.targets import check_row, wanted_rows
from jitkern._adopt.native.keys import TOOLS_KEY
from jitkern._manifest.ecosystems import Row, Section
from jitkern._manifest.findings import Finding, Requirement, Wanted
from jitkern._manifest.format import Manifest


def _check_answers(row: Row) -> None:
    for said in row["answers"].values():
        pairs = said.values() if isinstance(said, dict) else [None]
        if not all(isinstance(two, list) and [*map(type, two)] == [str, str] for two in pairs):
            raise ValueError('"answers" must hold two strings for each question of each tool')


SECTIONS = {
    "native": Section(
        {"op": str, "id": str, "sha256": str, "needs": dict},
        {"targets": list, "packages": dict, "files": dict},
        check_row,
    ),
    "native_tools": Section({"op": str, "answers": dict}, {}, _check_answers, ("answers",)),
}


def wanted(manifest: Manifest, arch: int) -> Iterator[Finding]:
    if not (manifest.rows["native"] or manifest.rows["native_tools"]):
        return
    from jitkern._adopt.native.check import other_compilers, unmet

    for row in manifest.rows["native_tools"]:
        yield Wanted(TOOLS_KEY, manifest.path, {"answers": row["answers"]})
        yield Requirement(TOOLS_KEY.op, partial(other_compilers, row["answers"]))
    yield from wanted_rows(manifest, "native", arch, partial(unmet, manifest.path))
