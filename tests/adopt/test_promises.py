"""A check fails wherever the worker of an adopted library would miss."""

import json
import shutil

import pytest

from tests.support.adoption import Workers
from tests.support.processes import cli
from tests.support.project import write

FILES = {
    "lib/__init__.py": "",
    "lib/values.py": "import triton.language as tl\nVALUE = tl.constexpr(3.0)\nOTHER = 1\n",
    "lib/kernels.py": """
import triton, triton.language as tl
from lib.values import VALUE

CONFIGS = [triton.Config({"BLOCK": block}) for block in (32, 64)]

@triton.autotune(CONFIGS, [], do_bench=lambda *args, **named: [1.0] * 3)
@triton.jit
def put(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), VALUE)
""",
}
CALL = "from lib.kernels import put; driver.expect('Q'); put[(1,)](Tensor())"

pytestmark = pytest.mark.xdist_group("promises")


@pytest.fixture(scope="module")
def workers(gpu_machine, tmp_path_factory):
    workers = Workers(gpu_machine, tmp_path_factory.mktemp("promises"))
    site = write(tmp_path_factory.mktemp("site"), FILES)
    workers.record(CALL, adopt="", JITKERN_ADOPT="triton", PYTHONPATH=site)
    workers.warm(JITKERN_EXACT=1)
    return workers


@pytest.fixture
def check(workers, tmp_path):
    write(tmp_path, FILES)

    def run(status, manifest=workers.manifest, **env):
        places = "--manifest", manifest, "--cache-dir", workers.cache
        env = {"PYTHONPATH": tmp_path, "JITKERN_EXACT": 1, **env}
        return cli("warm", "--arch", 90, "--check", *places, status=status, **env).stderr

    return run


@pytest.mark.parametrize(
    ("file", "old", "new", "status"),
    [
        ("lib/values.py", "3.0", "4.0", 1),
        ("lib/kernels.py", "(32, 64)", "(32, 128)", 1),
        ("lib/values.py", "OTHER = 1", "OTHER = 2  # which no kernel reads", 0),
    ],
)
def test_a_changed_global_or_configuration(check, tmp_path, file, old, new, status):
    write(tmp_path, {file: FILES[file].replace(old, new)})
    assert ("globals or configurations of" in check(status)) == bool(status)


def test_a_kernel_that_has_moved_and_a_library_that_is_absent(check, tmp_path):
    (tmp_path / "lib/kernels.py").rename(tmp_path / "lib/moved.py")
    assert "put has changed" in check(1)
    shutil.rmtree(tmp_path / "lib")
    assert "lib is not installed here, so the check cannot see" in check(0)


def test_a_variable_that_only_the_image_sets_is_named_without_its_value(check):
    log = check(1, PTXAS_OPTIONS="--s3cret")
    assert "this image sets PTXAS_OPTIONS" in log and "s3cret" not in log


def test_a_gpu_model_with_no_choices(check, workers, gpu_machine, tmp_path):
    document = json.loads(workers.manifest.read_text())
    document["autotuned"][0]["gpu"] = "Another"
    (other := tmp_path / "other.json").write_text(json.dumps(document))
    assert "on Another, not on this Stand-in" in check(1, other, **gpu_machine)
    assert "any other model of GPU would miss" in check(0, CUDA_VISIBLE_DEVICES="")


def test_a_strict_worker_that_would_not_adopt(check):
    assert "JITKERN_ADOPT" in check(1, JITKERN_STRICT=1)
    assert "JITKERN_ADOPT" not in check(0, JITKERN_STRICT=1, JITKERN_ADOPT="inductor")
