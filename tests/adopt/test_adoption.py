"""Triton's real runtime, on the stand-in driver, with and without `adopt_triton`."""

import json
import shutil
from pathlib import Path

import pytest

from jitkern._model.entry import decode
from tests.support.adoption import START, Workers
from tests.support.processes import REPO, cli, cli_json, finish, start
from tests.support.project import entries, write
from tests.support.stock import contents, stock

PROGRAM = """
note("mixed", mixed())
note("overflowing", mixed(factor=-1e300))
note("closure", fill(num_ctas=2))
note("tuned", tuned())
driver.expect(*"QQQQ")
note("scratch", kernels.copy_tile[(3,)](Tensor(), Tensor(0x3000)))
seen["properties"] = triton.runtime.driver.active.utils.get_device_properties(0)
print(json.dumps({"seen": seen, "benchmarks": len(kernels.benchmarked), **jitkern.stats()}))
"""


@pytest.fixture(scope="module")
def story(gpu_machine, tmp_path_factory):
    """One program: run by Triton alone, then recorded, then warmed with no driver."""
    story = Workers(gpu_machine, tmp_path_factory.mktemp("adoption"))
    story.alone = json.loads(story.run(PROGRAM, adopt="").stdout)
    story.recorded = json.loads(story.record(PROGRAM).stdout)
    story.warmed = story.warm(JITKERN_EXACT=1)
    return story


@pytest.fixture(autouse=True)
def exact(jitkern_cache, monkeypatch):
    """General forms have tests of their own."""
    monkeypatch.setenv("JITKERN_EXACT", "1")


pytestmark = pytest.mark.xdist_group("adoption")


def test_binaries_and_launches_are_those_of_triton_alone(story):
    assert story.recorded["seen"] == story.alone["seen"]
    assert story.recorded["benchmarks"] == story.alone["benchmarks"] == 2
    assert story.alone["seen"]["closure"]["name"] == "fill_32"
    assert story.alone["seen"]["scratch"]["values"][2] > 0x100000


def test_a_warm_worker_needs_no_compiler_and_benchmarks_nothing(story):
    assert story.warmed == {"compiled": 5, "cached": 0, "failed": 0, "missing": 0}
    served = json.loads(story.serve(PROGRAM).stdout)
    assert served["seen"] == story.alone["seen"]
    assert (served["compiles"], served["benchmarks"], served["cache_hits"]) == (0, 0, 5)
    for path in entries(story.cache):
        twin = story.folder / "recorded" / path.relative_to(story.cache)
        made = decode(twin.read_bytes())
        made.metadata.pop("timings", None)  # a manifest holds no measurement
        assert path.read_bytes() == made.encode()


