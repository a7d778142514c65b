"""Real processes and threads that want one key, and die or freeze while they have it."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jitkern._storage.store import DEBRIS_SECONDS
from tests.support.processes import cli_json, finish
from tests.support.project import entries

SIXTEEN_THREADS = """
from concurrent.futures import ThreadPoolExecutor
print(*set(ThreadPoolExecutor(16).map(fetch, [32] * 16)))
"""


def until_waiting(worker):
    assert "waiting for another process" in worker.stderr.readline()
    return worker


def test_sixteen_processes_of_sixteen_threads_compile_once(project):
    first = project.hold(lambda: project.start_worker(SIXTEEN_THREADS))
    others = [project.start_worker(SIXTEEN_THREADS, JITKERN_LOG="info") for _ in range(15)]
    for worker in others:
        until_waiting(worker)
    project.release()
    assert len({finish(worker).stdout for worker in [first, *others]}) == 1
    assert len(project.compilers()) == 1


def test_other_keys_do_not_wait(project):
    with ThreadPoolExecutor() as pool:
        held = project.hold(lambda: pool.submit(project.variant(32).compile, 90))
        try:
            assert pool.submit(project.variant(64).compile, 90).result(timeout=50)
            assert not held.done()
        finally:
            project.release()


def test_a_waiter_takes_over_from_a_killed_holder(project):
    holder = project.hold(project.start_worker)
    waiter = until_waiting(project.start_worker(JITKERN_LOG="info", JITKERN_LOCK_TIMEOUT=3600))
    holder.kill()  # its compiler lives on, and must not keep the lock
    assert len(finish(waiter).stdout.strip()) == 64
    finish(holder, -signal.SIGKILL)


def test_a_waiter_compiles_alone_after_a_frozen_holder(jitkern_cache, project):
    holder = project.hold(project.start_worker)
    holder.send_signal(signal.SIGSTOP)
    try:
        patient = until_waiting(project.start_worker(JITKERN_LOG="info", JITKERN_LOCK_TIMEOUT=3600))
        alone = finish(project.start_worker(JITKERN_LOCK_TIMEOUT=0.5))
        assert "waited 0.5 s" in alone.stderr
        assert finish(patient).stdout == alone.stdout
    finally:
        holder.send_signal(signal.SIGCONT)
    project.release()
    assert finish(holder).stdout == alone.stdout
    assert (len(project.compilers()), len(entries(jitkern_cache.path))) == (2, 1)


@pytest.mark.parametrize(
    "last_act",
    [
        "os.fsync = lambda fd: (os.ftruncate(fd, 100), die())",
        "os.replace = lambda *paths: die()",
    ],
    ids=["while writing", "before renaming"],
)
def test_a_killed_writer_leaves_no_entry_and_its_debris_is_swept(jitkern_cache, project, last_act):
    before = f"import os; die = lambda: os.kill(os.getpid(), 9); {last_act}"
    finish(project.start_worker(before=before), -signal.SIGKILL)
    assert cli_json("ls") == []
    [debris] = jitkern_cache.path.rglob("*.part")
    assert project.variant(32).compile(90)
    assert debris.exists(), "a fresh partial file may have a live writer"
    os.utime(debris, (0, time.time() - DEBRIS_SECONDS - 1))
    project.variant(64).compile(90)
    assert not debris.exists()


def test_a_fork_while_a_lock_is_held_deadlocks_nobody(project):
    code = """
import os, sys, threading, time
thread = threading.Thread(target=fetch)
thread.start()
while not os.path.getsize("compiles.log"):
    time.sleep(0.01)
if os.fork() == 0:
    print("forked", flush=True)
    print(fetch())
    sys.exit()
thread.join()
assert os.wait()[1] == 0
print(fetch())  # only now, or the two lines could interleave
"""
    worker = project.hold(lambda: project.start_worker(code, JITKERN_LOCK_TIMEOUT=3600))
    assert worker.stdout.readline() == "forked\n"
    project.release()
    result = finish(worker)
    child, parent = result.stdout.split()
    assert parent == child
    assert "Traceback" not in result.stderr
    assert len(project.compilers()) == 1


def test_clearing_disturbs_no_reader_or_writer(project):
    project.variant().compile(90)
    code = """
from jitkern._base.settings import current_settings
from jitkern._storage.store import Store
store = Store(current_settings().cache_dir)
[path] = store.paths()
entry = store.read(path)
print(flush=True)
while not __import__("os").path.exists("go"):
    pass
for _ in range(200):
    {}
"""
    acts = [
        "store.publish(entry)",
        "assert store.read(path) in (None, entry)",
        "[store.remove(found) for found in store.paths()]",
    ]
    workers = [project.start_worker(code.format(act)) for act in acts]
    for worker in workers:
        worker.stdout.readline()
    (project.folder / "go").touch()
    assert [finish(worker).stderr for worker in workers] == ["", "", ""]
