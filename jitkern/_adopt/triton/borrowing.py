"""Takes the autotuning choice of the nearest key, for a key that has none."""

import ast
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from jitkern._adopt.triton.compiling import trying
from jitkern._adopt.triton.keys import AdoptedChoice, tuning_key
from jitkern._adopt.triton.problem import Call, Problem
from jitkern._adopt.triton.substitution import note_substitution
from jitkern._base.errors import CacheMiss
from jitkern._base.settings import current_settings
from jitkern._cache.lookup import look_up
from jitkern._cache.nearest import cached_recipes
from jitkern._manifest.ecosystems import Row
from jitkern._model.key import Key, canonical_json, digest


def borrow(problem: Problem, call: Call | None) -> Row | None:
    """The nearest choice that pruning allows for this call, and that has a binary to run it."""
    legal = {canonical_json(choice): config for choice, config in problem.legal}
    lacking: dict[str, Any] = {}
    wanted = problem.keys[0]
    for key in sorted(_neighbours(problem), key=lambda key: _distance(wanted, key)):
        entry = look_up(key)
        name = canonical_json(entry and entry.metadata["config"])
        if entry and name in legal and name not in lacking:
            with suppress(CacheMiss), trying():
                _look_for_binary(problem.tuner, legal[name], call)
                note_substitution(wanted, f"the choice for the key {key.constants['key']}")
                return dict(entry.metadata["config"])
            lacking[name] = legal[name]
    if lacking and current_settings().strict:  # this miss says what the binary lacks
        _look_for_binary(problem.tuner, next(iter(lacking.values())), call)
    return None


def _neighbours(problem: Problem) -> Iterator[Key]:
    """The cached choices for the same source and GPU model."""
    wanted = problem.keys[0]
    for recipe in cached_recipes(wanted.op, wanted.arch, AdoptedChoice.name):
        other = {"key": recipe["constants"]["key"], **recipe["options"]}
        for row, extraction in problem.spellings:
            if digest((key := tuning_key(row | other, extraction.files)).recipe()) == digest(
                recipe
            ):
                yield key


def _distance(wanted: Key, other: Key) -> tuple[int, float, str]:
    """How many values are unlike, and then how far apart the sizes are, by their ratios."""
    unlike, apart = 0, 0.0
    for ours, theirs in zip_longest(_values(wanted), _values(other)):
        if {type(ours), type(theirs)} <= {int, float}:
            apart += abs(math.asinh(ours) - math.asinh(theirs))  # a logarithm that takes 0 too
        else:
            unlike += ours != theirs
    return unlike, apart, digest(other.recipe())


def _values(key: Key) -> list[Any]:
    nodes = ast.walk(ast.parse(str(key.constants["key"]), mode="eval"))
    return [node.value for node in nodes if isinstance(node, ast.Constant)]


def _look_for_binary(tuner: Any, config: Any, call: Call | None) -> None:
    """Take the call through its heuristics as far as its binary, and launch nothing."""
    if call:
        named = call.kwargs | config.all_kwargs()
        if config.pre_hook:  # it may shape a tensor descriptor
            config.pre_hook(tuner.nargs | named)
        tuner.fn.run(*call.args, **named | {"warmup": True})
