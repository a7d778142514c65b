"""The shared tier on a real S3 server, which the tests start on loopback."""

import json
import socket

import pytest
import s3fs

from tests.support.processes import cli, cli_json, finish, start
from tests.support.project import WORKER, entries
from tests.support.s3 import KEY, SECRET, client_variables, free_ports, running_server
from tests.support.stock import contents, flip_a_bit, stock

pytestmark = [pytest.mark.xdist_group("s3"), pytest.mark.exhaustive]

RANK = """
import json, os, sys, jitkern
sys.path.insert(0, os.getcwd())
jitkern.configure(cache_dir=f"{sys.argv[1]}/node-{int(os.environ['RANK']) // 2}")
%s
report = {"cubins": [fetch(32), fetch(64)], **jitkern.stats()}
with open(f"{sys.argv[1]}/rank-{os.environ['RANK']}.json", "w") as file:
    json.dump(report, file)
"""


def point_at(port, patch):
    for name, value in client_variables(port).items():
        patch.delenv(name) if value is None else patch.setenv(name, value)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_server(tmp_path_factory.mktemp("s3")) as port, pytest.MonkeyPatch.context() as env:
        point_at(port, env)
        endpoint = f"http://127.0.0.1:{port}"
        client = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=endpoint)
        client.mkdir("kernels")
        for name in "ab":  # a new server holds up an early write while it makes its volumes
            client.pipe_file(f"kernels/{name}", bytes(5000))
        yield client


@pytest.fixture
def tier(server, tmp_path, monkeypatch):
    monkeypatch.setenv("JITKERN_REMOTE_TIMEOUT", "120")  # a busy machine is not an outage
    return f"s3://kernels/{tmp_path.name}"


def upload(server, cache, tier):
    """As any S3 client would copy a cache."""
    server.pipe({f"{tier}/{name}": data for name, data in contents(cache).items()})


def test_push_repairs_and_pull_gives_the_same_bytes(jitkern_cache, server, tier, tmp_path):
    flip_a_bit(stock(tmp_path / "earlier", [0, 1])[0])
    upload(server, tmp_path / "earlier", tier)
    stock(jitkern_cache.path, range(20))
    assert cli_json("push", tier) == {"pushed": 19, "present": 1, "damaged": 0}
    counts = cli_json("pull", "--cache-dir", tmp_path / "node", JITKERN_REMOTE=tier)
    assert counts == {"pulled": 20, "cached": 0, "damaged": 0}
    assert contents(tmp_path / "node") == contents(jitkern_cache.path)


def test_ranks_on_two_nodes_fetch_what_was_pushed_and_compile_the_rest_once(
    server, tier, built, warmed, tmp_path
):
    expected = contents(warmed)
    entries(warmed)[1].write_bytes(b"")
    upload(server, warmed, tier)
    (script := tmp_path / "rank.py").write_text(RANK % WORKER)
    [port] = free_ports(1)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=4", "--local-addr=127.0.0.1"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    finish(start(*torchrun, *meeting, script, tmp_path, cwd=built.folder, JITKERN_REMOTE=tier))
    ranks = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(4)]
    assert len({tuple(rank["cubins"]) for rank in ranks}) == 1
    for node, pair in enumerate([ranks[:2], ranks[2:]]):
        assert sum(rank["compiles"] for rank in pair) == 1
        assert sum(rank["remote_hits"] for rank in pair) >= 1
        assert sum(rank["remote_errors"] for rank in pair) == 0
        assert contents(tmp_path / f"node-{node}") == expected


def test_a_worker_with_no_compiler_reads_through_before_and_after_a_fork(
    server, tier, built, warmed
):
    upload(server, warmed, tier)
    code = """
import os, jitkern
fetch(32)
if os.fork() == 0:
    fetch(64)
    print(jitkern.stats()["remote_hits"], flush=True)
    os._exit(0)
sys.exit(os.wait()[1] != 0)
"""
    before = "import sys; sys.modules.update(triton=None)"
    served = finish(built.start_worker(code, before, JITKERN_REMOTE=tier))
    assert served.stdout == "1\n"


def test_a_wrong_secret_fails_the_command_with_the_cause(tier):
    result = cli("pull", tier, AWS_SECRET_ACCESS_KEY="wrong", status=1)
    assert "PermissionError" in result.stderr


@pytest.mark.parametrize("trouble", ["down", "silent"])
def test_a_server_in_trouble_costs_one_warning(jitkern_cache, built, monkeypatch, trouble):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if trouble == "silent":
            ours.listen()
        point_at(ours.getsockname()[1], monkeypatch)
        monkeypatch.setenv("JITKERN_REMOTE", "s3://kernels/unreachable")
        monkeypatch.setenv("JITKERN_REMOTE_TIMEOUT", "1")
        code = "fetch(32); fetch(64); import jitkern; print(jitkern.stats()['remote_errors'])"
        worker = finish(built.start_worker(code))
        [warning] = worker.stderr.splitlines()
        assert "cannot use the shared tier s3://kernels/unreachable" in warning
        assert (worker.stdout, len(entries(jitkern_cache.path))) == ("1\n", 2)
        assert "cannot use the shared tier" in cli("push", status=1).stderr


def test_a_mistyped_bucket_is_a_failure_and_an_unused_prefix_is_not(built, tier):
    code = "fetch(); import jitkern; print(jitkern.stats()['remote_errors'])"
    for url, errors, tile in (("s3://mistyped/kernels", 1, 32), (tier, 0, 64)):
        worker = finish(
            built.start_worker(code.replace("fetch()", f"fetch({tile})"), JITKERN_REMOTE=url)
        )
        assert (int(worker.stdout), "shared tier" in worker.stderr) == (errors, errors)
