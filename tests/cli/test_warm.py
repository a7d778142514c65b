import json
import os
import signal
from pathlib import Path

import pytest

import jitkern
from jitkern._cache.limits import default_jobs
from tests.support.processes import cli, cli_json, finish, python, start
from tests.support.project import entries, write


def counts(**some):
    return {"compiled": 0, "cached": 0, "failed": 0, "missing": 0, **some}


def fill(project):
    return ["--module", project.module, "--op", "fill"]


def test_warm_compiles_what_is_missing_and_check_compiles_nothing(project):
    warm = ["warm", "--arch", "sm_90", *fill(project)]
    assert cli_json(*warm, "--check", status=1) == counts(missing=4)
    assert cli_json(*warm, "--dtype", "BF16") == counts(compiled=2)
    assert "missing fill (float32, tile 32, sm_90)" in cli(*warm, "--check", status=1).stderr
    result = cli(*warm, "--arch", "9.0a", JITKERN_STRICT=1)
    assert result.stdout.startswith("2 compiled, 2 cached, 0 failed, 0 missing in ")
    assert "2/2" in result.stderr
    assert cli_json(*warm, "--check") == counts(cached=4)
    assert len(project.compilers()) == 4
    finish(project.start_worker(JITKERN_STRICT=1))


def test_a_functions_name_selects_its_kernels(tmp_path):
    def missing(op, **options):
        return jitkern.warm(90, op=op, check=True, **options).problems

    forward, backward = "neighborhood_attention_3d", "neighborhood_attention_backward"
    assert missing("NA3D") == missing([forward, backward])
    assert missing("na3d", backward=False) == missing(forward)
    assert missing("video-sparse-attn-3d", backward=False) == missing("block_sparse_attn")
    assert {row["op"] for row in cli_json("explain", "na2d", "--arch", 80)} == {forward, backward}

    rows = [{"op": op, "dtype": "bfloat16"} for op in (forward, "fused_pack_qkv")]
    manifest = tmp_path / "kernels.json"
    manifest.write_text(json.dumps({"jitkern_manifest": 3, "declared": rows}))
    assert missing("na3d", manifest=manifest) == missing(forward, dtype="bf16")
    with pytest.raises(ValueError, match=r"unknown op 'video_sparse_attn'; choose from .* na1d"):
        missing("video_sparse_attn", manifest=manifest)


def test_lists_of_archs_and_the_cache_dir_flag(jitkern_cache, project, tmp_path):
    cache = tmp_path / "a cache [red]"
    words = ["--arch", "8.0;12.0+PTX", "--arch", "sm_87", "--dtype", "float", "--op", "FILL"]
    cli("warm", *words, "--module", "declared", "--cache-dir", cache, cwd=project.folder)
    listed = cli_json("--cache-dir", cache, "ls")
    assert {row["arch"] for row in listed} == {"sm_80", "sm_87", "sm_120"}
    assert entries(jitkern_cache.path) == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--arch", "banana"], "sm_80, sm_86, sm_89, sm_90"),
        (["--arch", "sm_99"], "sm_80, sm_86"),
        (["--arch", "sm_75"], "too old"),
        (["--arch", "native"], "CUDA"),
        (["--arch", "90", "--op", "nope"], "fused_pack_qkv, fused_scatter_to_padded"),
        (["--arch", "90", "--dtype", "nope"], "bfloat16, float16, float32"),
        (["--arch", "90", "--dtype", "int8"], "bfloat16, float16, float32"),
        (["--arch", "90", "--module", "nope"], "No module named 'nope'"),
        (["--arch", "90", "--jobs", "0"], "--jobs"),
        (["--arch", "90", "--cache-dir", ""], "cache_dir must be a path"),
        ([], "--arch"),
    ],
)
def test_bad_usage_exits_2_with_the_choices(jitkern_cache, words, message):
    result = cli("warm", *words, status=2, CUDA_VISIBLE_DEVICES="")
    assert message in result.stderr
    assert result.stdout == ""
    assert list(jitkern_cache.path.iterdir()) == []


