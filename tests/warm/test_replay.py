"""A passing check is a promise: record on one arch, warm for another, and serve there strictly."""

import itertools
import json
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.support.processes import REPO, cli, environment

pytest.importorskip("torch")

import jitkern
from jitkern import ops
from jitkern.ops import ltx2
from tests.support import programs

pytestmark = [pytest.mark.xdist_group("replay"), pytest.mark.usefixtures("shared_cache")]

# As release 0.1.0 wrote it for RELEASED_CALLS, on sm_90. Never regenerate or edit it.
RELEASED = Path(__file__).with_name("manifest_1_of_ops.json")
RELEASED_CALLS = [
    (name, "bfloat16", 128)
    for name in (
        *("neighborhood_attention_3d", "fna3d", "block_sparse_attn", "block_sparse_attn_bshd"),
        *("block_sparse_attn_from_indices", "video_sparse_attn", "video_sparse_attn_3d"),
        *("mean_pool_tiles", "map_to_index", "fused_pack_qkv", "fused_scatter_to_padded"),
        "resolve_ltx2_vae_operators",
    )
]
PUBLIC = [*ops.__all__, *ltx2.__all__]
NAMES = [name for name in PUBLIC if hasattr(programs, name)] + ["resolved_fna", "declared"]
FUSION_ARCHS = (90, 100)


@pytest.fixture(scope="module")
def worker(gpu_machine):
    command, pipe = [sys.executable, "-m", "tests.support.programs"], subprocess.PIPE
    options = {"env": environment(**gpu_machine), "cwd": REPO, "text": True}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, **options) as process:

        def run(arch, calls, **settings):
            job = {"arch": arch, "calls": calls, "settings": settings}
            print(json.dumps(job, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield run


@pytest.fixture
def assert_served(worker, _session_cache, tmp_path_factory):
    def check(manifest, arch, calls):
        image, warm = tmp_path_factory.mktemp("image"), partial(jitkern.warm, manifest=manifest)
        # By way of the shared cache, so that each variant is compiled once.
        assert warm(arch)
        jitkern.configure(remote=_session_cache)
        assert warm(arch, cache_dir=image)
        jitkern.configure(remote=None)
        check = "warm", "--manifest", manifest, "--arch", arch, "--check", "--cache-dir", image
        cli(*check, cwd=REPO, JITKERN_STRICT=1)
        served = worker(arch, calls, cache_dir=image, strict=True)
        assert "miss" not in served, served["miss"]
        assert (served["misses"], served["fallbacks"], served["compiles"]) == (0, 0, 0)
        assert not (arch in FUSION_ARCHS and served["declined"])
        may_be_torchs = calls[0][0].startswith(("try_", "resolve", "attention"))
        assert served["launches"] or (arch != 90 and may_be_torchs)

    return check


@pytest.fixture
def assert_travels(worker, assert_served, _session_cache, tmp_path):
    """Records on one arch and serves on another. Gives the manifest."""

    def check(calls, recorded, served):
        manifest = tmp_path / f"{recorded}-{served}.json"
        assert worker(recorded, calls, cache_dir=_session_cache, record=manifest)["fallbacks"] == 0
        assert_served(manifest, served, calls)
        return manifest

    return check


def test_every_op_that_launches_a_kernel_has_a_program():
    plain_torch = (
        "build_",
        "get_",
        "construct_",
        "sliding_",
        "is_",
        "VSA_",
        "LTX2",
        "expl",
        "Expl",
    )
    assert [name for name in PUBLIC if name not in NAMES and not name.startswith(plain_torch)] == []


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * ("fused_" not in name)) for name in NAMES],
)
def test_what_one_arch_recorded_serves_on_any(assert_travels, name):
    rng = random.Random(name)
    dtype = "float16" if name.startswith(("fused_", "merge_")) else "bfloat16"
    calls = [(name, dtype, rng.choice([128, 64]))]
    # tests/builtin compiles these archs' bf16 variants anyway. Other tests here take sm_80.
    portable, other = rng.choice([120, 120, 100]), rng.choice([90, 90, 100, 120])
    for recorded, served in {(90, portable), (portable, 90), (other, portable)}:
        assert_travels(calls, recorded, served)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("recorded", "served"), [(90, 100), (100, 90)])
def test_8_bit_attention_serves_on_another_arch_with_fp8(assert_travels, recorded, served):
    assert_travels([("in_8_bits", "bfloat16", 128)], recorded, served)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("recorded", "served"), [(90, 120), (120, 90)])
def test_training_serves_on_another_arch(assert_travels, recorded, served):
    manifest = assert_travels([("training", "bfloat16", 128)], recorded, served)
    whole, without = (jitkern.warm(served, manifest=manifest, backward=x) for x in (True, False))
    assert 0 < without.cached < whole.cached


@pytest.mark.parametrize("arch", [90, 80])
@pytest.mark.parametrize("names", [*itertools.permutations(["na3d", "na3d_on_an_awkward_grid"])])
def test_one_grids_recording_serves_another(
    worker, assert_served, _session_cache, tmp_path, names, arch
):
    recorded, served = ([(name, "float16", 64)] for name in names)
    worker(arch, recorded, cache_dir=_session_cache, record=tmp_path / "kernels.json")
    assert_served(tmp_path / "kernels.json", arch, served)


@pytest.mark.exhaustive
@pytest.mark.parametrize("recorded", [90, 100])
def test_short_attention_records_what_any_length_mask_and_precision_needs(
    worker, assert_served, _session_cache, tmp_path, recorded
):
    manifest = tmp_path / "kernels.json"
    worker(recorded, [("attention", "bfloat16", 128)], cache_dir=_session_cache, record=manifest)
    assert_served(manifest, 90, [("attention_in_8_bits", "bfloat16", 128)])


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", [90, 120])
def test_the_first_releases_manifest_still_serves_its_program(assert_served, arch):
    # The sparse patch's dense layers have come to call `attention`.
    assert_served(RELEASED, arch, [*RELEASED_CALLS, ("attention", "bfloat16", 128)])


def test_a_row_outlives_its_tile_and_its_file(assert_served, tmp_path):
    document = json.loads(RELEASED.read_text())
    [row] = [row for row in document["declared"] if row["source"] == "block_sparse.cu"]
    row |= {"tile": "96", "source": "retired.cu", "values": {"DIM": 128, "RETIRED": 1}}
    (manifest := tmp_path / "kernels.json").write_text(json.dumps({**document, "declared": [row]}))
    assert_served(manifest, 90, [("video_sparse_attn", "bfloat16", 128)])


def test_a_strict_miss_records_all_that_the_op_would_have_gone_on_to(
    worker, assert_served, tmp_path
):
    calls, manifest = [("video_sparse_attn", "bfloat16", 128)], tmp_path / "kernels.json"
    assert "miss" in worker(90, calls, cache_dir=tmp_path, strict=True, record=manifest)
    assert_served(manifest, 90, calls)
