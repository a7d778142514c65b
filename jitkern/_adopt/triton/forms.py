"""What a specialisation assumes of its arguments, and the general forms that assume less.

Triton assumes that an integer is 1, or a multiple of 16, or fits 32 bits, and that a pointer is
aligned to 16 bytes. This module reads and writes those assumptions in a row, and needs no Triton.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jitkern._manifest.ecosystems import Row
from jitkern._model.key import canonical_json

ONE = "1"  # the kind of an integer that Triton has made a constant

# The kind of each run-time value, such as `i32:16`, by its place, such as `n` or `sizes.0`.
Kinds = dict[str, str]

_MOST_SIZES = 4  # that each get a form of their own
_TYPED = r"constexpr|\b(u?int\d*|[iu]\d+)(_t)?\b"


def map_type(
    kind: Any, path: tuple[int, ...], change: Callable[[Any, tuple[int, ...]], Any]
) -> Any:
    """A type of Triton's signature, which may be a tuple of them, with each one changed."""
    if not isinstance(kind, tuple):
        return change(kind, path)
    items = [map_type(item, (*path, i), change) for i, item in enumerate(kind)]
    return type(kind)(*items) if hasattr(kind, "_fields") else tuple(items)


def definition(text: str, function: str) -> ast.FunctionDef:
    found = (
        n for n in ast.parse(text).body if isinstance(n, ast.FunctionDef) and n.name == function
    )
    if node := next(found, None):
        return node
    raise ValueError(f"its source does not define {function}")


def untyped_parameters(text: str, function: str) -> set[str]:
    """The parameters whose type Triton takes from each call's value, read from a source file."""
    return {
        one.arg
        for one in ast.walk(definition(text, function).args)
        if isinstance(one, ast.arg)
        if not (one.annotation and re.search(_TYPED, ast.unparse(one.annotation)))
    }


def _leaves(node: ast.AST, place: str) -> Iterator[tuple[str, ast.Constant]]:
    """The types inside the expression of a tuple, or of a named tuple."""
    if isinstance(node, ast.Constant):
        yield place, node
    elif isinstance(node, ast.Tuple | ast.Call):
        for index, item in enumerate(node.elts if isinstance(node, ast.Tuple) else node.args):
            yield from _leaves(item, f"{place}.{index}")


def _inside(name: str, text: str) -> list[tuple[str, ast.Constant]] | None:
    is_tuple = text.startswith(("(", "_named("))
    return list(_leaves(ast.parse(text, mode="eval").body, name)) if is_tuple else None


def kinds_of(args: Mapping[str, str], constants: Row, untyped: Collection[str]) -> Kinds:
    kinds: Kinds = {}
    for name, text in args.items():
        leaves = _inside(name, text)
        kinds |= {name: text} if leaves is None else {p: str(leaf.value) for p, leaf in leaves}
    for place, value in constants.items():
        if type(value) is int and value == 1 and _parameter(place) in untyped:
            kinds[place] = ONE
    return kinds


def with_kinds(row: Row, kinds: Kinds) -> Row:
    """The row of the same kernel, under other assumptions."""
    args = {place: kind for place, kind in kinds.items() if "." not in place and kind != ONE}
    for name, text in row["args"].items():
        if (leaves := _inside(name, text)) is not None:
            data = text.encode()  # a node's offsets count bytes
            for place, leaf in reversed(leaves):
                kind = "constexpr" if kinds[place] == ONE else kinds[place]
                data = b"%b%a%b" % (data[: leaf.col_offset], kind, data[leaf.end_col_offset :])
            args[name] = data.decode()
    constants = {
        p: value
        for p, value in row["constants"].items()
        if kinds.get(p, "constexpr") == "constexpr"
    }
    ones = {place: 1 for place, kind in kinds.items() if kind == ONE}
    return {**row, "args": args, "constants": constants | ones}


def _parameter(place: str) -> str:
    return place.partition(".")[0]


def _plain(kind: str) -> str:
    return "i32" if kind == ONE else kind.removesuffix(":16")


def _plain_kinds(kinds: Kinds, untyped: Collection[str] = (), width: str = "") -> Kinds:
    """With no assumption but the types, and with the untyped integers all of one `width`."""
    plain = {place: _plain(kind) for place, kind in kinds.items()}
    integers = (p for p, kind in plain.items() if kind in ("i32", "i64", "u64"))
    return plain | {place: width for place in integers if _parameter(place) in untyped}


