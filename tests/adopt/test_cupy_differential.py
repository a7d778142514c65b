"""An adopted CuPy runs the machine code that CuPy alone would have built."""

import pytest

from tests.support.differential import sample
from tests.support.differential_cupy import Workers, trials

pytest.importorskip("cupy")

pytestmark = pytest.mark.xdist_group("cupy differential")


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with Workers(tmp_path_factory.mktemp("differential")) as workers:
        yield workers


@pytest.fixture(scope="module")
def changes(workers):
    return trials(workers)


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        *[(name, "same") for name in ("nothing", "flag -Itoolkit")],
        *[(f"flag {flag}", "miss") for flag in ("-arch=sm_80", "-Iinner_toolkit")],
        ("edit header in the current folder", "miss"),
    ],
)
def test_a_change_gives_cupys_own_binary_or_a_miss(changes, change, outcome):
    assert changes[change]() == outcome


def test_a_sample_of_the_rest(changes):
    assert sum(name.startswith("variable") for name in changes) > 5
    assert {changes[name]() for name in sample(changes, 3)} & {"same", "miss"}


def test_another_toolkits_header_is_recorded_and_served(workers):
    workers.record(flag="-Iother_toolkit")
    assert workers.compare(flag="-Iother_toolkit") == "same"
