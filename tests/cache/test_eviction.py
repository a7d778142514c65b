"""The size cap, as workers and `warm` keep it."""

import pytest

import jitkern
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


def test_warm_fails_rather_than_evict_what_it_was_asked_for(built, warmed):
    room = size_of(entries(warmed)) - 1
    entries(warmed)[1].unlink()
    words = ["--arch", "90", "--module", built.module, "--op", "fill", "--dtype", "f32"]
    result = cli("warm", *words, "--cache-dir", warmed, JITKERN_MAX_SIZE=room, status=1)
    assert f"JITKERN_MAX_SIZE ({room} bytes) is too small" in result.stderr
