"""Runs the examples of the README and the user docs, and follows every link.

An example runs on the CPU, or on a GPU if it is Python that names "cuda". The tables below hold
the exceptions, so a new example that needs one fails until it is listed.
"""

import ast
import inspect
import json
import re
import runpy
import shlex
import sys
import tomllib
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import typer
from torch._subclasses import FakeTensorMode

import jitkern
from jitkern._base.environment import ADOPT, BACKENDS, PROVIDE
from jitkern._base.settings import VARIABLES
from jitkern._cli import app
from jitkern._declare.registry import ENTRY_POINT_GROUP
from jitkern._manifest.format import FORMAT
from tests.support import adoption
from tests.support.manual import EXAMPLES, FENCE, PAGES, USER_PAGES, anchor, write_examples
from tests.support.native import needs_ninja
from tests.support.processes import REPO, finish, start

# These are never run. Their names, arguments, commands, flags and variables are checked.
CANNOT_RUN = {
    "README:sh": "installs, and runs this suite",
    "deployment#build-an-image:sh": "needs Docker",
    "diffusers#several-gpus:python": "needs two GPUs",
    "diffusers#the-ltx-2-decoder:python": "needs a checkpoint",
    "kernels#declare-and-launch-it:toml": "is part of an installed package",
    "sglang:sh": "needs SGLang",
    "sglang#the-image:dockerfile": "needs Docker and SGLang",
    "video-servers#comfyui:sh": "needs ComfyUI",
    "video-servers#fastvideo:sh": "needs FastVideo",
    "video-servers#sglang:sh": "needs SGLang",
    "video-servers#the-image:dockerfile": "needs Docker and a server",
    "video-servers#vllm-omni:sh": "needs vLLM-Omni",
    "vllm:sh": "needs vLLM",
    "vllm#the-image:dockerfile": "needs Docker and vLLM",
}
RUN_ELSEWHERE = {
    "scale.py": "test_deployment.py",
    "add.cu": "test_deployment.py",
    "my_kernels.py": "test_deployment.py",
    "deployment#build-an-image:dockerfile": "test_deployment.py",
    "deployment#build-an-image:dockerfile:2": "test_deployment.py",
    "deployment#load-kernels-before-the-first-request:python": "test_deployment.py",
    "test_my_kernels.py": "test_pytest_plugin.py",
    "my_tuned_kernels.py": "declare/tuning/test_autotune_on_gpu.py",
    "fastwan.py": "integrations/test_diffusers_pipeline.py",
}
# These continue from a model that the reader has loaded.
NEED_A_MODEL = [
    "diffusers:python",
    "diffusers#dense-attention:python",
    "diffusers#a-schedule:python",
    "diffusers#a-schedule:python:2",
]
# These launch a kernel themselves, or start autograd's CUDA thread.
NEED_REAL_TENSORS = [
    "kernels#declare-and-launch-it:python",
    "kernels#a-specialised-kernel-with-a-fallback:python",
    "training:python",
]

# What `serve.py` does in the shell examples.
DECLARED = "import my_kernels; my_kernels.SCALE.variant('bf16').load(0)"
TRITON = adoption.START.format(adopt="") + "fill()"
GRAPH = "import torch; x = torch.eye(4); assert torch.compile(lambda x: x @ x)(x).equal(x)"
GPU_GRAPH = """
import torch
assert torch.compile(lambda x: x * 2 + 1)(torch.ones(2, device="cuda")).tolist() == [3, 3]
"""
CUPY = "import cupy; assert (cupy.arange(3) * 2).tolist() == [0, 2, 4]"
EXTENSION = """
from torch.utils.cpp_extension import load_inline
load_inline("empty", "", build_directory=".", is_python_module=False, no_implicit_headers=True)
"""
TUNED = "import my_tuned_kernels, torch; my_tuned_kernels.scale(torch.ones(4096).cuda(), 2.0)"
SERVE = """
import os, jitkern
{}
stats = jitkern.stats()
if os.environ.get("JITKERN_STRICT") or os.environ.get("JITKERN_SERVE"):
    assert stats["hits"] and not stats["compiles"], stats
else:
    assert stats["compiles"], stats
"""

