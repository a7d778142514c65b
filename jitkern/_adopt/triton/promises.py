"""What a check asks of this image beyond the entries, and what it says that it cannot see."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from jitkern._adopt.triton.inputs import variables_of
from jitkern._base.errors import CompileError
from jitkern._base.locking import importing
from jitkern._compilers.triton import PTXAS_VARIABLES
from jitkern._cuda.driver import gpu_names
from jitkern._manifest.ecosystems import Row
from jitkern._manifest.findings import Finding, Gap, Note, Requirement
from jitkern._manifest.format import Manifest, Source
from jitkern._manifest.freshness import changed_context, context_text, doubts

AGAIN = "Record again, into a new manifest."


def of_kernel(
    manifest: Manifest, rows: Sequence[Row], folders: Sequence[Path]
) -> Iterator[Finding]:
    """For the rows of "triton" that have one kernel."""
    op = rows[0]["op"]
    sources = list(dict.fromkeys(source for row in rows for source in manifest.sources_of(row)))
    try:
        read = variables_of({source.name: source.text for source in sources})
    except CompileError as error:
        yield Gap(op, f"cannot build {op}: {str(error).partition(', which')[0]}. {AGAIN}")
        return
    yield from (Note(op, doubt) for source in sources for doubt in doubts(source, folders))
    yield Requirement(op, partial(_changed_library, sources, folders))
    recorded = [row["options"].get("environment", {}) | row.get("variables", {}) for row in rows]
    yield Requirement(op, partial(_other_variables, recorded, read))
    if names := _fewest(one.keys() - os.environ.keys() for one in recorded):
        yield Note(
            op, f"kernels were recorded with {names} set, and a worker that differs would miss"
        )


def _fewest(choices: Iterable[set[str]]) -> str:
    fewest = min(choices, key=len)
    return ", ".join(sorted(fewest))


def _changed_library(sources: Sequence[Source], folders: Sequence[Path]) -> Iterator[str]:
    for source in sources:
        if changed_context(source, folders):
            what = f"the globals or configurations of {source.file.removesuffix('.py')}"
            yield f"{what} have changed since it was recorded. {AGAIN}"


def _other_variables(recorded: Sequence[Row], read: Sequence[str]) -> Iterator[str]:
    """A worker here would have these variables, so some row must have them all."""
    here = {name: os.environ[name] for name in read if name in os.environ}
    with suppress(ImportError), importing:  # with no Triton, the entries are missing
        from jitkern._adopt.triton.knobs import keyed_variables, other_variables

        here |= keyed_variables() | other_variables()
    # A ptxas is in the compiler's version, and `warm` builds with the one that is named here.
    compared = here.keys() - PTXAS_VARIABLES.values()
    if names := _fewest({n for n in compared if one.get(n) != here[n]} for one in recorded):
        yield f"this image sets {names}, and the recording did not, or to another value. {AGAIN}"


def of_choices(
    manifest: Manifest, rows: Sequence[Row], arch: int, folders: Sequence[Path]
) -> Iterator[Finding]:
    """For the rows of "autotuned" that were recorded on this arch."""
    models: dict[tuple[str, str], set[str]] = defaultdict(set)
    for row in rows:
        models[row["op"], row["sources"][0]].add(row["gpu"])
    for (op, source), gpus in models.items():
        names = ", ".join(sorted(gpus))
        yield Note(op, f"autotuning was recorded on {names}; any other model of GPU would miss")
        yield Requirement(op, partial(_other_models, op, gpus, arch))
        if (text := context_text(manifest.sources[source], folders)) and "autotune" not in text:
            yield Note(
                op, f"{op} is tuned in another module, so the check cannot see its configurations"
            )


def _other_models(op: str, recorded: set[str], arch: int) -> Iterator[str]:
    for gpu in sorted(gpu_names(arch) - recorded):
        what = f"{op} was autotuned on {', '.join(sorted(recorded))}"
        yield f"{what}, not on this {gpu}. Record on one too."
