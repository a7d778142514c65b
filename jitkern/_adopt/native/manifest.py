"""The sections of a manifest for native builds, and the entries that their rows ask for."""

import re
from collections.abc import Iterator
from functools import partial

from jitkern._adopt.native.keys import TOOLS_KEY, build_key
from jitkern._manifest.ecosystems import Row, Section, check_voucher
from jitkern._manifest.findings import Finding, Gap, Requirement, Wanted
from jitkern._manifest.format import Manifest
from jitkern._model.arch import arch_name


def _check_build(row: Row) -> None:
    check_voucher(row)
    targets = row.get("targets", ())
    if not all(isinstance(one, str) and re.fullmatch(r"[0-9]{2,3}f?", one) for one in targets):
        raise ValueError(f'"targets" must be like ["90", "100f"], not {targets!r:.80}')


def _check_answers(row: Row) -> None:
    for said in row["answers"].values():
        pairs = said.values() if isinstance(said, dict) else [None]
        if not all(isinstance(two, list) and [*map(type, two)] == [str, str] for two in pairs):
            raise ValueError('"answers" must hold two strings for each question of each tool')


SECTIONS = {
    "native": Section(
        {"op": str, "id": str, "sha256": str, "needs": dict},
        {"targets": list, "packages": dict, "files": dict},
        _check_build,
    ),
    "native_tools": Section({"op": str, "answers": dict}, {}, _check_answers, ("answers",)),
}


def wanted(manifest: Manifest, arch: int) -> Iterator[Finding]:
    recorded = manifest.rows["native"]
    if not (recorded or manifest.rows["native_tools"]):
        return
    from jitkern._adopt.native.check import other_compilers, unmet

    for row in manifest.rows["native_tools"]:
        yield Wanted(TOOLS_KEY, manifest.path, {"answers": row["answers"]})
        yield Requirement(TOOLS_KEY.op, partial(other_compilers, row["answers"]))
    rows = [row for row in recorded if _is_for(row, arch)]
    for row in rows:
        yield Wanted(build_key(row), manifest.path, sha256=row["sha256"])
        yield Requirement(row["op"], partial(unmet, row, manifest.path))
    on_gpus = [row for row in recorded if "targets" in row]
    if on_gpus and not any("targets" in row for row in rows):
        others = ", ".join(sorted({f"sm_{one}" for row in on_gpus for one in row["targets"]}))
        what = f"{on_gpus[0]['op']} was recorded for {others}, and nothing for {arch_name(arch)}"
        yield Gap(on_gpus[0]["op"], f"{what}. Record for that arch too.")


def _is_for(row: Row, arch: int) -> bool:
    families = (int(one[:-1]) for one in row.get("targets", ()) if one.endswith("f"))
    in_family = any(first // 10 == arch // 10 and first <= arch for first in families)
    return in_family or str(arch) in row.get("targets", [str(arch)])
