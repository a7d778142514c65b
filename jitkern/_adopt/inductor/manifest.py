"""The section of a manifest for `torch.compile`, and what its rows need of a worker."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from jitkern._adopt.inductor import installation
from jitkern._adopt.inductor.keys import GRAPH, VERSIONS, artifact_key
from jitkern._base.errors import JitkernError
from jitkern._cuda.driver import gpu_names
from jitkern._manifest.ecosystems import Finding, Gap, Requirement, Row, Section, Wanted
from jitkern._manifest.format import Manifest
from jitkern._model.arch import arch_name
from jitkern._model.key import canonical_json

_AGAIN = "Record again in this image, into a new manifest."


def _check(row: Row) -> None:
    for field, digits in ("id", 32), ("sha256", 64):
        if not re.fullmatch(f"[0-9a-f]{{{digits}}}", row[field]):
            raise ValueError(f'"{field}" must be {digits} hex digits, not {row[field]!r:.80}')


SECTIONS = {
    "inductor": Section(
        dict.fromkeys(("op", "id", "sha256", *VERSIONS), str),
        {"gpu": str, "arch": str, "environment": dict},
        _check,
        format=2,
    )
}


def wanted(manifest: Manifest, arch: int) -> Iterator[Finding]:
    name, recorded = arch_name(arch), manifest.rows["inductor"]
    rows = [row for row in recorded if row.get("arch", name) == name]
    yield from (Wanted(artifact_key(row), manifest.path) for row in rows)
    if (gpus := _gpus(recorded)) and not _gpus(rows):
        what = f"torch.compile was recorded on {', '.join(gpus)}"
        yield Gap(GRAPH, f"{what}, but on no {name} GPU. Record on one too.")
    if rows:
        yield Requirement(GRAPH, partial(_unmet, rows, arch))


def _gpus(rows: Sequence[Row]) -> list[str]:
    return sorted({row["gpu"] for row in rows if "gpu" in row})


def _unmet(rows: Sequence[Row], arch: int) -> Iterator[str]:
    recorded = "torch.compile was recorded"
    for gpu in sorted(gpu_names(arch) - set(_gpus(rows))) if _gpus(rows) else ():
        yield f"{recorded} on {', '.join(_gpus(rows))}, not on this {gpu}. Record on one too."
    try:
        here = _examine(canonical_json(dict(os.environ)))
        installation.check_torch_version(here["versions"]["torch"])
        setups = {canonical_json([_versions(row), row.get("environment", {})]) for row in rows}
        for versions, variables in map(json.loads, sorted(setups)):
            for difference in _differences(versions, variables, here):
                yield f"{recorded} with {difference}. {_AGAIN}"
    except JitkernError as error:
        yield str(error)


def _versions(row: Row) -> dict[str, str]:
    return {name: row[name] for name in VERSIONS}


def _differences(versions: Row, variables: Row, here: Mapping[str, Row]) -> Iterator[str]:
    if others := [name for name in VERSIONS if versions[name] != here["versions"][name]]:
        if others == ["build"]:
            yield "other files of torch than these, in the same version"
        for name in (name for name in others if name != "build"):
            yield f"{name} {versions[name]}, and this is {here['versions'][name]}"
    elif variables != here["variables"]:
        # Only torch knows which variables change a key, so it is asked under both.
        rest = {name: value for name, value in os.environ.items() if name not in here["variables"]}
        then, now = _examine(canonical_json(rest | variables))["settings"], here["settings"]
        names = ", ".join(_unequal(variables, here["variables"]))
        for name in _unequal(then, now):
            yield f"{name} = {then.get(name)}, and here it is {now.get(name)} (see {names})"


def _unequal(one: Row, other: Row) -> list[str]:
    return sorted({name for name, _ in one.items() ^ other.items()})


@cache
def _examine(environment: str) -> dict[str, Any]:
    """Ask a new process, since torch reads its variables once, as it is imported."""
    path = os.pathsep.join([*sys.path, str(Path(__file__).parents[3])])
    result = subprocess.run(
        [sys.executable, "-P", "-m", installation.__name__],
        env=json.loads(environment) | {"PYTHONPATH": path, "JITKERN_ADOPT": ""},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise JitkernError(f"torch.compile was recorded, but cannot be imported here: {cause}")
    return dict(json.loads(result.stdout.splitlines()[-1]))
