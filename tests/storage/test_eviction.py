"""The size cap, as workers and `warm` keep it."""

import errno
import os

import pytest

import jitkern
from jitkern._storage.eviction import make_room, many_writes, trim
from jitkern._storage.store import Store
from tests.support.processes import cli
from tests.support.project import entries
from tests.support.stock import ENTRY_BYTES, counted, last_used, stock


def size_of(paths):
    return sum(path.stat().st_size for path in paths)


def test_a_write_evicts_the_least_recently_used(jitkern_cache, built, warmed):
    read, rebuilt = entries(warmed)
    room = size_of([read, rebuilt]) + 2 * ENTRY_BYTES
    rebuilt.unlink()
    others = stock(warmed, [1, 2, 3, 4])
    last_used(read, days_ago=9)
    jitkern.configure(cache_dir=warmed, max_size=room)
    built.variant(32).compile(90)
    jitkern_cache.clear_memory()  # so that only the file tells of that use
    built.variant(64).compile(90)
    assert set(entries(warmed)) == {read, rebuilt, *others[:2]}
    assert counted()["evictions"] == 2


def test_a_clock_that_runs_ahead_does_not_evict_the_new_entry(jitkern_cache, built, warmed, caplog):
    [from_the_future] = stock(jitkern_cache.path, [1])
    last_used(from_the_future, days_ago=-1)
    jitkern.configure(remote=warmed, max_size=size_of(entries(warmed)[:1]) + ENTRY_BYTES - 1)
    built.variant().compile(90)
    assert [path.name.split("-")[0] for path in entries(jitkern_cache.path)] == ["triton"]
    assert caplog.messages == []


@pytest.mark.parametrize("fitting", [0, 1])
def test_a_cap_below_the_working_set_holds_and_warns_once(
    jitkern_cache, built, warmed, caplog, fitting
):
    largest = max(path.stat().st_size for path in entries(warmed))
    jitkern.configure(remote=warmed, max_size=fitting * largest + 1)
    assert built.variant(32).compile(90) != built.variant(64).compile(90)
    assert len(entries(jitkern_cache.path)) == fitting
    [warning] = caplog.messages
    assert "JITKERN_MAX_SIZE" in warning


def test_evicting_what_another_thread_has_just_written_is_noticed(
    built, warmed, monkeypatch, caplog
):
    largest = max(path.stat().st_size for path in entries(warmed))
    jitkern.configure(remote=warmed, max_size=largest)
    trims = []

    def trim_after_the_other_thread_writes(*args, **kwargs):
        trims.append(True)
        if len(trims) > 1:
            return []  # the other thread's own turn, which comes when nothing is left to evict
        built.variant(64).compile(90)
        return trim(*args, **kwargs)

    monkeypatch.setattr("jitkern._storage.eviction.trim", trim_after_the_other_thread_writes)
    built.variant(32).compile(90)
    [warning] = caplog.messages
    assert "too small" in warning


def test_an_entry_that_another_host_removes_during_a_scan_is_no_error(jitkern_cache, monkeypatch):
    _, gone = stock(jitkern_cache.path, [1, 2])
    real_stat = os.stat

    def stale_once(path, **options):
        if path == gone and real_stat(path):
            os.unlink(path)
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real_stat(path, **options)

    monkeypatch.setattr(os, "stat", stale_once)
    assert trim(Store(jitkern_cache.path), ENTRY_BYTES) == []


def test_warm_fails_rather_than_evict_what_it_was_asked_for(built, warmed):
    room = size_of(entries(warmed)) - 1
    entries(warmed)[1].unlink()
    words = ["--arch", "90", "--module", built.module, "--op", "fill", "--dtype", "f32"]
    result = cli("warm", *words, "--cache-dir", warmed, JITKERN_MAX_SIZE=room, status=1)
    assert f"JITKERN_MAX_SIZE ({room} bytes) is too small" in result.stderr


def test_many_writes_list_the_cache_twice_and_keep_the_cap_throughout(jitkern_cache, monkeypatch):
    store, listings, paths = Store(jitkern_cache.path), [], Store.paths
    old, written = stock(store.directory, range(1, 6)), set()
    monkeypatch.setattr(Store, "paths", lambda self: listings.append(1) or paths(self))
    with many_writes(store, cap := 6 * ENTRY_BYTES):
        for number in range(10, 14):
            written.update(new := stock(store.directory, [number]))
            make_room(store, cap, written, *new)
            assert len(entries(store.directory)) == 6
    assert set(entries(store.directory)) == {*written, *old[:2]} and len(listings) == 2
