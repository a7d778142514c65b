"""Finds a cached binary that can run a call whose exact specialisation is not cached."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jitkern._adopt.triton.forms import (
    ONE,
    Kinds,
    general_forms,
    generality,
    holds,
    kinds_of,
    with_kinds,
)
from jitkern._adopt.triton.keys import Specialization, triton_key
from jitkern._adopt.triton.recipe import ALIGNED, Spelling
from jitkern._base.events import count, warn_once
from jitkern._base.settings import Settings
from jitkern._cache.lookup import look_up
from jitkern._cache.nearest import cached_recipes
from jitkern._model.entry import Entry
from jitkern._model.key import Key, digest


class Substitute(NamedTuple):
    source: Any  # what Triton would have compiled to get the entry
    key: Key
    entry: Entry
    difference: str


def may_substitute(settings: Settings) -> bool:
    return (settings.strict or settings.background) and not settings.exact


def note_substitution(wanted: Key, instead: str) -> None:
    count("substitutions", wanted)
    warn_once(digest(wanted.recipe()), f"{wanted} is not cached, so it runs {instead}")


def find_substitute(source: Any, spellings: Sequence[Spelling], arch: int) -> Substitute | None:
    """The most specific cached binary whose assumptions all hold for the call."""
    untyped = untyped_of(source.fn)
    actual = kinds_of(spellings[0].row["args"], spellings[0].row["constants"], untyped)
    candidates = [
        (generality(assumed, actual), digest(key.recipe()), assumed, key)
        for spelling in spellings
        for assumed, key in _candidates(spelling, arch, actual, untyped)
    ]
    for _, _, assumed, key in sorted(candidates, key=lambda candidate: candidate[:2]):
        if entry := look_up(key):
            changes = (f"{p} as {kind}" for p, kind in assumed.items() if kind != actual[p])
            return Substitute(_retyped(source, assumed), key, entry, ", ".join(changes))
    return None


def untyped_of(function: Any) -> set[str]:
    return {p.name for p in function.params if not (p.is_constexpr or p.annotation_type)}


def _candidates(
    spelling: Spelling, arch: int, actual: Kinds, untyped: set[str]
) -> Iterator[tuple[Kinds, Key]]:
    """Each key is made from the call's own row, so only the assumptions can differ from it."""
    row, files = spelling.row, spelling.extraction.files
    for recipe in cached_recipes(row["op"], arch, Specialization.name):
        assumed = kinds_of(recipe["types"], recipe["constants"], untyped)
        if holds(assumed, actual, untyped):
            key = triton_key(with_kinds(row, assumed), files, arch)
            if digest(key.recipe()) == digest(recipe):
                yield assumed, key
    # The shared tier is never listed, but it can be asked for what `warm` would have built.
    for form, _ in general_forms([row], untyped):
        if holds(assumed := kinds_of(form["args"], form["constants"], untyped), actual, untyped):
            yield assumed, triton_key(form, files, arch)


def _retyped(source: Any, assumed: Kinds) -> Any:
    names, constants, attributes = source.fn.arg_names, dict(source.constants), {}

    def retype(kind: Any, path: tuple[int, ...]) -> Any:
        if isinstance(kind, tuple):
            items = [retype(item, (*path, i)) for i, item in enumerate(kind)]
            return type(kind)(*items) if hasattr(kind, "_fields") else tuple(items)
        new = assumed.get(".".join([names[path[0]], *map(str, path[1:])]), "constexpr")
        if new in (ONE, "constexpr"):
            return "constexpr"
        constants.pop(path, None)
        if new.endswith(":16"):
            attributes[path] = ALIGNED
        return new.removesuffix(":16")

    signature = {name: retype(source.signature[name], (i,)) for i, name in enumerate(names)}
    return type(source)(source.fn, signature, constants, attributes)
