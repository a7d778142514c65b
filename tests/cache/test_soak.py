"""The short form of tools/proofs/soak.py, which exits 1 on a wrong binary, a hang or an error."""

import json

import pytest

from tests.support.processes import REPO, finish, start


@pytest.mark.exhaustive
def test_workers_outlast_kills_corruptions_and_prunes():
    soak = start(REPO / "tools/proofs/soak.py", "--processes", 16, "--events", 60, "--seed", 1)
    report = json.loads(finish(soak).stdout)
    assert report.pop("failures") == []
    assert report["kill"] + report["corrupt"] + report["prune"] == 60
    assert all(report.values()), "every event, tier and remedy came into play"