def test_only_the_winner_is_recorded_and_recording_again_changes_nothing(story, tmp_path):
    document = json.loads(story.manifest.read_text())
    (choice,) = document["autotuned"]
    assert (choice["gpu"], choice["config"]["BLOCK"]) == ("Stand-in 0", 64)
    assert [row["constants"]["BLOCK"] for row in document["triton"] if row["op"] == "tuned"] == [64]
    story.serve(PROGRAM, JITKERN_RECORD=tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == story.manifest.read_bytes()


def test_the_released_manifest_holds_the_same_recipes(story):
    """If this fails, manifests and caches made by the release would miss. Never regenerate it."""
    released = Path(__file__).with_name("manifest_1.json")
    recorded = json.loads(story.manifest.read_text())
    assert all(source.pop("context") for source in recorded["sources"].values())
    added = {"jitkern_manifest": 3, "adopted_by_call": [{"op": "triton"}]}
    assert recorded == json.loads(released.read_text()) | added
    check = ["warm", "--arch", "90", "--manifest", released, "--cache-dir", story.cache, "--check"]
    assert cli_json(*check)["cached"] == 5


def test_a_bundle_of_the_cache_serves_as_a_layer(story, tmp_path):
    cli("export", tmp_path / "kernels.tar", "--cache-dir", story.cache)
    cli("import", tmp_path / "kernels.tar", "--cache-dir", tmp_path / "layer")
    layered = {"JITKERN_CACHE_LAYERS": tmp_path / "layer", "JITKERN_CACHE_DIR": tmp_path / "empty"}
    assert json.loads(story.serve(PROGRAM, **layered).stdout)["layer_hits"] == 5


def test_strict_misses_name_what_differs(story):
    code = r"""
    def misses(call, text):
        with pytest.raises(jitkern.CacheMiss) as miss:
            call()
        assert text in str(miss.value) and "--manifest kernels.json" in str(miss.value), miss.value

    misses(lambda: mixed(n=17), "differs in n (i32 wanted, i32:16 cached).")
    misses(lambda: mixed(Tensor(0x1002, "bfloat16")), "out (*bf16 wanted, *bf16:16 cached).")
    misses(lambda: fill(3.0, num_ctas=2), "file tests.kernels.library.kernels.fill.py (edited).")
    misses(lambda: fill(), "option num_ctas (none wanted, 2 cached).")
    misses(lambda: tuned(512), "key ((512, 'torch.float32') wanted, (256, 'torch.float32') cached)")
    import os
    os.environ["TRITON_F32_DEFAULT"] = "ieee"
    misses(lambda: fill(num_ctas=2), "variable TRITON_F32_DEFAULT (set here).")
    driver.library.set_device(1)
    misses(tuned, "gpu (Stand-in 1 wanted, Stand-in 0 cached).")
    assert driver["launches"] == 0 and not kernels.benchmarked
    """
    story.serve(code)


def test_launches_keep_tritons_behaviour(story):
    code = """
    import threading
    names = []
    triton.knobs.runtime.launch_enter_hook.add(lambda launch: names.append(launch.get()["name"]))
    mixed(grid=(0,))
    assert (driver["launches"], names) == (0, ["mixed"])
    with pytest.raises(ValueError, match="argument out; is it a CPU tensor"):
        mixed(Tensor(0xBAD0, "bfloat16", device=-1))
    mixed(Tensor(0x5000, "bfloat16", device=-1))  # pinned
    assert driver.last_launch()["values"][0] == 0x5000
    thread = threading.Thread(target=mixed)  # which has no context yet
    thread.start(), thread.join()
    driver.library.set_device(1)
    mixed()
    assert (driver["launches"], driver["loads"], driver.last_launch()["device"]) == (3, 2, 1)
    """
    story.serve(code)


def test_launch_attributes_need_no_launcher_of_tritons(story, tmp_path):
    code = """
    for options, wanted in (
        ({"launch_pdl": True}, (1, 0, 0)),
        ({"launch_cooperative_grid": True}, (0, 1, 0)),
        ({"launch_pdl": True, "num_ctas": 16}, (1, 0, 1)),
    ):
        fill(**options)
        assert (driver["pdl"], driver["cooperative"], driver["large_clusters"]) == wanted
    assert driver.last_launch()["cluster"] == [16, 1, 1]
    """
    assert "own launcher" not in story.run(code, JITKERN_CACHE_DIR=tmp_path).stderr


def test_what_cannot_be_replayed_runs_and_is_named(story, tmp_path):
    code = """
    driver.expect(*"QQQ")
    kernels.levelled[(1,)](Tensor(), kernels.Level())
    signature = {"out": "*fp32", "LEVEL": "constexpr"}
    triton.compile(triton.compiler.ASTSource(kernels.levelled, signature, {"LEVEL": 2}))
    fill()
    assert (driver["launches"], jitkern.stats()["uncached"]) == (2, 2)

    jitkern.configure(strict=True)
    with pytest.raises(jitkern.CacheMiss, match="levelled, and it cannot be cached: .* Level"):
        kernels.levelled[(1,)](Tensor(dtype="int32"), kernels.Level())
    helpers.square.__globals__["tl"].arange = helpers.square
    with pytest.raises(jitkern.CacheMiss, match="has replaced triton.language.arange"):
        fill(3.0)
    """
    manifest = tmp_path / "kernels.json"
    log = story.run(code, JITKERN_RECORD=manifest, JITKERN_CACHE_DIR=tmp_path).stderr
    assert "kernels.levelled cannot be recorded or cached: it uses a Level object" in log
    assert "given straight to triton.compile" in log
    check = ["warm", "--arch", "90", "--manifest", manifest, "--cache-dir", tmp_path, "--check"]
    result = cli(*check, status=1)
    assert "levelled could not be recorded: it uses a Level object" in result.stderr
    assert "1 cached, 0 failed, 3 missing" in result.stdout


def test_a_kernel_is_never_launched_with_a_global_that_has_changed(story, tmp_path):
    source = "G = tl.constexpr(1)\n@triton.jit\ndef k(out):\n    tl.store(out, G)"
    write(tmp_path, {"mutable.py": f"import triton, triton.language as tl\n{source}"})
    code = """
    import mutable
    driver.expect(*"QQQ")
    mutable.k[(1,)](Tensor())
    mutable.G = tl.constexpr(2)
    with pytest.raises(RuntimeError, match="G has changed"):
        mutable.k[(1,)](Tensor())
    """
    story.run(code, PYTHONPATH=tmp_path, JITKERN_CACHE_DIR=tmp_path / "cache")


def test_a_kernel_that_defeats_the_reading_of_it_still_runs(story, tmp_path):
    code = """
    import symtable
    symtable.symtable = lambda *args: 1 / 0
    tuned()
    assert driver["launches"] == 3
    """
    log = story.run(code, JITKERN_CACHE_DIR=tmp_path).stderr
    assert "tuned cannot be recorded or cached: reading it raised ZeroDivisionError" in log


def test_a_choice_that_a_heuristic_alters_is_no_gap(story, tmp_path):
    manifest = tmp_path / "kernels.json"
    code = 'driver.expect(*"QQQ"); kernels.retuned[(1,)](Tensor())'
    story.run(code, JITKERN_RECORD=manifest, JITKERN_CACHE_DIR=tmp_path)
    check = ["warm", "--arch", "90", "--manifest", manifest, "--cache-dir", tmp_path, "--check"]
    assert cli_json(*check)["cached"] == 2


def test_adopting_late_records_what_has_already_run(story, tmp_path):
    code = """
    tuned()
    jitkern.adopt_triton(), jitkern.adopt_triton()
    tuned()
    assert (jitkern.stats()["hits"], driver["unloads"]) == (2, 0)
    """
    story.run(code, adopt="", JITKERN_RECORD=tmp_path / "late.json")
    assert len(json.loads((tmp_path / "late.json").read_text())["triton"]) == 1


def test_another_arch_is_built_and_its_lack_of_a_choice_is_a_gap(story, tmp_path):
    warm = ["warm", "--arch", "80", "--manifest", story.manifest, "--op", "mixed,tuned"]
    result = cli(*warm, status=1)
    assert result.stdout.startswith("2 compiled, 0 cached, 1 failed")
    assert "on Stand-in 0, but on no sm_80 GPU" in result.stderr
    code = 'driver["capability"] = 80; mixed(); assert driver["launches"] == 1'
    story.serve(code, JITKERN_CACHE_DIR=result.stdout.split(" in ")[1].strip())


def test_an_edited_choice_replaces_the_cached_one(story, tmp_path):
    cache, manifest = shutil.copytree(story.cache, tmp_path / "cache"), tmp_path / "edited.json"
    document = json.loads(story.manifest.read_text())
    document["autotuned"][0]["config"].update(BLOCK=32, num_warps=1)
    manifest.write_text(json.dumps(document, sort_keys=True))
    warm = ["warm", "--arch", "90", "--manifest", manifest, "--cache-dir", cache]
    assert 'no row of "triton" has the choice' in cli(*warm, "--check", status=1).stderr
    document["triton"][-1]["constants"]["BLOCK"] = 32
    document["triton"][-1]["options"]["num_warps"] = 1
    manifest.write_text(json.dumps(document, sort_keys=True))
    assert "a layer holds another" in cli(*warm, status=1, JITKERN_CACHE_LAYERS=story.cache).stderr
    assert cli_json(*warm, "--check")["cached"] == 5
    # A later recording keeps to the manifest's choice, even with no cache.
    code = "assert tuned().metadata.num_warps == 1 and not kernels.benchmarked"
    story.run(code, JITKERN_RECORD=manifest, JITKERN_CACHE_DIR=tmp_path / "empty")


def test_a_choice_is_stored_under_the_size_cap(story, tmp_path):
    cache = shutil.copytree(story.cache, tmp_path / "cache")
    room = sum(path.stat().st_size for path in entries(cache))
    [choice] = cache.rglob("autotune-*.jkc")
    choice.unlink()
    warm = ["warm", "--arch", "90", "--manifest", story.manifest, "--cache-dir", cache]
    assert "is too small" in cli(*warm, status=1, JITKERN_MAX_SIZE=room - 1).stderr
    assert sum(path.stat().st_size for path in entries(cache)) < room

    stock(cache, [1])
    cli(*warm, JITKERN_MAX_SIZE=room)
    assert contents(cache) == contents(story.cache)


def test_a_choice_that_is_no_candidate_is_made_again(story, tmp_path):
    cache, manifest = shutil.copytree(story.cache, tmp_path / "cache"), tmp_path / "edited.json"
    manifest.write_text(
        story.manifest.read_text().replace('{"BLOCK": 64, "num', '{"BLOCK": 8, "num')
    )
    cli("warm", "--arch", "90", "--manifest", manifest, "--cache-dir", cache, status=1)
    code = """
    with pytest.raises(jitkern.CacheMiss, match="none of its configurations"):
        tuned()
    jitkern.configure(strict=False)
    assert tuned().metadata.num_warps == 2
    """
    log = story.run(code, JITKERN_CACHE_DIR=cache, JITKERN_STRICT=1).stderr
    assert "none of its configurations" in log


def test_a_mistyped_argument_is_named(story, tmp_path):
    (tmp_path / "edited.json").write_text(story.manifest.read_text().replace('"i32"}', '"int"}'))
    warm = ["warm", "--arch", "90", "--manifest", tmp_path / "edited.json", "--op", "fill"]
    assert "n has the unknown type 'int'" in cli(*warm, status=1).stderr


def test_check_fails_once_the_library_has_changed(story, tmp_path):
    library = shutil.copytree(REPO / "tests/kernels/library", tmp_path / "tests/kernels/library")
    (tmp_path / "tests/__init__.py").touch()
    check = ["warm", "--arch", "90", "--manifest", story.manifest, "--cache-dir", story.cache]
    helpers = library / "helpers.py"
    helpers.write_text("# A comment moves every line.\n" + helpers.read_text(), newline="\r\n")
    assert cli_json(*check, "--check", PYTHONPATH=tmp_path)["cached"] == 5
    helpers.write_text(helpers.read_text().replace("x * x", "x * x * x"))
    result = cli(*check, "--check", status=1, PYTHONPATH=tmp_path)
    assert "tests.kernels.library.helpers.square has changed since it was recorded" in result.stderr
    assert "4 cached, 0 failed, 1 missing" in result.stdout


@pytest.mark.parametrize("file", ["library.py", "script.py"])
def test_check_sees_any_edit_to_a_recorded_function(gpu_machine, tmp_path, file):
    kernel = (
        "@triton.jit\ndef k(x, n):\n    for i in range(n):\n        x += 1\n    tl.store(x, 1.0)\n"
    )
    kernel = f"import triton, triton.language as tl\n{kernel}    # a last comment\n"
    use = kernel if file == "script.py" else "from library import k\n"
    script = f"{START.format(adopt='jitkern.adopt_triton()')}{use}k[(1,)](Tensor(), 5)\n"
    write(tmp_path, {"library.py": kernel, "script.py": script})
    manifest, text = tmp_path / "kernels.json", (tmp_path / file).read_text()
    finish(start(tmp_path / "script.py", JITKERN_RECORD=manifest, **gpu_machine))
    check = ["warm", "--arch", 90, "--manifest", manifest, "--check"]
    cli(*check)
    for old, new in (
        ("    # a last", "    x += 1\n    # a last"),
        ("    tl.store(x, 1.0", " " * 8 + "tl.store(x, 1.0"),
    ):
        write(tmp_path, {file: text.replace(old, new)})
        assert "has changed since it was recorded" in cli(*check, status=1).stderr


def test_the_fixture_forgets_adopted_kernels_and_a_tests_own_adoption(gpu_machine, tmp_path):
    tests = """
@pytest.mark.parametrize("turn", range(2))
def test_each_starts_cold(jitkern_cache, turn):
    jitkern.adopt_triton()
    tuned()
    assert jitkern_cache.compiles > 1

def test_after():
    assert isinstance(vars(triton.JITFunction).get("compile"), property) == {}
"""
    for adopt in ("", "jitkern.adopt_triton()"):
        write(tmp_path, {"test_it.py": START.format(adopt=adopt) + tests.format(bool(adopt))})
        words = ["-m", "pytest", "-q", "-p", "jitkern.pytest_plugin", "-p", "no:hypothesispytest"]
        assert "3 passed" in finish(start(*words, cwd=tmp_path, **gpu_machine)).stdout
