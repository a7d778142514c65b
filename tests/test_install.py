"""The package as users get it, run from outside the checkout."""

import json
import shutil
import site
import subprocess
import sys
import venv

import pytest

from tests.support.processes import REPO, cli_json, environment

PACKAGE_FILES = [
    "jitkern",
    "kernels_src",
    "jitkern.pth",
    "pyproject.toml",
    "README.md",
    ".gitignore",
]


def run(*command, cwd):
    env = {name: value for name, value in environment().items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_checkout(folder):
    pytest.importorskip("hatchling")
    folder.mkdir(parents=True)
    for name in PACKAGE_FILES:
        (shutil.copytree if (REPO / name).is_dir() else shutil.copy)(REPO / name, folder / name)
    return folder


def from_wheel(checkout):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)  # by way of the sdist
    return next(checkout.glob("dist/*.whl"))


def from_git(checkout):
    git = ["git", "-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *words, cwd=checkout)
    return f"git+{checkout.as_uri()}"


def install(requirement, folder):
    """A new environment that has jitkern of its own, and borrows the dependencies from ours."""
    venv.create(folder)
    python = folder / "bin/python"
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *flags, requirement, cwd=folder)
    return folder / "bin/jitkern"


def test_an_install_adopts_in_every_process_only_when_asked(tmp_path, monkeypatch):
    install(from_wheel(copy_checkout(tmp_path / "checkout")), tmp_path / "env")
    code = """
import sys
print("jitkern" in sys.modules, "triton" in sys.modules)
import triton
print(isinstance(vars(triton.JITFunction).get("compile"), property))
"""
    worker = tmp_path / "env/bin/python", "-c", code
    assert run(*worker, cwd=tmp_path).split() == ["False", "False", "False"]
    monkeypatch.setenv("JITKERN_ADOPT", "triton")
    assert run(*worker, cwd=tmp_path).split() == ["True", "False", "True"]


@pytest.mark.parametrize(
    ("package", "op"),
    [
        (from_wheel, "ltx2_swiglu"),
        *(pytest.param(one, None, marks=pytest.mark.exhaustive) for one in (from_wheel, from_git)),
    ],
)
def test_an_install_warms_its_kernels_for_the_checkout_too(shared_cache, tmp_path, package, op):
    checkout = copy_checkout(tmp_path / "checkout")
    command = install(package(checkout), tmp_path / "env")
    shutil.rmtree(checkout)
    listed = json.loads(run(command, "ops", "--json", cwd=tmp_path))
    assert all(row["source"].startswith(str(tmp_path / "env")) for row in listed)
    warm = [command, "warm", "--arch", "sm_90", "--json"]
    # Other tests may have filled the shared cache, so see that this install drives both compilers.
    cold = run(*warm, "--op", "ltx2_swiglu", "--cache-dir", tmp_path / "cold", cwd=tmp_path)
    assert json.loads(cold)["compiled"] == 2
    only, listed = ["--op", op] * bool(op), [row for row in listed if op in (None, row["op"])]
    listed = [row for row in listed if "sm_90" in row["archs"] or row["archs"].endswith("+")]
    counts = json.loads(run(*warm, *only, cwd=tmp_path))
    assert counts["compiled"] + counts["cached"] == sum(len(row["variants"]) for row in listed)
    assert cli_json("warm", "--arch", "sm_90", "--check", *only)["missing"] == 0
