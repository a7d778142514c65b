"""Calls that were not recorded: general binaries, borrowed choices, and background compiles."""

import json
import shutil

import pytest

import jitkern
from tests.support.adoption import Workers
from tests.support.processes import cli, python

CALLS = """
import os, threading
from tests.kernels.library import unusual

def sized(n, stride=1, pair=(16, 1), address=4096, typed=3, BLOCK=32):
    return unusual.sized[(1,)](Tensor(address), n, stride, pair, typed, BLOCK)

def assumed(kernel):
    marks = {path for path, attributes in kernel.src.attrs.items() if attributes}
    out, n, stride, (first, second), *_ = kernel.src.signature.values()
    kinds = {(0,): out, (1,): n, (2,): stride, (3, 0): first, (3, 1): second}
    return [kind + ":16" * (path in marks) for path, kind in kinds.items()]

pruned = unusual.pruning(["n"])

def block(n, tuner=pruned):
    return tuner[(1,)](Tensor(), n, 16).src.constants[(3,)]

def finish_compiles():
    while threads := [t for t in threading.enumerate() if t.name == "jitkern-compile"]:
        threads[0].join()

driver.expect("Q")
"""

pytestmark = pytest.mark.xdist_group("any size")


@pytest.fixture(scope="module")
def workers(gpu_machine, tmp_path_factory):
    workers = Workers(gpu_machine, tmp_path_factory.mktemp("any-size"))
    calls = "sized(64), unusual.only_for_one[(1,)](Tensor(), 1), block(80), block(4096)"
    workers.record(CALLS + calls)
    assert workers.warm() == {"compiled": 6, "cached": 0, "failed": 0, "missing": 0}
    return workers


def script(code):
    return CALLS + "if True:" + code


def test_any_integers_and_addresses_are_served_by_a_binary_that_holds(workers):
    code = """
    from hypothesis import given, settings, strategies as st
    edges = st.sampled_from([0, 1, 16, 17, -16, 2**31 - 1, 2**31, -2**31 - 1, 2**40])
    numbers = edges | st.integers(-2**63, 2**63 - 1) | st.integers(0, 64)

    @settings(max_examples=300, derandomize=True, database=None, deadline=None)
    @given(st.sampled_from([4096, 4100]), numbers, numbers, numbers, numbers)
    def check(address, n, stride, first, second):
        call = lambda: sized(n, stride, (first, second), address)
        kinds, values = assumed(call()), (address, n, stride, first, second)
        passed = [(kind, x) for kind, x in zip(kinds, values) if kind != "constexpr"]
        assert all(x == 1 for kind, x in zip(kinds, values) if kind == "constexpr")
        assert all(x % 16 == 0 for kind, x in passed if kind.endswith(":16"))
        driver.expect(*({"*fp": "Q", "i32": "i", "i64": "q"}[kind[:3]] for kind, _ in passed), "i")
        call()
        assert driver.last_launch()["values"] == (*(x for _, x in passed), 3)

    check()
    assert jitkern.stats()["compiles"] == 0 < jitkern.stats()["substitutions"]
    """
    workers.serve(script(code))


def test_the_most_specific_binary_runs_and_is_counted_logged_and_recorded(workers, tmp_path):
    code = """
    assert assumed(sized(32)) == ["*fp32:16", "i32:16", "constexpr", "i32:16", "constexpr"]
    assert assumed(sized(33)) == ["*fp32:16", "i32", "constexpr", "i32", "i32"]
    assert assumed(sized(32, 2)) == ["*fp32", "i32", "i32", "i32", "i32"]
    assert assumed(sized(2**33)) == ["*fp32", "i64", "i64", "i64", "i64"]
    sized(33), sized(35)
    assert (jitkern.stats()["substitutions"], jitkern.stats()["misses"]) == (3, 0)
    """
    manifest = tmp_path / "kernels.json"
    log = workers.serve(script(code), JITKERN_RECORD=manifest).stderr
    assert log.count("is not cached, so it runs a binary that takes") == 3
    rows = json.loads(manifest.read_text())["triton"]
    assert sorted(row["args"]["n"] for row in rows) == ["i32", "i32:16", "i32:16", "i64:16"]


def test_the_shared_tier_serves_general_forms(workers, tmp_path):
    places = {"JITKERN_REMOTE": workers.cache, "JITKERN_CACHE_DIR": tmp_path}
    workers.serve(CALLS + "assert assumed(sized(33, 5))[1:3] == ['i32', 'i32']", **places)


def test_a_constant_or_the_exact_setting_still_misses(workers):
    code = """
    with pytest.raises(jitkern.CacheMiss, match=r"BLOCK .64 wanted, 32 cached"):
        sized(33, BLOCK=64)
    jitkern.configure(exact=True)
    for call in (lambda: sized(33), lambda: block(96)):
        pytest.raises(jitkern.CacheMiss, call)
    assert driver["launches"] == 0
    """
    workers.serve(script(code))


def test_the_nearest_legal_choice_is_borrowed_and_recorded(workers, tmp_path):
    code = """
    assert [block(n) for n in (200, 2001, 70, 2**32)] == [64, 128, 64, 128]
    legal = lambda configs, *_, **__: [c for c in configs if c.kwargs["BLOCK"] != 128]
    assert block(4000, unusual.tuner(prune_configs_by={"early_config_prune": legal})) == 64
    legal = lambda configs, *_, **__: [triton.Config({"BLOCK": b}) for b in (8, 16)]
    with pytest.raises(jitkern.CacheMiss, match="forbids autotuning"):
        block(4001, unusual.tuner(prune_configs_by={"early_config_prune": legal}))
    assert not kernels.benchmarked
    """
    manifest = tmp_path / "kernels.json"
    log = workers.serve(script(code), JITKERN_RECORD=manifest).stderr
    assert "so it runs the choice for the key (80, 'torch.float32')" in log
    assert len(json.loads(manifest.read_text())["autotuned"]) == 5
    cache = shutil.copytree(workers.cache, tmp_path / "cache")
    cli("warm", "--arch", 90, "--manifest", manifest, "--cache-dir", cache, JITKERN_EXACT=1)
    workers.serve(CALLS + "assert block(2001) == 128", JITKERN_CACHE_DIR=cache, JITKERN_EXACT=1)


