"""Takes the autotuning choice of the nearest key, for a key that has none."""

import math
from collections.abc import Iterator
from contextlib import suppress
from heapq import merge
from itertools import zip_longest
from typing import Any

import numpy

from jitkern._adopt.triton.compiling import trying
from jitkern._adopt.triton.keys import tuning_key, values_in
from jitkern._adopt.triton.problem import Call, Problem
from jitkern._adopt.triton.substitution import note_substitution
from jitkern._base.errors import CacheMiss
from jitkern._base.settings import current_settings
from jitkern._cache.catalog import family_of
from jitkern._cache.lookup import look_up
from jitkern._manifest.ecosystems import Row
from jitkern._model.key import canonical_json

_Neighbour = tuple[int, float, str, str]  # how unlike and how far apart, its key, its candidates


def borrow(problem: Problem, call: Call | None) -> Row | None:
    """The nearest choice that pruning allows for this call, and that has a binary to run it."""
    legal = {canonical_json(choice): config for choice, config in problem.legal}
    lacking: dict[str, Any] = {}
    wanted = problem.keys[0]
    values = values_in(str(wanted.constants["key"]))
    for *_, key, candidates in merge(*(family_of(k, _Keys).nearest(values) for k in problem.keys)):
        other = {"key": key, "candidates": candidates}
        keys = (tuning_key(row | other, extraction.files) for row, extraction in problem.spellings)
        entry = next(filter(None, map(look_up, keys)), None)
        name = canonical_json(entry and entry.metadata["config"])
        if entry and name in legal and name not in lacking:
            with suppress(CacheMiss), trying():
                _look_for_binary(problem.tuner, legal[name], call)
                note_substitution(wanted, f"the choice for the key {key}")
                return dict(entry.metadata["config"])
            lacking[name] = legal[name]
            if len(lacking) == len(legal):
                break
    if lacking and current_settings().strict:  # this miss says what the binary lacks
        _look_for_binary(problem.tuner, next(iter(lacking.values())), call)
    return None


class _Keys:
    """The keys that have a choice, as a column for each of their values."""

    def __init__(self, summaries: list[Any]) -> None:
        self._summaries = summaries
        self._codes: dict[object, int] = {None: 0}  # for values that are no numbers; 0 is none
        columns = list(zip_longest(*(values for _, _, values in summaries)))
        self._sizes = [numpy.array(list(map(_size, column))) for column in columns]
        self._kinds = [numpy.array(list(map(self._code, column))) for column in columns]

    def _code(self, value: object) -> int:
        return (
            -1
            if isinstance(value, int | float)
            else self._codes.setdefault(value, len(self._codes))
        )

    def nearest(self, values: list[object]) -> Iterator[_Neighbour]:
        """By how many values are unlike, and then how far apart the sizes are, by their ratios."""
        unlike, apart = numpy.zeros((2, len(self._summaries)))
        padded = [*values, *[None] * len(self._sizes)]
        for value, sizes, kinds in zip(padded, self._sizes, self._kinds, strict=False):
            unlike += kinds != (code := self._code(value))
            if code < 0:
                apart += numpy.where(kinds < 0, abs(sizes - _size(value)), 0)
        for _ in self._summaries:  # the first nearly always serves, so nothing is sorted
            best = numpy.where(unlike == unlike.min(), apart, numpy.inf).argmin()
            key, candidates, _ = self._summaries[best]
            yield int(unlike[best]), float(apart[best]), key, candidates
            unlike[best] = numpy.inf


def _size(value: object) -> float:
    return math.asinh(value) if isinstance(value, int | float) else 0.0  # a logarithm that takes 0


def _look_for_binary(tuner: Any, config: Any, call: Call | None) -> None:
    """Take the call through its heuristics as far as its binary, and launch nothing."""
    if call:
        named = call.kwargs | config.all_kwargs()
        if config.pre_hook:  # it may shape a tensor descriptor
            config.pre_hook(tuner.nargs | named)
        tuner.fn.run(*call.args, **named | {"warmup": True})
