"""No row is lost, whatever the program does with its directory, its disk or its processes."""

import json
import os

import pytest

import jitkern
from jitkern._base.settings import current_settings
from jitkern._manifest import file
from jitkern._manifest.recording import record
from tests.support.processes import python

RECORD = """
import os, subprocess, sys
def note(op):
    from jitkern._manifest.recording import record
    record("unrecorded", {"op": op, "reason": "x" * 500})
"""
ADOPTED = {"op": "put", "cupy": "0", "flags": [], "sources": ["put.cu@0"]}


def ops(path):
    return [row["op"] for row in json.loads(path.read_text())["unrecorded"]]


def test_a_relative_manifest_is_one_file_for_a_program_and_its_children(tmp_path):
    child = f"{RECORD}\nnote('c')"
    code = f"""{RECORD}
import jitkern
os.mkdir("run"), os.chdir("run"), note("a"), os.mkdir("deeper"), os.chdir("deeper"), note("b")
subprocess.run([sys.executable, "-c", {child!r}], check=True)
"""
    python(code, cwd=tmp_path, JITKERN_RECORD="kernels.json")
    assert list(tmp_path.rglob("kernels.json")) == [tmp_path / "kernels.json"]
    assert ops(tmp_path / "kernels.json") == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *[(name, "near") for name in ("cache_dir", "record", "remote")],
        *[(name, "/far:near::~/home") for name in ("cache_layers", "trust")],
    ],
)
def test_no_path_setting_follows_the_directory(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(f"JITKERN_{name.upper()}", text)
    before = getattr(current_settings(), name)
    monkeypatch.chdir("/")
    assert getattr(current_settings(), name) == before and str(tmp_path / "near") in str(before)


def test_what_a_full_disk_kept_out_is_written_later(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(28, os.strerror(28))

    jitkern.configure(record=(path := tmp_path / "kernels.json"))
    attempts = iter([full, (tmp_path / "artifact").touch])
    with monkeypatch.context() as patch:
        patch.setattr(file, "replacing", full)
        record("unrecorded", {"op": "a", "reason": ""}, also=lambda: next(attempts)())
    for op in "bc":
        assert not (tmp_path / "artifact").exists()
        record("unrecorded", {"op": op, "reason": ""})
    assert ops(path) == ["a", "b", "c"] and (tmp_path / "artifact").exists()


def test_a_forked_child_leaves_its_rows_sorted(tmp_path):
    code = f"""{RECORD}
import multiprocessing
note("first")
fork = multiprocessing.get_context("fork")
child = fork.Process(target=lambda: [note(str(n)) for n in range(99)])
child.start(), child.join()
os._exit(0)
"""
    python(code, JITKERN_RECORD=tmp_path / "kernels.json")
    assert ops(tmp_path / "kernels.json") == sorted(["first", *map(str, range(99))])


def test_the_variables_at_the_start_outlast_a_new_process_title():
    code = """
    import ctypes, os
    for name, value in os.environ.items():
        os.putenv(name, value)
    start, end = map(int, open("/proc/self/stat").read().rpartition(")")[2].split()[47:49])
    ctypes.memset(start, 0, end - start)
    from jitkern._base.environment import AT_START
    assert AT_START["TORCHINDUCTOR_MAX_AUTOTUNE"] == "1"
    """
    python(code, TORCHINDUCTOR_MAX_AUTOTUNE=1)


@pytest.mark.parametrize(
    ("recorder", "worker", "fails"),
    [("cupy", "", True), ("cupy", "triton", True), ("cupy", "ALL", False), ("", "", False)],
)
def test_a_strict_check_needs_the_adoption_that_the_recording_had(
    tmp_path, monkeypatch, recorder, worker, fails
):
    code = f"""
    from jitkern._manifest.format import Source
    from jitkern._manifest.recording import record
    source = Source("put.cu", "", None)
    record("cupy", {ADOPTED} | {{"sources": [source.name]}}, [source])
    """
    python(code, JITKERN_RECORD=tmp_path / "kernels.json", JITKERN_ADOPT=recorder)
    monkeypatch.setenv("JITKERN_ADOPT", worker)
    jitkern.configure(strict=True)
    result = jitkern.warm(90, manifest=tmp_path / "kernels.json", check=True)
    assert any("JITKERN_ADOPT does not name cupy" in one for one in result.problems) == fails
    assert any("must call adopt_cupy()" in one for one in result.notes) == (not recorder)
