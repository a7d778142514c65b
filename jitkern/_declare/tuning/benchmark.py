"""Finds a problem's fastest candidate among those that build, fit and agree with the default."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch

from jitkern._base.errors import Untunable
from jitkern._base.memo import Memo
from jitkern._base.settings import Settings, current_settings, log
from jitkern._cache.limits import default_jobs
from jitkern._cache.pool import Outcome, build_all
from jitkern._cache.tiers import Tiers
from jitkern._declare.tuning.candidates import describe_config
from jitkern._declare.tuning.problem import Problem
from jitkern._declare.tuning.trial import Trial, on_device
from jitkern._declare.variant import Variant
from jitkern._model.key import Key, digest

# All run in the heats. Those close to the fastest then run against the default in the final.
_HEATS, _FINALS, _FINALISTS, _CLOSE = 3, 4, 3, 1.1
# The clock follows the power just drawn. Run in turn, a hungry candidate would be charged to the
# others, and seem up to 15% faster than it is. So a finalist runs alone for this long.
_BURST_MICROSECONDS, _LONGEST_BURST = 90_000, 200
_LEAST_GAIN = 1.015  # a smaller one may be noise

_refusals: Memo[str, str] = Memo()  # why a key did not compile, so that it is tried once
_measuring: Memo[int, None] = Memo()

Times = dict[Variant, float]  # in microseconds


def unbuilt(problem: Problem, settings: Settings) -> dict[str, Key]:
    """The keys of the candidates that still need a compiler, by their digests."""
    keys = (one.key(problem.arch) for one in problem.candidates)
    named, tiers = {digest(key.recipe()): key for key in keys}, Tiers(settings)
    untried = ((name, key) for name, key in named.items() if name not in _refusals)
    return {name: key for name, key in untried if not tiers.find(key, local=True)}


def build(keys: Sequence[Key], settings: Settings, jobs: int | None = None) -> Iterator[Outcome]:
    """Compile into the cache, side by side."""
    with closing(build_all(Tiers(settings), keys, jobs or default_jobs(), "refused")) as outcomes:
        for outcome in outcomes:
            if outcome.result == "refused":
                _refusals[digest(outcome.key.recipe())] = outcome.error
            yield outcome


def benchmark(
    problem: Problem, run: Callable[..., Any], call: Any, tolerance: float | None, ordinal: int
) -> dict[str, Any]:
    """The outcome as an entry holds it: the winner's `config`, `timings`, and the `rejected`.

    `call` has the arguments by position and by name, or is the function that makes an example.
    """
    default, *others = problem.candidates
    list(build(list(unbuilt(problem, settings := current_settings()).values()), settings))
    with _measuring.lock(ordinal), on_device(ordinal):
        args, named = (call(default, problem.key), {}) if callable(call) else call
        try:
            trial = Trial(run, default, args, named, tolerance, ordinal)
        except Untunable as obstacle:
            raise Untunable(f"cannot tune {problem}: {obstacle}") from None
        with trial.on_stream():
            flaws = {one: _flaw(trial, one, problem.arch) for one in others}
            winner, times = _race(trial, default, [one for one in others if not flaws[one]])
    rejected = [(one.config, flaw) for one, flaw in flaws.items() if flaw]
    for config, flaw in rejected:
        log.info("%s cannot take %s: %s", problem, describe_config(config), flaw)
    return {
        "config": winner.config,
        "timings": [[one.config, round(time, 2)] for one, time in times.items()],
        "rejected": rejected,
    }


def _flaw(trial: Trial, candidate: Variant, arch: int) -> str | None:
    """Why a candidate may not win."""
    flaw = _refusals.get(digest(candidate.key(arch).recipe()))
    with _blamed_on(candidate):
        try:
            flaw = flaw or trial.disagreement(candidate)
        except torch.OutOfMemoryError:
            raise  # which says nothing of the candidate, and would be stored for good
        except Exception as error:
            flaw = f"{type(error).__name__}: {error}"
        trial.synchronize()  # raises again after a device fault, which ends all measuring
    return flaw and flaw[:500]


@contextmanager
def _blamed_on(candidate: Variant) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        error.add_note(f"It came from the candidate {candidate!r}.")
        raise


def _race(trial: Trial, default: Variant, others: Sequence[Variant]) -> tuple[Variant, Times]:
    """The winner, and each one's time in the last race that it ran."""
    heats = _medians(trial, dict.fromkeys([default, *others], 1), _HEATS)
    ranked = sorted(others, key=heats.__getitem__)[:_FINALISTS]
    finalists = [default, *(one for one in ranked if heats[one] <= _CLOSE * min(heats.values()))]
    if len(finalists) == 1:
        return default, heats
    bursts = {v: math.ceil(_BURST_MICROSECONDS / max(heats[v], 1)) for v in finalists}
    final = _medians(trial, {v: min(n, _LONGEST_BURST) for v, n in bursts.items()}, _FINALS)
    best = min(finalists, key=final.__getitem__)
    return best if final[best] * _LEAST_GAIN < final[default] else default, heats | final


def _medians(trial: Trial, bursts: dict[Variant, int], rounds: int) -> Times:
    """Each runs so many times in a row, and the later half count. A round has a new first."""
    variants, samples = list(bursts), {one: list[float]() for one in bursts}
    order = [
        variants[(turn + i) % len(bursts)] for turn in range(rounds) for i in range(len(bursts))
    ]
    times = iter(trial.microseconds([one for one in order for _ in range(bursts[one])]))
    for one in order:
        samples[one] += itertools.islice(times, bursts[one] // 2, bursts[one])
    return {one: statistics.median(values) for one, values in samples.items()}
