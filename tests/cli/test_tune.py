"""`jitkern tune`, and what the other commands make of its choices."""

import json
import shutil
import signal

import pytest

from tests.support.processes import REPO, cli, cli_json, finish, python, start, wait_until
from tests.support.project import entries, write

pytestmark = pytest.mark.xdist_group("tune")

MODULE = """
import os, pathlib, sys, time
import jitkern

if "tune" in sys.argv:
    from tests.support import tuning

    tuning.on_the_cpu(setattr)

TRIPLE = jitkern.Kernel(
    "triple",
    source="tunable.py",
    args={"x": "*T", "out": "*T", "n": "i32"},
    dtypes=["float32"],
    tiles=[{"BLOCK": 32}],
    constants={"FLAW": ["none"]},
    candidates=[{"BLOCK": 64}, {"BLOCK": 128}, {"FLAW": "wrong"}],
)


def example(variant, key):
    if str(key[1]) == os.environ.get("STALL"):
        pathlib.Path("stalled").touch()
        time.sleep(100)
    return tuning.arrays(2 ** key[1] - 1)


@TRIPLE.autotune(
    key=lambda x, out: ("bits", len(x).bit_length()),
    example=example,
    typical=[("bits", 7), ("bits", 9)],
)
def triple(variant, x, out):
    if x is out:
        variant.load()
        return variant.tile
    variant.launch(-(-len(x) // variant.constants["BLOCK"]), x, out, len(x))
"""
TUNE = "tune", "--module", "mine", "--op", "Triple"
WARM = "warm", "--arch", "sm_90", "--op", "triple"


@pytest.fixture(scope="module")
def _tuned(tmp_path_factory, gpu_machine):
    """A project whose two keys are tuned: one before an interrupt, and the other after it."""
    folder = write(tmp_path_factory.mktemp("tuned"), {"mine.py": MODULE})
    shutil.copy(REPO / "tests/kernels/tunable.py", folder)
    options = {"cwd": folder, "JITKERN_CACHE_DIR": "cache", "TRITON_INTERPRET": 1, **gpu_machine}
    first = start("-m", "jitkern", *TUNE, STALL=9, **options)
    wait_until(lambda: (folder / "stalled").exists() or first.poll() is not None)
    first.send_signal(signal.SIGINT)
    interrupted = finish(first, status=130)
    return folder, interrupted, cli_json(*TUNE, JITKERN_RECORD="kernels.json", **options)


@pytest.fixture
def here(_tuned, tmp_path, gpu_machine):
    """The options for a process in this test's own copy of that project."""
    folder = shutil.copytree(_tuned[0], tmp_path / "project")
    return {"cwd": folder, "JITKERN_CACHE_DIR": "cache", "TRITON_INTERPRET": 1, **gpu_machine}


def served(here, **env):
    """The tiles that a strict worker runs for a small, a large and an untuned size."""
    code = """
    from mine import *
    for n in (99, 300, 9):
        print(triple(TRIPLE.variant(), *[[0] * n] * 2))
    """
    return python(code, **here | {"JITKERN_STRICT": 1} | env).stdout.split()


def kept(folder):
    return sorted(path.parent.name.split("-")[1] for path in entries(folder))


def test_an_interrupted_run_shows_its_gains_and_the_next_goes_on(_tuned, here):
    _, interrupted, rows = _tuned
    header, line, counts = interrupted.stdout.splitlines()
    assert header.split()[3:] == ["default_us", "best_us", "gain", "choice", "rejected"]
    assert line.split()[-7:] == ["bits", "7", "9.0", "5.0", "1.80x", "BLOCK=64", "1"]
    assert counts.startswith("1 tuned, 0 stored, 0 failed, 1 left")
    assert "run the same command" in interrupted.stderr and "Tuning" in interrupted.stderr
    assert [(row["key"], row["status"], row["config"], row["best_us"]) for row in rows] == [
        ("bits 7", "stored", {"BLOCK": 64}, 5),
        ("bits 9", "tuned", {"BLOCK": 128}, 5),
    ]
    assert served(here) == ["64", "128", "32"]


