"""Keeps what `@triton.autotune` chose, for each GPU model, as an entry with no binary."""

import json
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from jitkern._adopt.triton.borrowing import borrow
from jitkern._adopt.triton.compiling import forbid_if_strict, name_unrecorded
from jitkern._adopt.triton.extraction import Unreplayable
from jitkern._adopt.triton.kernel import benchmarking
from jitkern._adopt.triton.keys import AdoptedChoice
from jitkern._adopt.triton.problem import Call, Problem, jit_function
from jitkern._adopt.triton.substitution import may_substitute
from jitkern._base.errors import CacheMiss
from jitkern._base.events import records_everything, warn_once
from jitkern._base.locking import importing
from jitkern._base.settings import current_settings
from jitkern._cache.lookup import get
from jitkern._compilers.toolchain import installed_version
from jitkern._manifest.ecosystems import Row
from jitkern._model.entry import Entry, unlaunched
from jitkern._model.key import Key

tuners: "WeakValueDictionary[int, Any]" = WeakValueDictionary()  # those that hold a choice


class _NoWinner(Exception):
    """Every candidate failed. Triton then takes the first, which is no choice to keep."""


def choose(tuner: Any, key: tuple[Any, ...], pruned: Iterable[Any], bench: Any) -> bool:
    """`Autotuner.check_disk_cache`: fills `tuner.cache[key]`, and is false if it had to `bench`."""
    # Triton passes on the call's arguments only inside that function.
    cells = dict(zip(bench.__code__.co_freevars, bench.__closure__ or (), strict=True))
    configs = list(pruned)
    if "pruned_configs" in cells:  # it may have been an iterator
        cells["pruned_configs"].cell_contents = configs
    given = [cells[name].cell_contents for name in ("args", "kwargs") if name in cells]
    call = Call(*given) if len(given) == 2 else None
    tuners[id(tuner)] = tuner
    if len(configs) == 1:
        tuner.cache[key], tuner.configs_timings = configs[0], {}
    else:
        try:
            if _decide(Problem(tuner, key, configs), call, bench):
                return False
        except _NoWinner:
            return False
        except Unreplayable as obstacle:
            forbid_if_strict(jit_function(tuner), obstacle)
            name_unrecorded(jit_function(tuner), str(obstacle))
            bench()
            return False
    _as_after_tuning(tuner, key, call)
    return True


def _as_after_tuning(tuner: Any, key: tuple[Any, ...], call: Call | None) -> None:
    """Leave the arguments and the tuner as a benchmark does. Callers rely on `reset_to_zero`."""
    config = tuner.cache[key]
    tuner.configs_timings.setdefault(config, [math.nan] * 3)
    named = {**tuner.nargs, **(call.kwargs if call else {}), **config.all_kwargs()}
    tuner.pre_hook(named, reset_only=True)


def _decide(problem: Problem, call: Call | None, bench: Callable[[], None]) -> bool:
    """Fill the tuner's cache, and say whether that took a benchmark."""
    tuner, settings, benchmarked = problem.tuner, current_settings(), False

    def benchmark() -> Row:
        nonlocal benchmarked
        benchmarked = True
        return _benchmark(problem, bench)

    def make(key: Key) -> Entry:
        earlier = problem.recorded_choice()
        outcome = {"config": earlier} if earlier and problem.config(earlier) else benchmark()
        return unlaunched(key, str(installed_version(AdoptedChoice.name)), outcome)

    may_borrow = may_substitute(settings)
    entry = problem.stored() if may_borrow or len(problem.keys) > 1 else None
    if not entry and may_borrow and (borrowed := borrow(problem, call)):
        tuner.cache[problem.key], tuner.configs_timings = problem.config(borrowed), {}
        problem.record_if_new(borrowed)
        return False
    outcome = (entry or get(problem.keys[0], make)).metadata
    if problem.config(outcome["config"]) is None:
        fault = (
            f"the cached choice for {problem.keys[0]} is {outcome['config']}, which is none of "
            f"its configurations. Correct the manifest and warm again."
        )
        if settings.strict:
            raise CacheMiss(fault)
        warn_once(str(problem.keys[0]), fault)
        outcome = benchmark()
    tuner.cache[problem.key] = problem.config(outcome["config"])
    problem.record(outcome["config"])
    if not benchmarked:
        timings = {problem.config(choice): times for choice, times in outcome.get("timings", ())}
        tuner.configs_timings = {config: times for config, times in timings.items() if config}
    return benchmarked


def _benchmark(problem: Problem, bench: Callable[[], None]) -> Row:
    """Run Triton's benchmark, and give its outcome as an entry holds it."""
    with importing:
        from jitkern._compilers.process import CompilerProcess

    with CompilerProcess() as process:
        token = benchmarking.set(process.compile)
        try:
            bench()
        finally:
            benchmarking.reset(token)
    timings, winner = problem.tuner.configs_timings, problem.tuner.cache[problem.key]
    if timings[winner] == [math.inf] * 3:
        raise _NoWinner
    outcome: Row = {"config": problem.choice(winner)}
    with suppress(TypeError, ValueError):  # a library's own `do_bench` may return anything
        rows = [[problem.choice(config), times] for config, times in timings.items()]
        outcome["timings"] = json.loads(json.dumps(rows))
    return outcome


def before_pruned_call(tuner: Any, key: tuple[Any, ...], call: Call) -> None:
    """Make the choice for a key the same, whichever of its calls comes first.

    Triton keeps the first call's choice for the later ones, however those are pruned. So a
    recording notes that choice for each list of configurations, and a worker looks for it even
    where pruning leaves a single one.
    """
    if key in tuner.cache and not records_everything():
        return
    tuner.nargs = dict(zip(tuner.arg_names, call.args, strict=False))
    configs = list(tuner.prune_configs(call.kwargs))
    with suppress(Unreplayable):  # `choose` reports it
        if key in tuner.cache:
            if configs != [tuner.cache[key]]:
                problem = Problem(tuner, key, configs)
                if choice := problem.choice(tuner.cache[key]):
                    problem.record_if_new(choice)
        elif len(configs) == 1:
            problem = Problem(tuner, key, configs)
            if (entry := problem.stored()) and (config := problem.config(entry.metadata["config"])):
                problem.record(entry.metadata["config"])
                tuner.cache[key], tuner.configs_timings, tuners[id(tuner)] = config, {}, tuner
                _as_after_tuning(tuner, key, call)
