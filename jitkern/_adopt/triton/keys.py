"""The two kinds of entry that Triton's runtime needs, and their keys."""

import ast
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from jitkern._compilers.triton import triton_release
from jitkern._manifest.ecosystems import Row
from jitkern._model.arch import parse_arch
from jitkern._model.dtypes import parse_dtype
from jitkern._model.key import CHOICE_TILE, NO_DTYPE, Key, digest
from jitkern._model.kinds import Choice, GpuCode


class Specialization(GpuCode):
    name, toolchain, backend = "triton_jit", "triton", "jitkern._adopt.triton.backend"
    label, listed = "{op} ({dtype}, {arch})", ("constants",)
    to_record = "Record this call with JITKERN_RECORD=kernels.json"

    def catalogued(self, recipe: Row) -> tuple[str, Row]:
        """Its family has the keys that differ at most in what they assume of their arguments."""
        ones = {place: 1 for place, x in recipe["constants"].items() if type(x) is int and x == 1}
        constants = {place: x for place, x in recipe["constants"].items() if place not in ones}
        family = {"files": recipe["files"], "options": recipe["options"]}
        return digest(family | {"constants": constants}), {"args": recipe["types"], "ones": ones}


class AdoptedChoice(Choice):
    name, toolchain = "autotune", "triton"
    to_record = "Record this call on {constants[gpu]}, not in strict mode"

    def catalogued(self, recipe: Row) -> tuple[str, list[object]]:
        """Its family has the choices for the same source and GPU model."""
        family, key = (
            {"gpu": recipe["constants"]["gpu"], "files": recipe["files"]},
            recipe["constants"]["key"],
        )
        return digest(family), [key, recipe["options"]["candidates"], values_in(key)]


def values_in(key: str) -> list[object]:
    """The numbers in an autotuning key, and the `repr` of its other values."""
    with suppress(SyntaxError, ValueError):  # a manifest may have been edited
        nodes = ast.walk(ast.parse(key, mode="eval"))
        values = [node.value for node in nodes if isinstance(node, ast.Constant)]
        return [value if type(value) in (int, float) else repr(value) for value in values]
    return []


def triton_key(row: Row, files: Mapping[str, str], arch: int) -> Key:
    # Triton's runtime launches the binary, so another version's entry must never serve.
    options = {**row["options"], "triton": triton_release()}
    op, values = row["op"], (row["constants"], row["args"], _main_dtype(row["args"]))
    return Key(op, arch, Specialization.name, op, options, dict(files), *values)


def tuning_key(row: Row, files: Mapping[str, str]) -> Key:
    op, arch, problem = row["op"], parse_arch(row["arch"]), {"gpu": row["gpu"], "key": row["key"]}
    options = {"candidates": row["candidates"]}
    return Key(op, arch, AdoptedChoice.name, op, options, dict(files), problem, tile=CHOICE_TILE)


def _main_dtype(args: Mapping[str, str]) -> str:
    """The commonest element type of the arrays, by which the entry is listed."""
    pointers = Counter(re.findall(r"\*k?(\w+)", " ".join(sorted(args.values()))))
    with suppress(IndexError, ValueError):
        return parse_dtype(pointers.most_common(1)[0][0])
    return NO_DTYPE
