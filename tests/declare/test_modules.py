"""One loader runs the modules that `--module` and manifests name."""

import pytest

from tests.support.processes import cli, cli_json, python
from tests.support.project import write

DECLARATION = """
import jitkern
K = jitkern.Kernel("norm", entry="k", source="k.cu", args={"x": "*f32"}, options={"threads": 1})
"""
CHECK = ["warm", "--arch", 90, "--check"]


def package(name, value=1):
    source = f"__global__ void k(float* x) {{ *x = {value}; }}"
    return {f"{name}/__init__.py": DECLARATION, f"{name}/k.cu": source}


def test_two_modules_with_one_op_and_one_file_name_are_both_built(tmp_path):
    write(tmp_path, package("a", 1) | package("b", 2))
    use = "import a, b; a.K.variant().compile(90); b.K.variant().compile(90)"
    python(use, cwd=tmp_path, JITKERN_RECORD="kernels.json", JITKERN_CACHE_DIR="developer")
    warm = ["warm", "--arch", 90, "--manifest", tmp_path / "kernels.json"]
    assert cli_json(*warm)["compiled"] == 2
    python(use, cwd=tmp_path, JITKERN_STRICT=1)
    write(tmp_path, {"b/__init__.py": "1 / 0"})
    assert "cannot import b (ZeroDivisionError" in cli(*warm, "--check", status=1).stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{DECLARATION}\nraise SystemExit(0)", "exits as it is imported"),
        ("import jitkern", "declares no kernel"),
        ("import absent", "ModuleNotFoundError"),
    ],
)
@pytest.mark.parametrize("module", ["app", "app.py"])
def test_a_module_that_gives_no_kernels_is_an_error(tmp_path, module, text, message):
    write(tmp_path, {"app.py": text})
    assert message in cli(*CHECK, "--module", module, status=2, cwd=tmp_path).stderr


@pytest.mark.parametrize("name", ["kernels", "select"])
def test_the_workers_module_comes_before_an_installed_or_imported_one(tmp_path, name):
    write(tmp_path, package(f"app/{name}") | {"site/kernels/__init__.py": ""})
    place = {"cwd": tmp_path / "app", "PYTHONPATH": tmp_path / "site", "PYTHONSAFEPATH": 1}
    assert "norm" in [row["op"] for row in cli_json("ops", "--module", name, **place)]


def test_a_module_whose_kernels_were_loaded_before_is_no_error(tmp_path):
    write(tmp_path, package("a") | {"app.py": "import a"})
    cli("ops", "--module", "a", "--module", "app", "--module", "a", cwd=tmp_path)


def test_pruning_one_project_spares_another_with_the_same_names(tmp_path):
    write(tmp_path, package("a", 1) | package("b", 2) | package("c", 3))
    cli("warm", "--arch", 90, "--op", "norm", "--module", "c", "--cache-dir", "far", cwd=tmp_path)
    cli("export", "c.tar", "--cache-dir", "far", cwd=tmp_path)
    cli("import", "c.tar", cwd=tmp_path)
    python("import a, b; a.K.variant().compile(90); b.K.variant().compile(90)", cwd=tmp_path)
    write(tmp_path, package("a", 4))
    assert cli_json("prune", "--stale", "--module", "a", cwd=tmp_path)["removed"] == 1
    use = "import b, c; b.K.variant().compile(90); c.K.variant().compile(90)"
    python(use, cwd=tmp_path, JITKERN_STRICT=1)
