"""Keeps what `@triton.autotune` chose, for each GPU model, as an entry with no binary."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import triton
from triton.runtime.autotuner import Heuristics
from triton.runtime.jit import JITFunction

from jitkern._adopt.triton.compiling import forbid_if_strict, name_unrecorded, record_row
from jitkern._adopt.triton.extraction import Extraction, Unreplayable, surprises_as_unreplayable
from jitkern._adopt.triton.kernel import benchmarking
from jitkern._adopt.triton.keys import Choice, tuning_key
from jitkern._adopt.triton.recipe import target_arch
from jitkern._base.errors import CacheMiss
from jitkern._base.events import warn_once
from jitkern._base.locking import importing
from jitkern._base.settings import current_settings
from jitkern._cache.lookup import get
from jitkern._compilers.toolchain import installed_version
from jitkern._cuda.driver import device_facts
from jitkern._manifest.ecosystems import Row
from jitkern._model.arch import arch_name
from jitkern._model.entry import Entry, without_binary
from jitkern._model.key import Key, canonical_json, digest

tuners: "WeakValueDictionary[int, Any]" = WeakValueDictionary()  # those that hold a choice


def choose(
    tuner: Any, key: tuple[Any, ...], configs: Sequence[Any], bench: Callable[[], None]
) -> bool:
    """`Autotuner.check_disk_cache`: fills `tuner.cache[key]`, and is false if it had to `bench`."""
    if len(configs) == 1:
        tuner.cache[key] = configs[0]
        return True
    function, computed = tuner.fn, set[str]()
    while not isinstance(function, JITFunction):
        computed.update(function.values if isinstance(function, Heuristics) else ())
        function = function.fn
    try:
        problem, candidates, extraction = _describe(function, key, configs, computed)
    except Unreplayable as obstacle:
        forbid_if_strict(function, obstacle)
        name_unrecorded(function, str(obstacle))
        bench()
        return False

    benchmarked = False
    spellings = list(map(canonical_json, candidates))  # which tell 1 from 1.0 and True
    tuners[id(tuner)] = tuner

    def benchmark() -> Row:
        nonlocal benchmarked
        benchmarked = True
        with importing:
            from jitkern._compilers.process import CompilerProcess

        with CompilerProcess() as process:
            token = benchmarking.set(process.compile)
            try:
                bench()
            finally:
                benchmarking.reset(token)
        return next(
            c for c, one in zip(candidates, configs, strict=True) if one is tuner.cache[key]
        )

    def decide(cache_key: Key) -> Entry:
        earlier = _recorded_choice(problem, extraction)
        config = earlier if earlier and canonical_json(earlier) in spellings else benchmark()
        return without_binary(cache_key, str(installed_version(Choice.name)), {"config": config})

    cache_key = tuning_key(problem, extraction.files)
    config = get(cache_key, decide).metadata["config"]
    if canonical_json(config) not in spellings:
        fault = (
            f"the cached choice for {cache_key} is {config}, which is none of its configurations. "
            f"Correct the manifest and warm again."
        )
        if current_settings().strict:
            raise CacheMiss(fault)
        warn_once(str(cache_key), fault)
        config = benchmark()
    tuner.cache[key] = configs[spellings.index(canonical_json(config))]
    record_row("autotuned", _with_choice(problem, config), extraction)
    if not benchmarked:
        tuner.configs_timings = {}  # Triton hands these to its listener
    return not benchmarked


@surprises_as_unreplayable()
def _describe(
    function: Any, key: tuple[Any, ...], configs: Sequence[Any], computed: set[str]
) -> tuple[Row, list[Row], Extraction]:
    """The tuning problem and its candidates. `computed` are set by `@triton.heuristics`."""
    driver = triton.runtime.driver.active
    arch, extraction = target_arch(driver.get_current_target()), Extraction(function)
    candidates = [
        {name: extraction.constant(value) for name, value in config.all_kwargs().items()}
        for config in configs
    ]
    problem: Row = {
        "op": extraction.op,
        "gpu": device_facts(driver.get_current_device()).name,
        "arch": arch_name(arch),
        "key": extraction.expression(key),
        # In any order, since some libraries list them from a set.
        "candidates": digest({"configs": sorted(map(digest, candidates))})[:12],
    }
    if replaced := sorted(computed & {name for candidate in candidates for name in candidate}):
        problem["heuristics"] = replaced
    return problem, candidates, extraction


def _with_choice(problem: Row, config: Row) -> Row:
    """The problem's row with its choice, sorted like one that was read from the cache."""
    return problem | {"config": dict(sorted(config.items()))}


def _recorded_choice(problem: Row, extraction: Extraction) -> Row | None:
    if not current_settings().record:
        return None
    with importing:
        from jitkern._manifest.recording import recorded_choice

    sources = [source.name for source in extraction.sources()]
    return recorded_choice("autotuned", problem | {"sources": sources})
