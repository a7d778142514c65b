"""The Dockerfile of docs/deployment.md, for an application with a Triton and a CUDA C++ kernel."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support import image
from tests.support.manual import write_examples
from tests.support.processes import REPO, finish, start
from tests.support.project import write
from tests.support.stock import fingerprint
from tests.test_install import copy_checkout

pytestmark = pytest.mark.xdist_group("deployment")

PAGE = (REPO / "docs/deployment.md").read_text()
DOCKERFILE = "".join(re.findall(r"```dockerfile\n(.*?)```", PAGE, re.DOTALL))
PRELOAD, METRICS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
REQUESTS = """
import my_kernels

my_kernels.SCALE.variant("bf16").load(0)
my_kernels.ADD.variant("bf16", tile=256).load(0)
"""
REPORT = """
import importlib.util, json, os

compilers = [name for name in ("triton", "cupy") if importlib.util.find_spec(name)]
print(json.dumps({"uid": os.getuid(), "compilers": compilers, **jitkern.stats()}))
"""


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as name:  # pytest's own is closed to other users
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture(scope="module")
def driver_folder(folder, gpu_machine):
    copy = shutil.copytree(gpu_machine["LD_LIBRARY_PATH"], folder / "driver")
    for path in [copy, *copy.iterdir()]:
        path.chmod(0o755)
    return copy


@pytest.fixture(scope="module")
def stages(folder):
    context = write_examples(folder / "context")
    traffic = REQUESTS.replace("load(0)", "compile('sm_89')")
    files = {"traffic.py": traffic, "serve.py": PRELOAD + REQUESTS + METRICS + REPORT}
    write(context, {**files, "requirements.txt": ""})
    copy_checkout(context / "vendor/jitkern")
    settings = {"JITKERN_RECORD": "kernels.json", "JITKERN_CACHE_DIR": folder / "developer"}
    finish(start("traffic.py", cwd=context, **settings))
    return image.build(DOCKERFILE, context, folder)


@pytest.fixture
def serving(stages):
    return stages["strict"]


def test_the_server_starts_as_another_user_and_compiles_what_was_not_recorded(
    stages, driver_folder
):
    server = stages["serve"]
    code = "import my_kernels; my_kernels.SCALE.variant('f32').load(0); import serve"
    served = server.run([*server.command[:-1], "-c", code], driver_folder)
    assert served.returncode == 0 and "float32 wanted, bfloat16 cached" in served.stderr, served
    report = json.loads(served.stdout.splitlines()[-1])
    assert [report[name] for name in ("uid", "layer_hits", "compiles")] == [
        os.getuid() or 10001,
        2,
        1,
    ]


def test_another_user_serves_from_read_only_files_with_no_compiler(serving, driver_folder):
    before = fingerprint(serving.root)
    served = serving.run(serving.command, driver_folder)
    assert (served.returncode, served.stderr) == (0, "")
    report = json.loads(served.stdout.splitlines()[-1])
    assert (report["uid"], report["compilers"]) == (os.getuid() or 10001, [])
    assert [report[name] for name in ("layer_hits", "misses", "compiles")] == [2, 0, 0]
    assert fingerprint(serving.root) == before


def test_what_was_not_recorded_is_a_miss_that_names_the_difference(serving, driver_folder):
    code = "import my_kernels; my_kernels.SCALE.variant('f32').load(0)"
    error = serving.run(["python", "-c", code], driver_folder).stderr
    assert "CacheMiss" in error and "float32 wanted, bfloat16 cached" in error


def test_the_check_fails_the_build_on_an_entry_that_the_user_cannot_read(serving):
    check = re.findall("RUN (.* --check)", DOCKERFILE)[-1]
    [entry] = serving.path("/opt/kernels").glob("v1/sm_90/add/*/*.jkc")
    entry.chmod(0)
    try:
        result = serving.run(check.split())
    finally:
        entry.chmod(0o444)
    assert result.returncode == 1 and "missing add" in result.stderr
