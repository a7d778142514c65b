"""Every wait is bounded, and what a dead process started ends with it."""

import fcntl
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import jitkern
from jitkern._cache.lookup import look_up
from tests.support.processes import start, wait_until


def test_a_frozen_compiler_is_given_up(project):
    jitkern.configure(compile_timeout="1s")
    (project.folder / "gate").touch()
    with pytest.raises(jitkern.CompileError, match="not finish in 1 s; JITKERN_COMPILE_TIMEOUT"):
        project.variant().compile(90)
    assert not any(Path(f"/proc/{pid}").exists() for pid in project.compilers())
    project.release()
    jitkern.configure(compile_timeout=None)
    assert project.variant().compile(90)


def test_threads_behind_a_frozen_compile_take_over_and_compile_once(project):
    jitkern.configure(lock_timeout=4)
    variant = project.variant()
    with ThreadPoolExecutor(5) as pool:
        frozen = project.hold(lambda: pool.submit(variant.compile, 90))
        assert look_up(variant.key(90)) is None
        cubins = set(pool.map(variant.compile, [90] * 4))
        assert not frozen.done() and len(project.compilers()) < 5
        project.release()
        assert cubins == {frozen.result()}


def test_threads_behind_a_failing_compile_share_its_error(project):
    variant = project.variant()
    with ThreadPoolExecutor(4) as pool:
        calls = [project.hold(lambda: pool.submit(variant.compile, 90))]
        calls += [pool.submit(variant.compile, 90) for _ in range(3)]
        wait_until(lambda: all(call.running() for call in calls))
        time.sleep(0.5)  # for them to reach the wait
        os.kill(project.compilers()[0], signal.SIGKILL)
        assert all("was killed" in str(call.exception()) for call in calls)
    assert len(project.compilers()) == 1


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_the_compilers_of_a_killed_warm_end_and_leave_no_folder(project, tmp_path, ending):
    (temporary := tmp_path / "temporary").mkdir()
    words = ["-m", "jitkern", "warm", "--arch", 90, "--module", project.module, "--op", "fill"]
    warming = project.hold(lambda: start(*words, "--jobs", 1, TMPDIR=temporary))
    warming.send_signal(ending)
    warming.communicate()
    wait_until(lambda: not list(temporary.iterdir()), seconds=30)
    assert not Path(f"/proc/{project.compilers()[0]}").exists()


def test_a_held_manifest_is_waited_for_once_and_loses_no_row(built, warmed, tmp_path, caplog):
    manifest = tmp_path / "kernels.json"
    jitkern.configure(cache_dir=warmed, record=manifest, lock_timeout=0.1, strict=True)
    with open(tmp_path / ".kernels.json.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert built.variant(32).compile(90)
        jitkern.configure(lock_timeout=86_400)
        assert built.variant(64).compile(90)
    [warning] = caplog.messages
    assert "holds its lock" in warning and not manifest.exists()
    with pytest.raises(jitkern.CacheMiss):
        built.variant().compile(80)
    assert len(json.loads(manifest.read_text())["declared"]) == 3
