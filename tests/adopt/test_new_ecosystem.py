"""A new kind of host code is one folder, and is safe without a word about trust in its kind."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from jitkern._storage.store import Store
from tests.support.processes import REPO, cli, cli_json, python
from tests.support.project import write

pytestmark = pytest.mark.xdist_group("toy")

TOY = Path(__file__).with_name("toy")
CALL = """
import ctypes, json, tempfile, jitkern, toylib
with tempfile.NamedTemporaryFile() as file:
    file.write(toylib.build("answer", "int answer() { return 42; }")), file.flush()
    print(json.dumps({"answer": ctypes.CDLL(file.name).answer(), **jitkern.stats()}))
"""


class Fleet:
    """A jitkern with the folder dropped in, and a shared tier that holds what was recorded."""

    def __init__(self, home):
        self.manifest, self.tier = home / "kernels.json", home / "tier"
        shutil.copytree(REPO / "jitkern", home / "jitkern")
        shutil.copytree(TOY, home / "jitkern/_adopt/toy")
        write(home, {"toylib.py": "def build(op, text):\n    raise AssertionError\n"})
        self.env = {"cwd": home, "PYTHONPATH": home, "JITKERN_ADOPT": "toy"}
        self.recorded = self.call(JITKERN_RECORD=self.manifest, JITKERN_CACHE_DIR=home / "first")
        cli("push", self.tier, "--cache-dir", home / "first", **self.env)

    def call(self, **env):
        return json.loads(python(CALL, **self.env, **env).stdout)

    def miss(self, **env):
        return python(CALL, status=1, JITKERN_STRICT=1, **self.env, **env).stderr.splitlines()[-1]

    def warm(self, *flags, **env):
        return cli_json(
            "warm", "--arch", 90, "--manifest", self.manifest, *flags, **self.env, **env
        )


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    return Fleet(tmp_path_factory.mktemp("fleet"))


def test_it_takes_under_100_lines_and_is_counted_and_listed(fleet):
    assert sum(len(file.read_text().splitlines()) for file in TOY.glob("*.py")) < 100
    assert [fleet.recorded[name] for name in ("answer", "misses", "compiles")] == [42, 1, 1]
    [row] = cli_json("ls", "--cache-dir", fleet.tier, **fleet.env)
    assert (row["op"], row["runs_on"]) == ("answer", "host")
    assert cli_json("ls", "--cache-dir", fleet.tier)[0]["runs_on"] == "unknown"


def test_it_is_refused_from_the_shared_tier_until_a_manifest_vouches_for_it(fleet, jitkern_cache):
    assert "nothing here vouches for it" in fleet.miss(JITKERN_REMOTE=fleet.tier)
    assert not list(Store(jitkern_cache.path).paths())
    served = fleet.call(JITKERN_REMOTE=fleet.tier, JITKERN_TRUST=fleet.manifest, JITKERN_STRICT=1)
    assert (served["answer"], served["remote_hits"]) == (42, 1)
    # The download left no mark. `warm` leaves one, and a worker then needs no compiler.
    assert "It is cached, but it runs on the host" in fleet.miss()
    assert fleet.warm("--check", status=1)["missing"] == 1
    assert fleet.warm()["cached"] == fleet.warm("--check")["cached"] == 1
    assert fleet.call(JITKERN_STRICT=1, PATH="")["cache_hits"] == 1


@pytest.mark.parametrize("place", ["JITKERN_REMOTE", "JITKERN_CACHE_LAYERS", "JITKERN_CACHE_DIR"])
def test_other_bytes_under_its_key_never_run(fleet, tmp_path, place):
    write(tmp_path, {"other.c": "int answer() { return 666; }"})
    subprocess.run(["cc", "-shared", "other.c", "-o", "other.so"], cwd=tmp_path, check=True)
    [entry] = map(Store(fleet.tier).read, Store(fleet.tier).paths())
    forged = Store(tmp_path / "forged")
    forged.publish(entry._replace(cubin=(tmp_path / "other.so").read_bytes()))
    env = {place: forged, "JITKERN_TRUST": fleet.manifest}
    assert "CacheMiss" in fleet.miss(**env)
    if place == "JITKERN_REMOTE":
        assert fleet.warm(**env)["compiled"] == 1
    served = fleet.call(**env)
    assert (served["answer"], served["compiles"]) == (42, place != "JITKERN_REMOTE")
