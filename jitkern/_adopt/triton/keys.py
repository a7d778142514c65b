"""The two kinds of entry that Triton's runtime needs, and their keys."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from jitkern._compilers.toolchain import triton_release
from jitkern._manifest.ecosystems import Row
from jitkern._model.arch import parse_arch
from jitkern._model.dtypes import parse_dtype
from jitkern._model.key import NO_DTYPE, NO_TILE, Key, choice_key
from jitkern._model.kinds import Choice, Kind


class Specialization(Kind):
    name, toolchain, backend = "triton_jit", "triton", "jitkern._adopt.triton.backend"
    label, listed = "{op} ({dtype}, {arch})", ("constants",)
    to_record = "Record this call with JITKERN_RECORD=kernels.json"


class AdoptedChoice(Choice):
    name, toolchain = "autotune", "triton"
    to_record = "Record this call on {constants[gpu]}, not in strict mode"


def triton_key(row: Row, files: Mapping[str, str], arch: int) -> Key:
    # Triton's runtime launches the binary, so another version's entry must never serve.
    options = {**row["options"], "triton": triton_release()}
    return Key(
        op=row["op"],
        dtype=_main_dtype(row["args"]),
        tile=NO_TILE,
        arch=arch,
        compiler=Specialization.name,
        function=row["op"],
        args=(),
        constants=row["constants"],
        types=row["args"],
        options=options,
        files=dict(files),
    )


def tuning_key(row: Row, files: Mapping[str, str]) -> Key:
    problem, arch = {"gpu": row["gpu"], "key": row["key"]}, parse_arch(row["arch"])
    return choice_key(AdoptedChoice.name, row["op"], arch, problem, row["candidates"], files)


def _main_dtype(args: Mapping[str, str]) -> str:
    """The commonest element type of the arrays, by which the entry is listed."""
    pointers = Counter(re.findall(r"\*k?(\w+)", " ".join(sorted(args.values()))))
    with suppress(IndexError, ValueError):
        return parse_dtype(pointers.most_common(1)[0][0])
    return NO_DTYPE
