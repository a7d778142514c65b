"""The shared tier's logic, on a directory and in memory. test_s3.py has a real server."""

import http.server
import shutil
import socket
import sys
import threading
from functools import partial

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import jitkern
from jitkern._cache import tiers
from jitkern._cache.lookup import look_up
from jitkern._model.entry import MAX_BYTES
from jitkern._storage.remote import Remote
from jitkern._storage.store import Store, entry_name
from tests.support.processes import cli, cli_json, finish
from tests.support.project import entries, write
from tests.support.stock import (
    ENTRY_BYTES,
    contents,
    counted,
    fingerprint,
    flip_a_bit,
    stock,
    stock_entry,
)


def test_a_miss_reads_through_once(jitkern_cache, built, warmed):
    before = fingerprint(warmed)
    jitkern.configure(remote=warmed.as_uri(), strict=True)
    cubins = [built.variant(tile).compile(90) for tile in (32, 64)]
    jitkern_cache.clear_memory()
    assert [built.variant(tile).compile(90) for tile in (32, 64)] == cubins
    assert counted() == {"hits": 4, "remote_hits": 2, "cache_hits": 2}
    assert (contents(jitkern_cache.path), fingerprint(warmed)) == (contents(warmed), before)
    with pytest.raises(jitkern.CacheMiss):
        built.variant().compile(80)


def test_a_local_hit_imports_nothing_that_it_does_not_use(built, warmed):
    ours = ("storage.remote", "storage.eviction", "base.metrics", "cache.explain", "manifest")
    unwanted = {"fsspec", "filelock", *(f"jitkern._{name}" for name in ours)}
    code = f"fetch(); import sys; print({unwanted} & sys.modules.keys())"
    settings = {"JITKERN_CACHE_DIR": warmed, "JITKERN_REMOTE": "memory://", "JITKERN_MAX_SIZE": 1}
    assert finish(built.start_worker(code, **settings)).stdout == "set()\n"


@pytest.mark.parametrize("situation", ["strict", "no compiler"])
def test_another_versions_entry_serves(built, warmed, tmp_path, monkeypatch, situation):
    url, entry = f"memory://{tmp_path.name}", Store(warmed).read(entries(warmed)[0])
    for version in ("2.9.0", "2.10.0"):
        Remote(url, 10).publish(entry._replace(compiler_version=version, cubin=version.encode()))
    jitkern.configure(remote=url, strict=situation == "strict")
    if situation == "no compiler":
        monkeypatch.setitem(sys.modules, "triton", None)
    assert built.variant().compile(90) == b"2.10.0"
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_an_unwritable_cache_still_reads_through(built, warmed, caplog):
    jitkern.configure(remote=warmed, cache_dir=f"{__file__}/cache", strict=True)
    assert built.variant(32).compile(90) != built.variant(64).compile(90)
    [warning] = caplog.messages
    assert "memory only" in warning


def test_bad_entries_warn_once_and_never_reach_the_cache(jitkern_cache, built, warmed, caplog):
    flipped, oversized = entries(warmed)
    flip_a_bit(flipped)
    with oversized.open("r+b") as file:
        file.truncate(MAX_BYTES + 1)
    jitkern.configure(remote=warmed, strict=True)
    for tile in (32, 64):
        with pytest.raises(jitkern.CacheMiss):
            built.variant(tile).compile(90)
    assert (counted(), entries(jitkern_cache.path)) == ({"damaged": 2, "misses": 2}, [])
    assert len(caplog.messages) == 1


def test_a_tier_that_hangs_is_waited_for_once_and_asked_again_later(
    built, warmed, monkeypatch, caplog
):
    answer, asked, real_open = threading.Event(), [], LocalFileSystem._open

    def hang(*args, **kwargs):
        asked.append(True)
        answer.wait()
        return real_open(*args, **kwargs)

    monkeypatch.setattr(LocalFileSystem, "_open", hang)
    jitkern.configure(remote=warmed, remote_timeout=0.2)
    variant = built.variant()
    key = variant.key(90)
    assert [look_up(key) for _ in range(3)] == [None] * 3
    [warning] = caplog.messages
    assert "no answer in 0.2 s" in warning
    answer.set()
    assert (len(asked), counted()) == (1, {"remote_errors": 1})
    jitkern.configure(remote_timeout=60)
    monkeypatch.setattr(tiers, "REMOTE_REST_SECONDS", 0)
    assert look_up(key)


def test_a_strict_worker_asks_again_at_once(built, warmed, monkeypatch):
    jitkern.configure(remote=warmed, strict=True)
    with monkeypatch.context() as outage, pytest.raises(jitkern.CacheMiss):
        outage.setattr(LocalFileSystem, "_open", None)
        built.variant().compile(90)
    assert built.variant().compile(90)


