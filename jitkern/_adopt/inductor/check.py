"""Whether a worker that starts here would find the artifacts that a manifest's rows name."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jitkern._adopt.inductor.installation import check_torch_version
from jitkern._adopt.inductor.keys import AGAIN, GRAPH, TOO_OLD, VERSIONS, is_too_old
from jitkern._base.errors import JitkernError
from jitkern._cuda.driver import gpu_names
from jitkern._manifest.ecosystems import Row
from jitkern._manifest.findings import Note
from jitkern._model.arch import arch_name
from jitkern._model.key import canonical_json

_RECORDED = "torch.compile was recorded"
_UNSEEN = (
    "torch.compile: the check does not run the program, so it cannot see its code, the settings "
    "that it makes, its inputs, its ranks or its devices' indices. A change in those is a miss."
)
_BUILDS = {"build": "torch", "triton_build": "Triton"}


def gpus_of(rows: Sequence[Row]) -> list[str]:
    return sorted({row["gpu"] for row in rows if "gpu" in row})


def unmet(rows: Sequence[Row], arch: int) -> Iterator[str | Note]:
    yield Note(GRAPH, _UNSEEN)
    if any(map(is_too_old, rows)):
        yield f"{_RECORDED} {TOO_OLD}. {AGAIN}"
    if not (rows := [row for row in rows if not is_too_old(row)]):
        return
    yield from _of_gpus(gpus_of(rows), arch)
    try:
        here = _examine(canonical_json(dict(os.environ)))
        check_torch_version(here["versions"]["torch"])
        setups = {canonical_json([_versions(row), row.get("environment", {})]) for row in rows}
        for versions, variables in map(json.loads, sorted(setups)):
            for difference in _differences(versions, variables, here):
                yield f"{_RECORDED} with {difference}. {AGAIN}"
    except JitkernError as error:
        yield str(error)
    else:
        # A machine without the workers' GPU only builds their image, and its CPU says nothing.
        yield from _of_machine(rows, here["machine"], bool(gpu_names(arch) or not gpus_of(rows)))


def _of_gpus(recorded: Sequence[str], arch: int) -> Iterator[str | Note]:
    where = f"on {', '.join(recorded)}" if recorded else "with no GPU"
    for gpu in sorted(gpu_names(arch).difference(recorded)):
        yield f"{_RECORDED} {where}, not on this {gpu}. Record on one too."
    if not gpu_names(arch):
        other = f"another model of {arch_name(arch)}" if recorded else f"an {arch_name(arch)} GPU"
        yield Note(GRAPH, f"{_RECORDED} {where}, so a worker on {other} would miss.")


def _of_machine(rows: Sequence[Row], here: Row, is_a_worker: bool) -> Iterator[str | Note]:
    def lacking(name: str) -> str:
        """What was recorded, unless that is, or includes, what this machine has."""
        values = {row["needs"][name] for row in rows if name in row.get("needs", ())}
        return "" if here.get(name) in values else " or ".join(sorted(values))

    def of_the_host(message: str, is_known: bool) -> str | Note:
        return message if is_known else Note(GRAPH, f"{message} A worker like this would miss.")

    if cpu := lacking("cpu"):
        what = f"{_RECORDED} on a CPU with {cpu}, and this one has {here['cpu']}."
        yield of_the_host(f"{what} Record on each kind, into the same manifest.", is_a_worker)
    if threads := lacking("threads"):
        what = f"{_RECORDED} with {threads} threads, and here there are {here.get('threads')}."
        is_known = is_a_worker or "OMP_NUM_THREADS" in os.environ
        yield of_the_host(f"{what} Set OMP_NUM_THREADS in the image.", is_known)
    if not is_a_worker and any({"cpu", "threads"} & row.get("needs", {}).keys() for row in rows):
        unseen = "the workers' kind of CPU and count of threads, which must be the recording's"
        yield Note(GRAPH, f"torch.compile: the check cannot see {unseen}.")
    if lacking("ptxas"):
        yield f"{_RECORDED} with another ptxas than this (see TRITON_PTXAS_PATH). {AGAIN}"
    if library := lacking("libdevice"):
        if library == here.get("toolkit's libdevice"):
            what = "the toolkit's libdevice, which needs emulate_precision_casts in the program"
            yield Note(GRAPH, f"{_RECORDED} with {what}.")
        else:
            variables = "TRITON_LIBDEVICE_PATH, CUDA_HOME"
            yield f"{_RECORDED} with another libdevice than this (see {variables}). {AGAIN}"


def _versions(row: Row) -> dict[str, str]:
    return {name: row[name] for name in VERSIONS}


def _differences(versions: Row, variables: Row, here: Mapping[str, Row]) -> Iterator[str]:
    if others := _unequal(versions, here["versions"]):
        for name in [name for name in others if name not in _BUILDS] or others:
            if name in _BUILDS:
                yield f"other files of {_BUILDS[name]} than these, in the same version"
            else:
                yield f"{name} {versions[name]}, and this is {here['versions'][name]}"
    elif variables != here["variables"]:
        # Only torch knows what a variable does to its settings, so it is asked under both.
        rest = {name: value for name, value in os.environ.items() if name not in here["variables"]}
        then, now = _examine(canonical_json(rest | variables))["settings"], here["settings"]
        names = ", ".join(_unequal(variables, here["variables"]))
        if settings := _unequal(then, now):
            yield f"another value of {', '.join(settings)} than here (see {names})"


def _unequal(one: Row, other: Row) -> list[str]:
    return sorted({name for name, _ in one.items() ^ other.items()})


@cache
def _examine(environment: str) -> dict[str, Any]:
    """Ask a new process, since torch reads its variables once, as it is imported."""
    path = os.pathsep.join([*sys.path, str(Path(__file__).parents[3])])
    result = subprocess.run(
        [sys.executable, "-P", "-m", f"{__package__}.probe"],
        env=json.loads(environment) | {"PYTHONPATH": path, "JITKERN_ADOPT": ""},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise JitkernError(f"{_RECORDED}, but cannot be imported here: {cause}")
    return dict(json.loads(result.stdout.splitlines()[-1]))