SLOW, HOPPER = pytest.mark.exhaustive, pytest.mark.gpu(arch=90)
HAS_CUPY = pytest.mark.skipif(not find_spec("cupy"), reason="needs CuPy")
FOUR_STEPS = "deployment#record-warm-check-and-serve:sh"
SHELL_CASES = [
    ("README:sh:2", TRITON, [SLOW]),
    ("README:sh:2", GPU_GRAPH + CUPY, [HOPPER, HAS_CUPY]),
    ("cache:sh", DECLARED, [SLOW]),
    ("compilers:sh", DECLARED, [SLOW]),
    ("cupy:sh", CUPY, [HOPPER, HAS_CUPY]),
    ("deployment#share-kernels-between-machines:sh", DECLARED, [SLOW]),
    ("kernels#declare-and-launch-it:sh", DECLARED, [SLOW]),
    ("native:sh", EXTENSION, [SLOW, needs_ninja]),
    ("torch-compile:sh", GRAPH, [SLOW]),
    ("triton:sh", TRITON, [SLOW]),
    ("triton#compile-in-the-background:sh", TRITON, [SLOW]),
    ("tuning:sh", DECLARED, [HOPPER]),  # elsewhere it takes minutes
    ("tuning#tune-for-your-own-sizes:sh", TUNED, [HOPPER]),
    ("tuning#tune-your-own-kernel:sh", DECLARED, [HOPPER]),
]
# The recording machine has a cache of its own, so that `warm` has work to do.
SHELL = f"""
set -eu
PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH
jitkern() {{ {shlex.quote(sys.executable)} -m jitkern "$@"; }}
python() {{
    JITKERN_CACHE_DIR=$JITKERN_CACHE_DIR${{JITKERN_RECORD:+-recorder}} \\
        {shlex.quote(sys.executable)} "$@"
}}
"""
LOCAL_STAND_INS = {
    "/opt/kernels": "opt/kernels",
    "s3://bucket/kernels": "bucket",
    "# On the build machine, after warming.": (
        "jitkern warm --arch sm_90 --module my_kernels --op scale --dtype bf16"
    ),
    "# On each node.": "export JITKERN_CACHE_DIR=node",
}


def to_run(*languages):
    listed = {*CANNOT_RUN, *RUN_ELSEWHERE, *NEED_A_MODEL}
    return [n for n, one in EXAMPLES.items() if one.language in languages and n not in listed]


ON_GPU = [name for name in to_run("python") if '"cuda' in EXAMPLES[name].text]
ON_CPU = [name for name in to_run("python") if name not in ON_GPU]


def shell_cases():
    listed = {name for name, *_ in SHELL_CASES}
    plain = [(name, DECLARED, []) for name in to_run("sh", "console") if name not in listed]
    for name, program, marks in plain + SHELL_CASES:
        yield pytest.param(name, program, marks=marks, id=name + "-gpu" * (HOPPER in marks))


def run_python(name, **given):
    """Returns the example's variables."""
    scope = {"__name__": "example", **given}
    exec(compile(EXAMPLES[name].text, name, "exec"), scope)
    return scope


def tensors_in(scope):
    return [x for x in scope.values() if isinstance(x, torch.Tensor)]


def test_every_example_is_run_or_listed():
    others = {one.language for one in EXAMPLES.values()} - {"python", "sh", "console", "json"}
    assert to_run(*others) == []
    listed = {*CANNOT_RUN, *RUN_ELSEWHERE, *NEED_A_MODEL, *NEED_REAL_TENSORS}
    assert listed | {name for name, *_ in SHELL_CASES} <= EXAMPLES.keys()
    for test in RUN_ELSEWHERE.values():
        assert re.search("write_examples|docs/", (REPO / "tests" / test).read_text()), test


@pytest.mark.parametrize("name", ON_CPU)
def test_python_on_the_cpu(name, shared_cache, caplog):
    run_python(name)
    assert not caplog.records


@pytest.mark.parametrize("name", [name for name in ON_GPU if name not in NEED_REAL_TENSORS])
def test_python_on_fake_tensors(name):
    """With no GPU, this still puts each call through the op's checks."""
    with FakeTensorMode():
        tensors = tensors_in(run_python(name))
    assert tensors and all(x.is_cuda for x in tensors)


@pytest.mark.gpu(since=89)
@pytest.mark.parametrize("name", ON_GPU)
def test_python_on_a_gpu(name, shared_cache, jitkern_cache, tmp_path, monkeypatch):
    # A real import would leave its declarations behind for other tests.
    declared = runpy.run_path(str(write_examples(tmp_path) / "my_kernels.py"))
    monkeypatch.setitem(sys.modules, "my_kernels", SimpleNamespace(**declared))
    tensors = tensors_in(run_python(name))
    results = tensors + [x.grad for x in tensors if x.is_leaf and x.requires_grad]
    assert results and not any(x.isnan().any() for x in results)
    assert jitkern_cache.fallbacks == 0


@SLOW
@pytest.mark.parametrize("name", NEED_A_MODEL)
def test_python_on_a_small_wan(name, shared_cache, monkeypatch):
    """With random weights, and with the kernels in Triton's interpreter."""
    diffusers = pytest.importorskip("diffusers")
    from jitkern.integrations.diffusers import enable_sparse_attention
    from tests.support import ltx2_fixtures, video_models

    model, inputs, *_ = video_models.wan(ltx2_fixtures.pass_for_an_h100(monkeypatch))
    latents, prompt_embeds = inputs["hidden_states"], inputs["encoder_hidden_states"]
    scheduler, flows = diffusers.FlowMatchEulerDiscreteScheduler(), []
    scheduler.set_timesteps(3)
    model.register_forward_hook(lambda model, args, output: flows.append(output.sample))
    given = {"model": model, "scheduler": scheduler, "latents": latents}
    given |= {"prompt_embeds": prompt_embeds}
    loop = NEED_A_MODEL[-1]

    def pipeline(prompt):
        return SimpleNamespace(frames=run_python(loop, **given)["flow"])

    def attentions():
        return [(one, one._attention_backend) for one in model.attn_processors.values()]

    pipeline.transformer, pipeline.components, stock = model, {"transformer": model}, attentions()
    if name == loop:
        enable_sparse_attention(model, sparsity=0.5, dense_steps=2)
    with torch.no_grad():
        scope = run_python(name, **given, pipeline=pipeline, prompt="A cat")
        if "patch" in scope and "video" not in scope:
            pipeline("A cat")
    assert attentions() != stock
    assert len(flows) == 3 and all(flow.isfinite().all() for flow in flows)