def widenable(actual: Kinds, untyped: Collection[str]) -> set[str]:
    """No cache has each mix of widths, so a call that needs 64 bits may get them for more."""
    places = {place for place in actual if _parameter(place) in untyped}
    return places if any(_plain(actual[place]) == "i64" for place in places) else set()


def fits(assumed: str, actual: str, may_widen: bool) -> bool:
    if assumed == ONE or (assumed.endswith(":16") and not actual.endswith(":16")):
        return assumed == actual
    widens = (_plain(actual), _plain(assumed)) == ("i32", "i64")
    return _plain(assumed) == _plain(actual) or (widens and may_widen)


def holds(assumed: Kinds, actual: Kinds, untyped: Collection[str]) -> bool:
    """Whether a binary built for `assumed` can take a call whose own specialisation is `actual`."""
    widens = widenable(actual, untyped)
    return assumed.keys() == actual.keys() and all(
        fits(assumed[place], kind, place in widens) for place, kind in actual.items()
    )


def retyped(assumed: Kinds, actual: Kinds) -> tuple[frozenset[str], frozenset[str]]:
    """The ones that such a binary takes at run time, and the integers that it widens."""
    ones = (place for place, kind in actual.items() if kind == ONE != assumed[place])
    widened = (place for place, kind in actual.items() if _plain(kind) != _plain(assumed[place]))
    return frozenset(ones), frozenset(widened)


def generality(assumed: Kinds, actual: Kinds) -> tuple[int, int]:
    """Orders the binaries that hold for a call: the fewest widened, then the most assumptions."""
    widened = sum(_plain(kind) != _plain(actual[place]) for place, kind in assumed.items())
    return widened, sum(kind != actual[place] for place, kind in assumed.items())


class Group(NamedTuple):
    """The rows of one kernel that differ only in what they assume, and what held in all of them."""

    row: Row  # any of them
    steady: Kinds
    usual: Kinds  # of the sizes, only what held in every row of the kernel
    strided: Kinds  # nothing of the sizes


def groups_of(rows: Iterable[Row], untyped: Collection[str]) -> Iterator[Group]:
    groups: dict[str, list[tuple[Row, Kinds]]] = defaultdict(list)
    seen: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        kinds = kinds_of(row["args"], row["constants"], untyped)
        groups[canonical_json(with_kinds(row, _plain_kinds(kinds)))].append((row, kinds))
        for place, kind in kinds.items():
            seen[place].add(kind)
    for (row, kinds), *others in groups.values():
        steady = {p: kind for p, kind in kinds.items() if all(o[p] == kind for _, o in others)}
        # Strides and addresses seldom change with a request's size, and vector loads rest on them.
        strided = {p: k for p, k in steady.items() if k.startswith("*") or "stride" in p.lower()}
        usual = strided | {p: kind for p, kind in steady.items() if len(seen[p]) == 1}
        plain = _plain_kinds(kinds)
        yield Group(row, plain | steady, plain | usual, plain | strided)


def general_forms(rows: Sequence[Row], untyped: Collection[str]) -> Iterator[tuple[Row, str]]:
    """For rows of one kernel: each general form, and the calls that would miss without it."""
    for row, steady, usual, strided in groups_of(rows, untyped):
        # A size may have been a multiple of 16 by chance, and the others must not go with it.
        sizes = [place for place in usual if usual[place] != strided[place] and len(rows) > 1]
        but_one = (usual | {place: strided[place]} for place in sizes[-_MOST_SIZES:])
        yield from ((with_kinds(row, kinds), "") for kinds in (steady, usual, *but_one, strided))
        yield with_kinds(row, _plain_kinds(steady)), "a new size"
        yield with_kinds(row, _plain_kinds(steady, untyped, "i32")), "a new size"
        yield with_kinds(row, _plain_kinds(steady, untyped, "i64")), "an integer of 64 bits"


def varying_constants(rows: Iterable[Row], untyped: Collection[str]) -> set[str]:
    """The constants and options that have more than one value among rows of one kernel."""
    values = []
    for row in rows:
        plain = with_kinds(row, _plain_kinds(kinds_of(row["args"], row["constants"], untyped)))
        values.append(row["options"] | plain["constants"])
    names = {name for one in values for name in one}
    return {name for name in names if len({canonical_json(v.get(name)) for v in values}) > 1}
