"""An adopted Triton runs the machine code that Triton alone would have built."""

import pytest

from tests.support.differential import sample
from tests.support.differential_triton import trials

pytestmark = pytest.mark.xdist_group("triton differential")


@pytest.fixture(scope="module")
def changes(tmp_path_factory):
    return trials(tmp_path_factory.mktemp("differential"))


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        ("patch of a function that is not used", "same"),
        ("patch of tl.dot", "miss"),
        *[
            pytest.param(f"patch of {name}", "miss", marks=pytest.mark.exhaustive)
            for name in ("the semantics", "triton.compile")
        ],
        ("edit of a variable of the program's", "miss"),
        ("variable TRITON_LIBDEVICE_PATH", "miss"),
    ],
)
def test_a_change_gives_tritons_own_code_or_a_miss(changes, change, outcome):
    assert changes[change]() == outcome


def test_a_sample_of_the_rest(changes):
    for kind in ("knob", "variable"):  # each list was found, in any release
        assert sum(name.startswith(kind) for name in changes) > 20
    assert {changes[name]() for name in sample(changes, 3)} & {"same", "miss"}
