import re

import pytest

from tests.support.processes import REPO, finish, start


@pytest.mark.exhaustive
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_demo_compiles_only_in_its_cold_worker(place, jitkern_cache):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if place == "cpu" else {}
    out = finish(start(REPO / "tools/demo.py", **hidden)).stdout
    assert re.findall(r"ms, with (\d+) compiles", out) == ["2", "0"]
    assert out.count("equals PyTorch's") == (2 if place == "cuda" else 0)
    assert not list(jitkern_cache.path.rglob("*.jkc"))
