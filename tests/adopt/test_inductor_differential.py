"""An adopted `torch.compile` computes what torch alone would, from an empty cache."""

import json
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.differential import sample
from tests.support.differential_inductor import KERNEL, Workers, trials
from tests.support.edited_programs import EDITS, PROGRAMS, WITH_CPP, edited

pytestmark = pytest.mark.xdist_group("inductor differential")

ARITHMETIC = PROGRAMS["arithmetic"]
# An AVX2 machine, or one of no kind that has been seen, as far as `/proc/cpuinfo` tells.
OTHER_CPU = """
import pathlib, re
read = pathlib.Path.read_text
pathlib.Path.read_text = lambda path, *a, **k: (
    re.sub(" (avx512|amx|fma|asimd)[a-z0-9_]*", "", read(path)) if path.name == "cpuinfo"
    else read(path, *a, **k)
)
"""
STANDALONE = """
from torch._inductor import CompiledArtifact, standalone_compile
graph = torch.fx.symbolic_trace(lambda x: (torch.ops.app.f(x) @ x,))
made = standalone_compile(graph, [A], dynamic_shapes="from_example_inputs", aot={aot})
made.save(path="saved")
result = [one(A)[0].tolist() for one in (made, CompiledArtifact.load(path="saved"))]
"""


@pytest.fixture(scope="module")
def workers(tmp_path_factory, gpu_machine):
    with Workers(tmp_path_factory.mktemp("differential"), **gpu_machine) as workers:
        yield workers


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (name in WITH_CPP))
        for name in PROGRAMS
        if name != "arithmetic"
    ],
)
def test_no_cache_and_no_folder_of_torchs_outlives_an_edit(workers, name):
    recorded = workers.record(PROGRAMS[name])
    workers.warm()
    served = workers.serve(PROGRAMS[name])
    assert served.get("result") == recorded, served
    for label in (label for label, (program, _) in EDITS.items() if program == name):
        program, env = edited(label)
        expected = workers.stock(program, **env)
        assert expected.get("result", recorded) != recorded, (label, expected)
        report = workers.run(program, like="recorder", **env)
        assert report.get("result") == expected["result"], (label, report)


@pytest.fixture(scope="module")
def changes(workers):
    return trials(workers, ["arithmetic"])


@pytest.mark.exhaustive
def test_a_sample_of_the_libraries_own_knobs(changes):
    settings, variables = ([n for n in changes if n.startswith(s)] for s in ("setting", "variable"))
    assert len(settings) > 500 and len(variables) > 100
    outcomes = {changes[name]() for name in sample(settings, 6) + sample(variables, 1)}
    assert "miss" in outcomes


@pytest.mark.exhaustive
@pytest.mark.parametrize("variable", ["TORCH_COMPILE_DEBUG$", "TORCH_ENRICH_", "TRITON_DEBUG$"])
def test_the_check_sees_a_debugging_variable_that_makes_a_worker_miss(changes, variable):
    [name] = [name for name in changes if re.search(variable, name)]
    assert changes[name]() in {"same", "miss"}  # by torch's version; an unseen miss raises


@pytest.mark.parametrize(
    ("before", "env", "cause"),
    [
        (OTHER_CPU, {}, "kernels that differ in cpu ("),
        ("", {"ATEN_CPU_CAPABILITY": "default"}, "ATEN_CPU_CAPABILITY (default wanted, none"),
        ("import torch; torch.set_num_threads(3)", {}, "(3 wanted, 1 cached)"),
    ],
    ids=["cpu", "vectors", "threads"],
)
def test_a_graph_with_cpp_is_tied_to_its_machine(workers, changes, before, env, cause):
    assert workers.serve(ARITHMETIC)["stats"]["layer_hits"] == 3
    # With the recorder's folders too, where torch has the same graph under the same key.
    assert cause in workers.serve(before + ARITHMETIC, like="recorder", **env)["miss"]


@pytest.mark.exhaustive
def test_a_cpp_kernel_is_built_with_todays_flags(workers, changes):
    program, _ = edited("arithmetic: flag")
    fused = workers.run(program, like="recorder")["result"]
    assert workers.serve(ARITHMETIC)["result"][0] == 0 and fused[0] == 2.0**-24


def test_a_triton_kernel_is_tied_to_its_compiler(workers, changes, tmp_path):
    bundled = Path(find_spec("triton").origin).parent / "backends/nvidia"
    for name in "lib/libdevice.10.bc", "bin/ptxas":
        with open(shutil.copy(bundled / name, tmp_path), "ab") as file:
            file.write(bytes(4))
    assert workers.compare(KERNEL) == "same"
    for cause, env in {
        "libdevice": {"TRITON_LIBDEVICE_PATH": tmp_path / "libdevice.10.bc"},
        "ptxas": {"TRITON_PTXAS_PATH": tmp_path / "ptxas"},
        "PTXAS_OPTIONS": {"PTXAS_OPTIONS": "-O1"},
    }.items():
        assert f"differs in {cause} (" in workers.serve(KERNEL, **env)["miss"]
    patch = "import triton.language as tl; load = tl.load; tl.load = lambda *a, **k: load(*a, **k)"
    assert "has replaced triton.language.load" in workers.serve(patch + KERNEL)["miss"]


