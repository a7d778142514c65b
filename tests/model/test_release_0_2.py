"""`release_0_2/` holds what release 0.2.0 stored for its `serve.py`. Never regenerate it."""

import shutil
from importlib.metadata import version
from pathlib import Path

import pytest

import jitkern
from jitkern._compilers.toolchain import installed_version
from jitkern._manifest.format import read_manifest
from jitkern._model.entry import decode
from jitkern._storage.store import Store
from tests.support.processes import cli_json, finish, start
from tests.support.project import entries
from tests.support.stock import contents

RELEASED = Path(__file__).with_name("release_0_2")
SAME_COMPILERS = version("triton"), installed_version("nvrtc")


@pytest.fixture
def app(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "app")


def serve(app, *arguments, status=0, **env):
    strict = {"JITKERN_STRICT": 1, "JITKERN_CACHE_LAYERS": app / "cache"}
    return finish(start("serve.py", *arguments, cwd=app, **strict | env), status)


def warm(app, op, **options):
    return jitkern.warm(
        90, manifest=app / "kernels.json", op=op, cache_dir=app / "cache", **options
    )


def test_everything_opens_whole(app, jitkern_cache):
    assert cli_json("import", app / "kernels.tar")["imported"] == 12
    assert contents(jitkern_cache.path) == contents(app / "cache")
    for path in entries(app):
        assert decode(path.read_bytes()).encode() == path.read_bytes()
    manifest, store = read_manifest(app / "kernels.json"), Store(app / "cache")
    assert manifest.encode() == (app / "kernels.json").read_bytes().replace(b": 2,", b": 3,", 1)
    for row in manifest.rows["inductor"]:
        assert list(store.trusted(row["id"])) == [row["sha256"]]
    assert warm(app, ["autograd_graph", "inductor_graph"]).cached == 2


@pytest.mark.parametrize(
    ("request_", "op", "env", "output"),
    [
        ("declared", "triple", {"TRITON_INTERPRET": 1}, "64"),
        ("adopted", "fill", {"JITKERN_ADOPT": "triton"}, "32"),
        ("cupy", "put", {"JITKERN_ADOPT": "cupy"}, "ELF"),
    ],
)
def test_kernels_and_choices_still_serve(app, gpu_machine, request_, op, env, output):
    pytest.importorskip("cupy")
    # An adopted kernel has always needed its own compiler's entry, which the manifest builds.
    if SAME_COMPILERS != ("3.9.0", "13.5.79_14.2.0_13.5.76"):
        manifest = app / "kernels.json"
        manifest.write_text(manifest.read_text().replace("14.2.0", version("cupy-cuda13x")))
        warm(app, op)
    assert output in serve(app, request_, **gpu_machine, **env).stdout


def test_a_binary_that_an_arch_flag_spoilt_is_built_again(app):
    pytest.importorskip("cupy")
    log = serve(app, "cupy", "-arch=sm_80", status=1, JITKERN_ADOPT="cupy").stderr
    assert "CacheMiss" in log and not warm(app, "put", check=True)


def test_a_graph_is_a_miss_that_says_to_record_again_and_fails_the_check(app):
    log = serve(app, "graph", status=1, JITKERN_ADOPT="inductor", CUDA_VISIBLE_DEVICES="").stderr
    problems = warm(app, "inductor_graph", check=True).problems
    for text in log, " ".join(problems):
        assert "by jitkern 0.2.0" in text and "Record again" in text
