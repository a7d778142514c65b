"""Finds what autotuning chose for declared kernels, in a manifest or in the cache."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

from jitkern._base.settings import Settings, current_settings
from jitkern._cache.tiers import Tiers
from jitkern._cuda.driver import gpu_names
from jitkern._declare.tuning.problem import Problem, stored_problems
from jitkern._declare.variant import Variant
from jitkern._manifest.ecosystems import Row
from jitkern._manifest.findings import Finding, Gap, Note, Requirement, Wanted
from jitkern._manifest.format import Manifest
from jitkern._model.arch import arch_name
from jitkern._warm.replay import Asked, Replay


def stored_choices(asked: Iterable[Asked], settings: Settings) -> Iterator[Asked | Wanted]:
    """The choices that workers would find for these variants, and the candidates that they name."""
    groups: dict[tuple[object, int], dict[Variant, Asked]] = {}
    for one in (one for one in asked if not one.variant.config):
        groups.setdefault((one.variant.kernel, one.arch), {})[one.variant] = one
    for (_, arch), defaults in groups.items():
        for problem in stored_problems([*defaults], arch, settings):
            found = Tiers(settings).find(problem.entry_key, local=True)
            if winner := problem.winner(found and found[0]):
                yield from _wanted(problem, winner, None, defaults[problem.default].environment)


def recorded_choices(manifest: Manifest, arch: int) -> Iterator[Asked | Finding]:
    """The same for the rows of "tuned" that were recorded on this arch."""
    if not manifest.rows["tuned"]:
        return
    replay = Replay(manifest, arch)
    outdated: dict[tuple[str, str], None] = {}
    for number, row in enumerate(manifest.rows["tuned"], 1):
        if "config" not in row or row["arch"] != arch_name(arch):
            continue
        try:
            problems = recorded_problems(replay, row, row["gpu"])
            problems = [one for one in problems if one.candidates_digest == row.get("candidates")]
            for problem in problems:
                if (winner := problem.candidate(row["config"])) is None:
                    raise ValueError(f"{row['config']!r:.200} is no candidate of {problem}")
                yield from _wanted(problem, winner, manifest.path, row.get("environment", {}))
        except (TypeError, ValueError) as error:
            yield Gap(row["op"], f'{manifest.path}: "tuned", row {number}: {error}')
            continue
        if not problems:
            outdated[row["op"], row["gpu"]] = None
    for op in dict.fromkeys(row["op"] for row in manifest.rows["tuned"]):
        yield Requirement(op, partial(_untuned, manifest.rows["tuned"], op, arch))
    for op, gpu in outdated:
        what = f"{op} has changed since it was tuned on {gpu}, so its default runs"
        yield Note(op, f"{what}. Run `jitkern tune` there again, recording into {manifest.path}.")


def _untuned(rows: Iterable[Row], op: str, arch: int) -> Iterator[str]:
    """A worker that is told to tune misses where any other would run the default."""
    if current_settings().tune:
        tuned = {row["gpu"] for row in rows if row["op"] == op and "config" in row}
        for gpu in sorted(gpu_names(arch) - tuned):
            yield f"JITKERN_TUNE is set, and {op} was not tuned on this {gpu}. Record on one too."


def recorded_problems(replay: Replay, row: Row, gpu: str) -> list[Problem]:
    """A row's problem, for this GPU. There is none if its variant is no longer declared."""
    defaults = [variant for variant in replay.named(row) if variant.kernel.candidates]
    return [Problem(default, row["key"], gpu, replay.arch) for default in defaults]


def _wanted(
    problem: Problem, winner: Variant, manifest: Path | None, environment: Mapping[str, str]
) -> Iterator[Asked | Wanted]:
    yield Wanted(problem.entry_key, manifest, {"config": json.loads(json.dumps(winner.config))})
    yield Asked(winner, problem.arch, manifest, environment)
