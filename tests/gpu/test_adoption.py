import pytest

from tests.support.processes import REPO, finish, start


@pytest.mark.gpu
def test_an_autotuned_kernel_is_recorded_warmed_and_served_strictly():
    report = finish(start(REPO / "tools/prove_adoption.py", "example")).stdout
    assert "== example: passed" in report
