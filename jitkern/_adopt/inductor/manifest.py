"""The section of a manifest for `torch.compile`, and the artifacts that its rows ask for."""

from collections.abc import Iterator
from functools import partial

from jitkern._adopt.inductor.check import gpus_of, unmet
from jitkern._adopt.inductor.keys import GRAPH, VERSIONS, artifact_key
from jitkern._manifest.ecosystems import Section
from jitkern._manifest.findings import Finding, Gap, Requirement, Wanted
from jitkern._manifest.format import Manifest
from jitkern._manifest.trust import check_voucher
from jitkern._model.arch import arch_name

SECTIONS = {
    "inductor": Section(
        dict.fromkeys(("op", "id", "sha256", *VERSIONS[:-1]), str),
        {VERSIONS[-1]: str, "gpu": str, "arch": str, "environment": dict, "needs": dict},
        check_voucher,
    )
}


def wanted(manifest: Manifest, arch: int) -> Iterator[Finding]:
    name, recorded = arch_name(arch), manifest.rows["inductor"]
    rows = [row for row in recorded if row.get("arch", name) == name]
    yield from (Wanted(artifact_key(row), manifest.path, sha256=row["sha256"]) for row in rows)
    if (gpus := gpus_of(recorded)) and not gpus_of(rows):
        what = f"torch.compile was recorded on {', '.join(gpus)}"
        yield Gap(GRAPH, f"{what}, but on no {name} GPU. Record on one too.")
    if rows:
        yield Requirement(GRAPH, partial(unmet, rows, arch))