def test_a_kernel_that_torch_links_with_the_toolkits_libdevice_is_served(workers, tmp_path):
    (toolkit := tmp_path / "nvvm/libdevice").mkdir(parents=True)
    bundled = Path(find_spec("triton").origin).parent / "backends/nvidia/lib/libdevice.10.bc"
    (toolkit / bundled.name).write_bytes(bundled.read_bytes() + bytes(4))
    program = f"""
import torch, torch.utils.cpp_extension
torch.version.cuda, torch.utils.cpp_extension.CUDA_HOME = "13.0", {str(tmp_path)!r}
torch._inductor.config.emulate_precision_casts = True
{KERNEL.replace("3 + 1", "5")}
torch.cuda.is_available, torch.version.cuda = lambda: False, None
result = [result, torch.compile(lambda x: x @ x)(torch.ones(2, 2)).tolist()]
"""
    recorded = workers.record(program)
    workers.warm()
    assert workers.serve(program).get("result") == recorded


@pytest.mark.parametrize("aot", [False, True])
def test_a_graph_that_is_traced_anew_can_be_saved_loaded_and_served(workers, aot):
    program = PROGRAMS["composite op"].partition("result =")[0] + STANDALONE.format(aot=aot)
    first, loaded = workers.record(program)
    workers.warm()
    assert workers.serve(program).get("result") == [first, first] == [first, loaded]
    second, loaded = workers.run(program.replace("a @ a", "a @ a.T"), like="recorder")["result"]
    assert first != second == loaded


def test_a_programs_own_saved_graph_is_not_hidden_from_a_recording(workers, tmp_path):
    program = """
import os, torch
from torch._inductor import CompiledArtifact, standalone_compile
x, path = torch.eye(7), os.environ.get("SAVED", "saved")
if not os.path.exists(path):
    graph = torch.fx.symbolic_trace(lambda x: (x @ x @ x,))
    standalone_compile(graph, [x], dynamic_shapes="from_example_inputs", aot=True).save(path=path)
result = CompiledArtifact.load(path=path)(x)[0].tolist()
"""
    earlier = workers.run(program, SAVED=tmp_path / "saved")["result"]
    assert workers.record(program, SAVED=tmp_path / "saved") == earlier
    workers.warm()
    assert workers.serve(program).get("result") == earlier


def test_a_server_with_no_compiler_runs_a_new_cpu_graph_eagerly(workers):
    program = """
import torch
torch._inductor.config.cpp.cxx = ("/absent",)
torch._inductor.cpp_builder.cpp_compiler_search.cache_clear()
triple = torch.compile(lambda x: x.relu() * 3, fullgraph=True)
result = [triple(torch.ones(2)).tolist() for _ in range(2)]
"""
    report = workers.run(program, JITKERN_SERVE=1)
    assert (report.get("result"), report["stats"]["fallbacks"]) == ([[3, 3]] * 2, 1), report


def test_a_server_compiles_a_new_gpu_kernel_with_no_c_compiler(workers):
    program = """
from tests.support.generated import launch_on_stand_in
result = launch_on_stand_in("user_autotune").tolist()
"""
    report = workers.run(program, JITKERN_SERVE=1, CC="/absent", CUDA_VISIBLE_DEVICES=None)
    assert (report.get("result"), report["stats"]["compiles"]) == ([0, 256], 1), report


def test_only_graphs_that_run_the_programs_python_are_traced_anew(workers):
    for name, hits in {"function": 2, "opaque op": 2, "composite op": 1}.items():
        workers.record(PROGRAMS[name])
        workers.warm()
        assert workers.serve(PROGRAMS[name])["stats"]["layer_hits"] == hits, name


def test_nothing_of_torchs_own_counts_as_an_extension(workers):
    code = "from jitkern._adopt.inductor.details import _extensions; result = list(_extensions())"
    assert workers.run(code)["result"] == []


def test_a_graph_with_a_collective_is_tied_to_its_rank(workers):
    start = PROGRAMS["DTensor"].partition("mesh =")[0]
    call = "torch.ops._c10d_functional.all_reduce(x @ x, 'sum', '0')"
    program = f"{start}result = torch.compile(lambda x: {call})(A).shape"
    workers.record(program)
    workers.warm()
    assert "result" in workers.serve(program)
    assert "[rank] (1 of 2 wanted, 0 of 2 cached)" in workers.serve(program, RANK=1)["miss"]


def test_no_value_of_an_unrelated_variable_is_stored(tmp_path):
    names = "HF_TOKEN", "PYTORCH_HUB_TOKEN", "TORCH_COMPILE_JOB_ID", "TORCH_COMPILE_DEBUG_DIR"
    shaping = {"TORCH_COMPILE_DYNAMIC_SOURCES": "L['none']"}
    with Workers(tmp_path) as workers:
        workers.record(PROGRAMS["function"], at_start=dict.fromkeys(names, "s3cret") | shaping)
    rows = json.loads(workers.manifest.read_text())["inductor"]
    assert all(row["environment"].items() >= shaping.items() for row in rows)
    stored = [workers.manifest, *tmp_path.rglob("*.jkc")]
    assert len(stored) == 5 and not any(b"s3cret" in file.read_bytes() for file in stored)


def test_it_does_not_matter_which_module_first_imports_torch(workers, tmp_path):
    """As between `python serve.py` and `uvicorn serve:app`. pickle goes by that order."""
    first = """
import sys, types, torch
rest, (app := types.ModuleType("serve")).torch = dict(sys.modules), torch
sys.modules.clear(), sys.modules.update(serve=app, **rest)
"""
    program = """
import torch
x, y = torch.eye(3, requires_grad=True), torch.ones(3, 5)
torch.compile(lambda x, y: x @ y, dynamic=True)(x, y).backward(y)
result = x.grad.tolist()
"""
    recorded = workers.record(first + program)
    workers.warm()
    (tmp_path / "serve.py").write_text("raise SystemExit('the program runs a second time')")
    served = workers.serve(f"import sys; sys.path.append({str(tmp_path)!r})\n{program}")
    assert served.get("result") == recorded, served
