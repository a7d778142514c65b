"""Finds a cached binary that can run a call whose exact specialisation is not cached."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from jitkern._adopt.triton import forms
from jitkern._adopt.triton.equivalence import difference
from jitkern._adopt.triton.forms import ONE, Kinds, kinds_of
from jitkern._adopt.triton.keys import triton_key
from jitkern._adopt.triton.recipe import ALIGNED, Spelling
from jitkern._base.events import count, missed_ops, warn_once
from jitkern._base.settings import Settings
from jitkern._cache.catalog import family_of
from jitkern._cache.lookup import look_up
from jitkern._manifest.ecosystems import Row
from jitkern._model.entry import Entry
from jitkern._model.key import Key, digest


class Substitute(NamedTuple):
    source: Any  # what Triton would have compiled to get the entry
    key: Key
    entry: Entry
    difference: str


def may_substitute(settings: Settings) -> bool:
    return (settings.expects_hits or settings.background) and not settings.exact


def note_substitution(wanted: Key, instead: str) -> None:
    count("substitutions", wanted)
    missed_ops[wanted.op] = None
    warn_once(digest(wanted.recipe()), f"{wanted} is not cached, so it runs {instead}")


def find_substitute(source: Any, spellings: Sequence[Spelling], arch: int) -> Substitute | str:
    """The most specific cached binary that gives the call's result. Else why none may run."""
    untyped = untyped_of(source.fn)
    actual = kinds_of(spellings[0].row["args"], spellings[0].row["constants"], untyped)
    candidates = [
        (forms.generality(assumed, actual), sorted(assumed.items()), number, assumed)
        for number, spelling in enumerate(spellings)
        for assumed in _candidates(spelling, arch, actual, untyped)
    ]
    differences: dict[object, str | None] = {}
    for *_, number, assumed in sorted(candidates, key=lambda candidate: candidate[:3]):
        # Each key is made from the call's own row, so only the assumptions can differ from it.
        row, extraction = spellings[number]
        key, retyping = (
            triton_key(forms.with_kinds(row, assumed), extraction.files, arch),
            forms.retyped(assumed, actual),
        )
        if not differences.get(retyping) and (entry := look_up(key)):
            if found := difference(source, *retyping):
                differences[retyping] = f"{found}, for {', '.join(sorted(set().union(*retyping)))}"
                continue
            changes = (f"{p} as {kind}" for p, kind in assumed.items() if kind != actual[p])
            return Substitute(_source_of(source, assumed), key, entry, ", ".join(changes))
    cause = next(iter(differences.values()), None)
    return f"A general form may compute another value of {cause}." if cause else ""


def untyped_of(function: Any) -> set[str]:
    return {p.name for p in function.params if not (p.is_constexpr or p.annotation_type)}


class _Family:
    """What each cached binary of one kernel assumes. Binary i is bit i of each set."""

    def __init__(self, untyped: set[str], summaries: list[Row]) -> None:
        self._untyped = untyped
        self._kinds = [kinds_of(one["args"], one["ones"], untyped) for one in summaries]
        self._assuming: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        for number, kinds in enumerate(self._kinds):
            for place, kind in kinds.items():
                self._assuming[place][kind] |= 1 << number

    def holding(self, actual: Kinds) -> Iterator[Kinds]:
        found, widens = (1 << len(self._kinds)) - 1, forms.widenable(actual, self._untyped)
        for place, theirs in actual.items():
            sets = self._assuming[place].items()
            found &= sum(bits for ours, bits in sets if forms.fits(ours, theirs, place in widens))
        while found:
            if (kinds := self._kinds[(found & -found).bit_length() - 1]).keys() == actual.keys():
                yield kinds
            found &= found - 1


def _candidates(spelling: Spelling, arch: int, actual: Kinds, untyped: set[str]) -> Iterator[Kinds]:
    key = triton_key(spelling.row, spelling.extraction.files, arch)
    yield from family_of(key, partial(_Family, untyped)).holding(actual)
    # The shared tier is never listed, but it can be asked for what `warm` would have built.
    for form, _ in forms.general_forms([spelling.row], untyped):
        if forms.holds(
            assumed := kinds_of(form["args"], form["constants"], untyped), actual, untyped
        ):
            yield assumed


def _source_of(source: Any, assumed: Kinds) -> Any:
    names, constants, attributes = source.fn.arg_names, dict(source.constants), {}

    def retype(kind: Any, path: tuple[int, ...]) -> Any:
        new = assumed.get(".".join([names[path[0]], *map(str, path[1:])]), "constexpr")
        if new in (ONE, "constexpr"):
            return "constexpr"
        constants.pop(path, None)
        if new.endswith(":16"):
            attributes[path] = ALIGNED
        return new.removesuffix(":16")

    signature = {
        name: forms.map_type(source.signature[name], (i,), retype) for i, name in enumerate(names)
    }
    return type(source)(source.fn, signature, constants, attributes)
