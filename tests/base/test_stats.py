import json
import logging

import pytest

import jitkern
from tests.support.processes import finish
from tests.support.project import entries
from tests.support.stock import counted

PRINT_STATS = "import json, jitkern; print(json.dumps(jitkern.stats()))"


def test_every_count_is_there_from_the_start_and_is_a_copy():
    stats = jitkern.stats()
    assert set(stats.values()) == {0}
    assert {"hits", "remote_hits", "compile_seconds", "lock_waits", "fallbacks"} < set(stats)
    stats["hits"] = 1
    assert jitkern.stats()["hits"] == 0


def test_events_add_up_to_the_stats(built, warmed):
    damaged = entries(warmed)[0]
    damaged.write_bytes(b"")
    events = []
    stop = jitkern.subscribe(events.append)
    jitkern.configure(cache_dir=warmed)
    for tile in (32, 64, 64):
        built.variant(tile).compile(90)
    first, second = (f"fill (float32, tile {tile}, sm_90)" for tile in (32, 64))
    assert [(event.name, event.subject) for event in events] == [
        ("damaged", str(damaged)),
        ("misses", first),
        ("compiles", first),
        ("repairs", first),
        ("cache_hits", second),
        ("memory_hits", second),
    ]
    assert counted() == {"hits": 2} | {event.name: 1 for event in events}
    assert jitkern.stats()["compile_seconds"] == events[2].seconds > 0
    stop()
    built.variant(64).compile(90)
    assert len(events) == 6


def test_a_hook_that_raises_costs_no_kernel_and_no_other_hook(built, warmed, caplog):
    seen = []
    jitkern.subscribe(lambda event: 1 / 0)
    jitkern.subscribe(lambda event: seen.append(jitkern.stats()["hits"]))
    jitkern.configure(cache_dir=warmed)
    assert built.variant().compile(90) == built.variant().compile(90)
    assert seen == [1, 2]
    [(_, level, warning)] = caplog.record_tuples
    assert level == logging.WARNING and "ZeroDivisionError" in warning
    with pytest.raises(TypeError, match="callable"):
        jitkern.subscribe("statsd")


def test_a_wait_for_another_process_is_counted_and_timed(project):
    code = f"fetch(); {PRINT_STATS}"
    holder = project.hold(lambda: project.start_worker(code))
    waiter = project.start_worker(code, JITKERN_LOG="info")
    assert "waiting for another process" in waiter.stderr.readline()
    project.release()
    held, waited = (json.loads(finish(worker).stdout) for worker in (holder, waiter))
    assert (held["compiles"], held["lock_waits"], held["lock_wait_seconds"]) == (1, 0, 0)
    assert (waited["compiles"], waited["lock_waits"], waited["cache_hits"]) == (0, 1, 1)
    assert waited["lock_wait_seconds"] > 0


def test_a_forked_child_counts_from_zero(built, warmed):
    code = "import os, jitkern; fetch(); os.fork() and os.wait(); print(jitkern.stats()['hits'])"
    assert finish(built.start_worker(code, JITKERN_CACHE_DIR=warmed)).stdout == "0\n1\n"