def test_a_missing_fsspec_is_named(built, warmed, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    jitkern.configure(remote=warmed, strict=True)
    with pytest.raises(jitkern.CacheMiss):
        built.variant().compile(90)
    assert "remote extra" in caplog.messages[0]


def test_warm_reads_through_but_its_check_does_not(jitkern_cache, built, warmed):
    words = ["warm", "--arch", "90", "--module", built.module, "--op", "fill", "--dtype", "f32"]
    assert cli_json(*words, "--check", JITKERN_REMOTE=warmed, status=1)["missing"] == 2
    assert cli_json(*words, JITKERN_REMOTE=warmed)["cached"] == 2
    assert contents(jitkern_cache.path) == contents(warmed)


def test_push_and_pull_move_only_what_is_missing_or_damaged(jitkern_cache, tmp_path):
    tier, node = tmp_path / "a [tier]*", tmp_path / "node"
    stock(jitkern_cache.path, [1, 2, 3])
    flip_a_bit(stock(tier, [1, 2])[0])
    write(tier, {"v1/notes.txt": "", "v1/sm_90/mine.jkc": ""})
    assert cli_json("push", tier) == {"pushed": 2, "present": 1, "damaged": 0}
    flip_a_bit(stock(node, [2, 3])[0])
    counts = cli_json("pull", "--cache-dir", node, JITKERN_REMOTE=f"FILE://{tier}/\r")
    assert counts == {"pulled": 2, "cached": 1, "damaged": 0}
    assert contents(node) == contents(jitkern_cache.path)


def test_a_chained_url_is_not_taken_for_a_directory(tmp_path):
    entry, url = stock_entry(1), f"memory://{tmp_path.name}"
    Remote(f"filecache::{url}", 60).publish(entry)
    assert Remote(url, 60).sizes() == {entry_name(*entry[:2]): ENTRY_BYTES}
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.parametrize("command", ["push", "pull"])
def test_a_damaged_source_is_skipped_and_fails_the_command(tmp_path, command):
    source, target = tmp_path / "source", tmp_path / "target"
    damaged, sound = stock(source, [1, 2])
    flip_a_bit(damaged)
    tier, cache = (target, source) if command == "push" else (source, target)
    assert str(damaged) in cli(command, tier, "--cache-dir", cache, status=1).stderr
    assert list(contents(target).values()) == [sound.read_bytes()]


@pytest.mark.parametrize("command", ["push", "pull"])
def test_a_target_that_cannot_be_written_fails_the_command(tmp_path, command):
    source, target = tmp_path / "source", write(tmp_path / "target", {"v1": "a file"})
    stock(source, [1])
    tier, cache = (target, source) if command == "push" else (source, target)
    assert "Not a directory" in cli(command, tier, "--cache-dir", cache, status=1).stderr


def test_pull_keeps_the_cap(jitkern_cache, tmp_path):
    stock(tmp_path, [1, 2])
    [own] = stock(jitkern_cache.path, [0])
    refused = cli("pull", tmp_path, JITKERN_MAX_SIZE=ENTRY_BYTES, status=1)
    assert "too small" in refused.stderr and entries(jitkern_cache.path) == [own]
    cli("pull", tmp_path, JITKERN_MAX_SIZE=2 * ENTRY_BYTES)
    assert contents(jitkern_cache.path) == contents(tmp_path)


def test_mistakes_are_named_and_passwords_are_not(jitkern_cache, tmp_path):
    stock(jitkern_cache.path, [1])
    assert "JITKERN_REMOTE" in cli("push", status=2).stderr
    for mistaken in (tmp_path / "absent", jitkern_cache.path / "v1"):
        assert "holds no entries" in cli("pull", mistaken, status=1).stderr
    message = cli("push", "nonesuch://me:hunter2@tier/kernels?sig=hunter2", status=1).stderr
    assert "nonesuch://tier/kernels" in message and "hunter2" not in message


@pytest.fixture
def http_tier(warmed):
    """The URL of `warmed`. Below it, a folder named like a status gives that status."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if (status := self.path.split("/")[1]).isdecimal():
                return self.send_error(int(status))
            return super().send_head()

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=warmed))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("answer", ["403", "503", "404", "refused"])
def test_an_http_tier_that_fails_is_not_taken_for_an_empty_one(built, http_tier, caplog, answer):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        closed = f"http://127.0.0.1:{silent.getsockname()[1]}"
        url = f"{closed if answer == 'refused' else http_tier}/{answer}"
        jitkern.configure(remote=url, strict=True)
        with pytest.raises(jitkern.CacheMiss):
            built.variant().compile(90)
        failed = answer != "404"
        assert jitkern.stats()["remote_errors"] == len(caplog.messages) == failed
        assert ("cannot use the shared tier" in cli("pull", url, status=1).stderr) == failed


@pytest.mark.parametrize("form", ["{http}", "simplecache::{http}", "zip://::file://{zip}"])
def test_other_back_ends_serve(built, warmed, http_tier, tmp_path, form):
    archive = shutil.make_archive(tmp_path / "tier", "zip", warmed)
    jitkern.configure(remote=form.format(http=http_tier, zip=archive), strict=True)
    assert built.variant().compile(90) and counted() == {"hits": 1, "remote_hits": 1}