def test_check_names_what_can_still_miss(workers, tmp_path):
    document = json.loads(workers.manifest.read_text())
    row = next(row for row in document["triton"] if row["op"] == "sized")
    other = {"constants": row["constants"] | {"BLOCK": 64}, "options": {"num_warps": 8}}
    document["triton"].append(row | other | {"options": row["options"] | other["options"]})
    (tmp_path / "two.json").write_text(json.dumps(document))
    options = {"check": True, "cache_dir": workers.cache}
    result = jitkern.warm(90, manifest=workers.manifest, **options)
    assert result and result.notes[:3] == (
        "autotuning was recorded on Stand-in 0; any other model of GPU would miss",
        "only_for_one has no general form for a new size, which would miss",
        "only_for_one has no general form for an integer of 64 bits, which would miss",
    )
    notes = jitkern.warm(90, manifest=tmp_path / "two.json", op="sized", **options).notes
    assert "must call adopt_triton()" in result.notes[3]
    assert notes[0].startswith("sized: these constants varied") and notes[0].endswith(
        ": BLOCK, num_warps"
    )


def test_a_lazy_worker_runs_the_general_binary_and_then_the_exact_one(workers, tmp_path):
    code = """
    from jitkern._compilers.process import CompilerProcess
    go, compile = threading.Event(), CompilerProcess.compile
    CompilerProcess.compile = lambda *args: go.wait() and compile(*args)
    general = ["*fp32:16", "i32", "constexpr", "i32", "i32"]
    assert assumed(sized(33)) == assumed(sized(35)) == general
    kept = sized(33).run  # as a library that replays its launches does
    assert block(200) == 64 and not kernels.benchmarked
    loads = driver["loads"]
    go.set(), finish_compiles()
    assert driver["loads"] == loads  # only a launch loads, on its own thread
    driver.expect(*"Qiii")
    kept(1, 1, 1, 0, None, None, None, None, None, Tensor(), 39, 1, (16, 1), 3, 32)
    assert driver.last_launch()["values"] == (4096, 39, 16, 3)
    assert assumed(sized(37)) == ["*fp32:16", "i32", "constexpr", "i32:16", "constexpr"]
    assert driver.last_launch()["values"] == (4096, 37, 16, 3)
    assert (driver["loads"], driver["unloads"]) == (loads + 1, 0)
    """
    layered = {"JITKERN_CACHE_LAYERS": workers.cache, "JITKERN_CACHE_DIR": tmp_path}
    workers.run(script(code), JITKERN_BACKGROUND=1, **layered)


def test_a_lazy_worker_waits_only_for_a_kernels_first_compile(workers, tmp_path):
    code = """
    fill(), finish_compiles()
    threads = set()
    def note_thread(event):
        if event.name == "compiles":
            threads.add(threading.current_thread().name)
    jitkern.subscribe(note_thread)
    kernels.make_fill(2.0)[(1,)](Tensor(4100), 2**32, BLOCK=32), finish_compiles()
    assert threads == {"jitkern-compile"}
    """
    workers.run(script(code), JITKERN_BACKGROUND=1, JITKERN_CACHE_DIR=tmp_path)


def test_a_fork_and_an_exit_in_mid_compile_leave_nothing_behind(workers, tmp_path):
    code = """
    import glob, sys, time
    def wait_for_compiler():
        while not glob.glob(os.environ["TMPDIR"] + "/jitkern-*/request"):
            time.sleep(0.001)

    sized(33), wait_for_compiler()
    if (child := os.fork()) == 0:
        sized(33), finish_compiles()
        sys.exit(assumed(sized(33))[3] != "i32:16")
    assert os.waitpid(child, 0)[1] == 0
    finish_compiles()
    assert assumed(sized(33))[3] == "i32:16"
    sized(33, 2), sized(33, 16), wait_for_compiler()
    """
    (tmp_path / "tmp").mkdir()
    layered = {"JITKERN_CACHE_LAYERS": workers.cache, "JITKERN_CACHE_DIR": tmp_path / "cache"}
    log = workers.run(script(code), JITKERN_BACKGROUND=1, TMPDIR=tmp_path / "tmp", **layered).stderr
    assert "in the background" not in log and "Traceback" not in log
    assert not list((tmp_path / "tmp").iterdir())
    assert len(list((tmp_path / "cache").rglob("*.jkc"))) == 1


def test_torchs_own_outer_product_has_a_result_at_any_size(gpu_machine):
    pytest.importorskip("torch._native.ops.bmm_outer_product")
    code = """
    import jitkern, torch
    from tests.support.stand_ins import become_gpu_machine
    become_gpu_machine(torch)
    jitkern.adopt_triton()
    from torch._native.ops.bmm_outer_product.triton_kernels import bmm_outer_product
    a, b = torch.randn(2, 5, 1), torch.randn(2, 1, 7)
    for _ in range(2):
        assert torch.equal(bmm_outer_product(a, b), torch.bmm(a, b))
    assert jitkern.stats()["substitutions"] == 1
    """
    python(code, JITKERN_STRICT=1, **gpu_machine)
