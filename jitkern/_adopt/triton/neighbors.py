"""What traffic is likely to need next: a recorded specialisation, with one constant changed.

Servers turn a request's options into boolean constants, and round its sizes up to powers of two.
"""

import ast
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from jitkern._adopt.triton.forms import groups_of, varying_constants, with_kinds
from jitkern._manifest.ecosystems import Row
from jitkern._model.key import canonical_json

_DOUBLINGS = 4
_LARGEST = 1024  # unless a larger one was recorded: a block that size can take minutes to compile


class Neighbor(NamedTuple):
    constant: str
    row: Row  # a general form, so that it serves any size


def neighbors(
    rows: Sequence[Row], function: ast.FunctionDef, untyped: Collection[str], tuned: Collection[str]
) -> list[Neighbor]:
    """Those of one kernel's rows, the likeliest first. `tuned` are the autotuner's constants."""
    varying, ranked = varying_constants(rows, untyped), []
    groups = [
        [with_kinds(group.row, kinds) for kinds in (group.usual, group.strided)]
        for group in groups_of(rows, untyped)
    ]
    for forms in groups:
        for name, value in forms[0]["constants"].items():
            if name in tuned or name.partition(".")[0] in untyped:
                continue
            recorded = [row["constants"].get(name) for row in rows]
            for distance, other in _values_near(value, recorded):
                # What has varied will vary again. Any other number may be a fixed tile's size.
                rank = distance if name in varying or type(value) is bool else 2 * distance + 1
                for number, form in enumerate(forms):
                    for row in _with_constant(form, name, other, function):
                        ranked.append((rank + 2 * number, Neighbor(name, row)))
    built = (form for forms in groups for form in forms)
    unique: dict[str, Neighbor | None] = dict.fromkeys(map(_identity, built))
    for _, neighbor in sorted(ranked, key=lambda pair: pair[0]):
        unique.setdefault(_identity(neighbor.row), neighbor)
    return [neighbor for neighbor in unique.values() if neighbor]


def _identity(row: Row) -> str:
    return canonical_json(row | {"arch": None})


def _values_near(value: object, recorded: Sequence[object]) -> Iterator[tuple[int, int]]:
    if type(value) is bool:
        yield 1, not value
    elif type(value) is int and value > 0 and value.bit_count() == 1:
        largest = max(_LARGEST, *(one for one in recorded if type(one) is int))
        for distance in range(1, _DOUBLINGS + 1):
            near = value << distance, value >> distance
            yield from ((distance, other) for other in near if 0 < other <= largest)


def _with_constant(row: Row, name: str, value: int, function: ast.FunctionDef) -> Iterator[Row]:
    yield (row := row | {"constants": row["constants"] | {name: value}})
    pointers = {place: kind for place, kind in row["args"].items() if kind.startswith("*")}
    guarded = sorted(pointers.keys() & _guarded(function, name)) if value is False else []
    # For an array that is not needed then, a caller passes None, or any array that it has.
    for idle in [*([place] for place in guarded), guarded] if guarded else []:
        others = {place: kind for place, kind in row["args"].items() if place not in idle}
        yield row | {"args": others, "constants": row["constants"] | dict.fromkeys(idle, "None")}
        yield row | {"args": row["args"] | dict.fromkeys(idle, _first(function, pointers))}


def _first(function: ast.FunctionDef, pointers: dict[str, str]) -> str:
    return next(pointers[one.arg] for one in function.args.args if one.arg in pointers)


@cache
def _guarded(function: ast.FunctionDef, flag: str) -> set[str]:
    """The names that are used only under `if flag:` or `if flag and ...:`."""

    def names(node: ast.AST, skipped: str) -> Iterator[str]:
        match node:
            case ast.Name(id=name):
                yield name
            case ast.If(
                test=ast.Name(id=name) | ast.BoolOp(ast.And(), [ast.Name(id=name), *_])
            ) if name == skipped:
                yield from (one for child in node.orelse for one in names(child, skipped))
            case _:
                yield from (
                    one for child in ast.iter_child_nodes(node) for one in names(child, skipped)
                )

    return {*names(function, "")} - {*names(function, flag)}