@pytest.mark.exhaustive
def test_a_manifests_keys_are_tuned_until_the_time_is_up(here):
    served(here, JITKERN_RECORD="seen.json")
    rows = cli_json("tune", "--manifest", "seen.json", "--time-limit", "6 S", STALL=4, **here)
    statuses = {row["key"]: row["status"] for row in rows}
    assert (sorted(statuses), statuses["bits 4"]) == (["bits 4", "bits 7", "bits 9"], "left")


def test_again_measures_what_is_stored(here):
    assert [row["status"] for row in cli_json(*TUNE, "--again", **here)] == ["tuned"] * 2


def test_a_plain_warm_builds_only_defaults_and_stored_choices(here):
    assert kept(here["cwd"] / "cache") == ["128", "32", "32", "64", "tuned", "tuned"]
    for path in entries(here["cwd"] / "cache"):
        if "choice" not in path.name or b'bits\\", 9' in path.read_bytes():
            path.unlink()
    check = cli(*WARM, "--module", "mine", "--check", status=1, **here)
    assert "missing triple (float32, tile 64, sm_90)" in check.stderr
    assert cli_json(*WARM, "--module", "mine", **here)["compiled"] == 2
    assert kept(here["cwd"] / "cache") == ["32", "64", "tuned"]


def test_a_manifest_and_a_bundle_carry_the_choices_to_a_machine_with_no_gpu(here):
    build = {"cwd": here["cwd"], "JITKERN_CACHE_DIR": "image"}
    explained = cli("explain", "triple", "--arch", "sm_90", "--manifest", "kernels.json", **build)
    assert "Stand-in 0) BLOCK=64: would miss. No autotuning choice" in explained.stdout
    cli(*WARM, "--manifest", "kernels.json", **build)
    assert kept(here["cwd"] / "image") == ["128", "32", "64", "tuned", "tuned"]
    cli("export", "kernels.tar", **build)
    cli("import", "kernels.tar", **build | {"JITKERN_CACHE_DIR": "imported"})
    assert served(here, JITKERN_CACHE_DIR="imported") == ["64", "128", "32"]
    check = "warm", "--arch", "sm_80", "--manifest", "kernels.json", "--check"
    assert cli_json(*check, status=1, **build)["missing"] == 1, "the default, for another arch"


def test_an_edit_outdates_the_choices(_tuned, here):
    prune = "prune", "--stale", "--module", "mine"
    shutil.rmtree(here["cwd"] / "cache/v1/owners")  # they name the project before it was copied
    assert cli_json(*prune, **here)["removed"] == 0
    with (here["cwd"] / "tunable.py").open("a") as source:
        source.write("\nEDITED = 1\n")
    assert cli_json(*prune, **here)["kept"] == 0
    warmed = cli(*WARM, "--manifest", "kernels.json", **here)
    assert "triple has changed since it was tuned on Stand-in 0" in warmed.stderr
    assert served(here) == ["32", "32", "32"]


def test_a_row_that_names_no_candidate_is_a_gap(here):
    document = json.loads((manifest := here["cwd"] / "kernels.json").read_text())
    document["tuned"][0]["config"] = {"BLOCK": 7}
    manifest.write_text(json.dumps(document))
    failed = cli(*WARM, "--manifest", manifest, status=1, **here)
    assert "\"tuned\", row 1: {'BLOCK': 7} is no candidate of triple" in failed.stderr


def test_bad_usage_and_a_gpu_with_nothing_to_tune(gpu_machine):
    assert "--time-limit must be a time" in cli("tune", "--time-limit", "5", status=2).stderr
    assert "no device cuda:5" in cli("tune", "--device", "5", status=2, **gpu_machine).stderr
    idle = cli("tune", **gpu_machine).stderr
    assert "JITKERN_PORTABLE=1 tunes the portable ones" in idle and "nothing to tune" in idle