def test_a_bad_variable_exits_2():
    assert "JITKERN_STRICT" in cli("ls", status=2, JITKERN_STRICT="perhaps").stderr


def test_failures_are_shown_and_the_rest_is_finished(jitkern_cache, project):
    pytest.importorskip("cupy")
    module = """
import jitkern
print("noise")
for name in ("broken", "absent"):
    jitkern.Kernel(name, source=name + ".cu", args={"x": "*i32"}, options={"threads": 1})
"""
    write(project.folder, {"more.py": module, "broken.cu": "\nnot c++"})
    words = [*fill(project), "--module", project.folder / "more.py", "--op", "broken,absent"]
    result = cli("warm", "--arch", "90", *words, "--json", status=1)
    assert json.loads(result.stdout) == counts(compiled=4, failed=2)
    assert "broken.cu(2)" in result.stderr
    assert "absent.cu" in result.stderr
    assert len(entries(jitkern_cache.path)) == 4


def test_a_job_killed_for_memory_is_named_and_the_rest_is_finished(project):
    words = ["-m", "jitkern", "warm", "--arch", "90", *fill(project), "--json", "-j", "1"]
    warming = project.hold(lambda: start(*words))
    os.kill(project.compilers()[0], signal.SIGKILL)
    result = finish(warming, status=1)
    assert json.loads(result.stdout) == counts(compiled=3, failed=1)
    assert "cannot compile fill (" in result.stderr
    assert "lack of memory" in result.stderr


def test_jobs_run_side_by_side(project):
    cli("warm", "--arch", "90", *fill(project), "--jobs", "4")
    assert len(set(project.compilers())) == 4


def test_an_interrupt_ends_the_compilers(project):
    warming = project.hold(lambda: start("-m", "jitkern", "warm", "--arch", "90", *fill(project)))
    warming.send_signal(signal.SIGINT)
    assert "Traceback" not in finish(warming, status=130).stderr
    assert not Path(f"/proc/{project.compilers()[0]}").exists()


def test_packages_announce_kernels_by_entry_point(project):
    metadata = {
        "mine-1.dist-info/METADATA": "Name: mine\nVersion: 1\n",
        "mine-1.dist-info/entry_points.txt": "[jitkern.kernels]\nmine = declared\n",
    }
    write(project.folder, metadata)
    warm = ["warm", "--arch", "90", "--op", "fill", "--check"]
    assert cli_json(*warm, status=1, PYTHONPATH=project.folder) == counts(missing=4)
    project.module.write_text("1 / 0")
    assert "kernels of declared" in cli(*warm, status=1, PYTHONPATH=project.folder).stderr


@pytest.mark.parametrize(
    ("membership", "limits", "jobs"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/us", {"pod/memory.max": str(2 << 30), "pod/us/memory.max": "max"}, 2),
        ("0::/", {"memory.max": "1000"}, 1),
        (
            "3:cpu,cpuacct:/x",
            {f"cpu,cpuacct/cpu.cfs_{n}_us": "1000" for n in ("quota", "period")},
            1,
        ),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(4 << 30)}, 4),
    ],
)
def test_default_jobs_respect_the_container(tmp_path, monkeypatch, membership, limits, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    monkeypatch.setattr(os, "sysconf", lambda name: 1 << 20)
    write(tmp_path, {**limits, "membership": membership})
    assert default_jobs(tmp_path, tmp_path / "membership") == jobs


def test_an_entry_that_nothing_could_read_is_a_failure(jitkern_cache, project):
    words = ["warm", "--arch", "90", *map(str, fill(project)), "--dtype", "fp32"]
    code = f"""
        import sys, jitkern._cli, jitkern._storage.store
        jitkern._storage.store.MAX_BYTES, sys.argv[1:] = 1000, {words}
        jitkern._cli.main()
    """
    assert "one may be at most" in python(code, status=1).stderr
    assert entries(jitkern_cache.path) == []
