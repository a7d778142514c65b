"""One question put to Triton's autotuner, as the cache and a manifest know it."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import triton
from triton.runtime.autotuner import Heuristics
from triton.runtime.jit import JITFunction

from jitkern._adopt.triton.compiling import record_row
from jitkern._adopt.triton.extraction import Extraction, surprises_as_unreplayable
from jitkern._adopt.triton.keys import tuning_key
from jitkern._adopt.triton.recipe import spellings_of, target_arch
from jitkern._base.events import recording_to
from jitkern._cache.lookup import look_up
from jitkern._cuda.driver import device_facts
from jitkern._manifest.ecosystems import Row
from jitkern._manifest.recording import recorded_choice
from jitkern._model.arch import arch_name
from jitkern._model.entry import Entry
from jitkern._model.key import canonical_json, digest


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # with `grid` and `warmup`


def jit_function(tuner: Any) -> Any:
    return _wrappers(tuner)[-1]


def _wrappers(tuner: Any) -> list[Any]:
    return [tuner] if isinstance(tuner, JITFunction) else [tuner, *_wrappers(tuner.fn)]


class Problem:
    """Which of `configs` to use for `key`. A *choice* is one of them, written as plain values."""

    @surprises_as_unreplayable()
    def __init__(self, tuner: Any, key: tuple[Any, ...], configs: Sequence[Any]) -> None:
        self.tuner, self.key = tuner, key
        places = {id(config): place for place, config in enumerate(tuner.configs)}
        self._configs = sorted(configs, key=lambda config: places.get(id(config), len(places)))
        self.spellings = spellings_of(jit_function(tuner), self._row)
        self.keys = [tuning_key(row, extraction.files) for row, extraction in self.spellings]
        self.legal = self._by_name(self._configs)

    def _row(self, extraction: Extraction) -> Row:
        driver = triton.runtime.driver.active
        candidates = [_values(config, extraction) for config in self._configs]
        row: Row = {
            "op": extraction.op,
            "gpu": device_facts(driver.get_current_device()).name,
            "arch": arch_name(target_arch(driver.get_current_target())),
            "key": extraction.label(self.key),
            # In any order, since some libraries list them from a set.
            "candidates": digest({"configs": sorted(map(digest, candidates))})[:12],
        }
        heuristics = [one for one in _wrappers(self.tuner) if isinstance(one, Heuristics)]
        computed = {name for one in heuristics for name in one.values}
        if replaced := sorted(computed & {name for values in candidates for name in values}):
            row["heuristics"] = replaced
        return row

    def _by_name(self, configs: Iterable[Any]) -> list[tuple[Row, Any]]:
        """Each configuration with its choice. Those that differ only in a hook are numbered."""
        named = []
        for literal in range(len(self.spellings)):
            extraction, seen = Extraction(jit_function(self.tuner), bool(literal)), list[str]()
            for config in configs:
                values = _values(config, extraction)
                twins = seen.count(name := canonical_json(values))
                seen.append(name)
                named.append((values | ({"pre_hook": twins} if twins else {}), config))
        return named

    @cached_property
    @surprises_as_unreplayable()
    def _known(self) -> dict[str, tuple[Row, Any]]:
        """With those that were pruned away, since Triton lets them serve later calls of a key."""
        everything = self.legal + self._by_name(self.tuner.configs)
        known: dict[str, tuple[Row, Any]] = {}
        for choice, config in everything:
            known.setdefault(canonical_json(choice), (choice, config))  # it tells 1 from True
        return known

    def config(self, choice: Row) -> Any:
        """The configuration that a choice names, or `None`."""
        return self._known.get(canonical_json(choice), (None, None))[1]

    def choice(self, config: Any) -> Row | None:
        return next((choice for choice, one in self._known.values() if one is config), None)

    def stored(self) -> Entry | None:
        return next(filter(None, map(look_up, self.keys)), None)

    def record(self, choice: Row) -> None:
        row, extraction = self.spellings[0]
        # Sorted, as a choice that was read from the cache is, so that the manifest is the same.
        record_row("autotuned", row | {"config": dict(sorted(choice.items()))}, extraction)

    def record_if_new(self, choice: Row) -> None:
        """Record a choice that was not measured for this problem, unless the manifest has one."""
        if self.recorded_choice() is None:
            self.record(choice)

    def recorded_choice(self) -> Row | None:
        row, extraction = self.spellings[0]
        if not recording_to(row["op"]):
            return None
        sources = [source.name for source in extraction.sources()]
        earlier = recorded_choice("autotuned", row | {"sources": sources})
        return earlier and dict(earlier["config"])


def _values(config: Any, extraction: Extraction) -> Row:
    return {name: extraction.constant(value) for name, value in config.all_kwargs().items()}