@pytest.mark.parametrize(("name", "program"), list(shell_cases()))
def test_shell(name, program, tmp_path, request):
    """With the stand-in driver, unless the case is marked for a GPU."""
    language, script = EXAMPLES[name]
    expected = []
    if language == "console":
        expected = re.findall(r"^(?!\$ ).+", script, re.MULTILINE)
        script = "\n".join(re.findall(r"^\$ (.*)", script, re.MULTILINE))
    if "JITKERN_RECORD" in script and "jitkern " not in script:  # the page links to the rest
        script += EXAMPLES[FOUR_STEPS].text.partition("\n")[2]
    for real, local in LOCAL_STAND_INS.items():
        script = script.replace(real, local)
    assert not re.search(r"://|[ =]/", script), "it must stay inside the test's folder"

    (write_examples(tmp_path) / "serve.py").write_text(SERVE.format(program))
    env = {"JITKERN_CACHE_DIR": tmp_path / "cache", "TRITON_CACHE_DIR": tmp_path / "triton"}
    env |= {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "torch", "TORCHINDUCTOR_COMPILE_THREADS": 1}
    if not request.node.get_closest_marker("gpu") and program != GRAPH:
        env |= request.getfixturevalue("gpu_machine")
    output = finish(start("-c", SHELL + script, program="bash", cwd=tmp_path, **env)).stdout
    for line in expected:
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert re.search(f"^{pattern}$", output, re.MULTILINE), output


@pytest.mark.parametrize("name", to_run("json"))
def test_a_manifest_warms(name, shared_cache, tmp_path):
    (manifest := tmp_path / "kernels.json").write_text(EXAMPLES[name].text)
    result = jitkern.warm("sm_90", manifest=manifest)
    assert result and result.compiled + result.cached == 1, result
    assert json.loads(manifest.read_text())["jitkern_manifest"] == FORMAT


def test_the_entry_point_is_in_the_group_that_warm_reads():
    project = tomllib.loads(EXAMPLES["kernels#declare-and-launch-it:toml"].text)["project"]
    assert list(project["entry-points"]) == [ENTRY_POINT_GROUP]


@pytest.mark.parametrize("name", [n for n in CANNOT_RUN if EXAMPLES[n].language == "python"])
def test_python_that_cannot_run_calls_real_functions_with_their_arguments(name):
    pytest.importorskip("diffusers")
    nodes, imported = list(ast.walk(ast.parse(EXAMPLES[name].text))), {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            imported |= {x.name: getattr(import_module(node.module), x.name) for x in node.names}
    calls = [x for x in nodes if isinstance(x, ast.Call) and ast.unparse(x.func) in imported]
    assert calls
    for call in calls:
        keywords = {keyword.arg: None for keyword in call.keywords}
        inspect.signature(imported[call.func.id]).bind(*call.args, **keywords)


@pytest.mark.parametrize("page", USER_PAGES, ids=lambda page: page.stem)
def test_commands_flags_variables_and_files_exist(page):
    """In the prose as well as in the examples."""
    text, commands = page.read_text(), typer.main.get_command(app).commands
    assert set(re.findall(r"JITKERN_[A-Z_]+", text)) <= {
        *(*VARIABLES.values(), ADOPT, BACKENDS, PROVIDE),
        *("JITKERN_THREADS", "JITKERN_SHARED_BYTES"),  # which C++ sources can read
    }
    assert set(re.findall(r"`jitkern\.(?!pth|ops|integrations)(\w+)", text)) <= {*jitkern.__all__}
    for path in re.findall(r"\b(?:tools|tests)/[\w/.-]*\w", text):
        assert (REPO / path).exists(), path
    for command, rest in re.findall(
        r"(?:^|`|\$ |RUN )jitkern (\w+)([^`#\n]*)", code_in(text), re.M
    ):
        flags = {flag for x in commands[command].params for flag in (*x.opts, *x.secondary_opts)}
        assert set(re.findall(r"--[\w-]+", rest)) <= flags, (command, rest)


def code_in(text):
    inline = re.findall(r"`([^`]+)`", FENCE.sub("", text))
    blocks = [block for language, block in FENCE.findall(text) if language != "text"]
    return "\n".join([*(" ".join(one.split()) for one in inline), *blocks])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", page.read_text())):
        file, _, section = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if section:
            headings = re.findall(r"^#+ (.*)", FENCE.sub("", target.read_text()), re.MULTILINE)
            assert section in map(anchor, headings), link


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert linked == {page.name for page in PAGES[1:]}
