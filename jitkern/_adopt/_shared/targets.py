"""The rows and keys of artifacts whose library chose their archs, as `90`, or `100f` for a family.

A library chooses other sources and flags for another arch, so each arch needs its own recording.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from jitkern._manifest.ecosystems import Row
from jitkern._manifest.findings import Finding, Gap, Note, Requirement, Wanted
from jitkern._manifest.format import Manifest
from jitkern._manifest.trust import check_voucher
from jitkern._model.arch import arch_name
from jitkern._model.key import Key

ANY_ARCH = 0
AGAIN = "Record again in this image, into a new manifest."

_TARGET = r"[0-9]{2,3}f?"


def targets_in(flags: Iterable[str]) -> Row:
    """The field of a row that names them."""
    found = sorted(set(re.findall(rf"(?:sm|compute)_({_TARGET})", " ".join(flags))))
    return {"targets": found} if found else {}


def check_row(row: Row) -> None:
    check_voucher(row)
    targets = row.get("targets", ())
    if not all(isinstance(one, str) and re.fullmatch(_TARGET, one) for one in targets):
        raise ValueError(f'"targets" must be like ["90", "100f"], not {targets!r:.80}')


def key_of(kind: str, row: Row) -> Key:
    """Its digest is empty, as a slot's is, if the row has none yet."""
    op, [first, *others] = row["op"], row.get("targets") or [""]
    arch = int(first) if first.isdecimal() and not others else ANY_ARCH
    return Key(op, arch, kind, op, {"artifact": row.get("sha256", "")}, {}, {"id": row["id"]})


def wanted_rows(
    manifest: Manifest, kind: str, arch: int, unmet: Callable[[Row], Iterable[str | Note]]
) -> Iterator[Finding]:
    """Of the section that is named after a kind."""
    rows = [row for row in manifest.rows[kind] if _is_for(row, arch)]
    for row in rows:
        yield Wanted(key_of(kind, row), manifest.path, sha256=row["sha256"])
        yield Requirement(row["op"], partial(unmet, row))
    on_gpus = [row for row in manifest.rows[kind] if row.get("targets")]
    if on_gpus and not any(row.get("targets") for row in rows):
        op, others = on_gpus[0]["op"], sorted({one for row in on_gpus for one in row["targets"]})
        what = f"{op} was recorded for sm_{', sm_'.join(others)}, and nothing for {arch_name(arch)}"
        yield Gap(op, f"{what}. Record for that arch too.")


def _is_for(row: Row, arch: int) -> bool:
    targets = row.get("targets") or [str(arch)]
    families = (int(one[:-1]) for one in targets if one.endswith("f"))
    return str(arch) in targets or any(f // 10 == arch // 10 and f <= arch for f in families)


def words_apart(flags: str, others: str) -> str:
    """For a miss's message: the flags that the others lack."""
    return " ".join(word for word in flags.split() if word not in others.split()) or "none"
