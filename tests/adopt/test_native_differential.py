"""A build through ninja or nvcc gives what the tool alone would have built, or misses."""

import pytest

from tests.support.differential import sample
from tests.support.native import needs_ninja, needs_nvcc, trials

pytestmark = [pytest.mark.xdist_group("native differential"), needs_ninja]

HEADERS = (
    "src/beside.h",
    "common/above.h",
    "second/searched.h",
    "second/nested.h",
    "system/system.h",
)
IN_THE_WAY = "first/searched.h", "second/deep/nested.h", "first/optional.h"
MISSES = [
    *(f"edit {name}" for name in HEADERS),
    *(f"write {name}" for name in IN_THE_WAY),
    *("compiler", "flag -DEXTRA=1", "variable CPATH", "variable NVCC_APPEND_FLAGS"),
]


def outcomes(changes, names):
    return {name: changes[name]() for name in names}


def test_ninja(tmp_path):
    changes = trials(tmp_path, "ninja")
    same = ["nothing", "nothing, with the tools", "write first/unrelated.h", "flag -MP"]
    same += "variable LIBRARY_PATH", "edit src/kernel.cu"
    inputs = ["edit src/main.cpp", "edit wrapped.h", "edit lib/archived.cpp", "write exports"]
    expected = dict.fromkeys(same, "same") | dict.fromkeys([*MISSES, *inputs], "miss")
    assert outcomes(changes, expected) == expected
    assert {*outcomes(changes, sample(changes.keys() - expected, 4)).values()} <= {"same", "miss"}


@needs_nvcc
def test_nvcc(tmp_path):
    expected = {"nothing": "same"} | dict.fromkeys([*MISSES, "edit src/kernel.cu"], "miss")
    assert outcomes(trials(tmp_path, "nvcc"), expected) == expected
