"""`torch.compile` on the CPU, through the same graphs, artifacts and commands as on a GPU."""

import hashlib
import json
import pickle
import re
import shutil
from pathlib import Path

import pytest

import jitkern
from jitkern._adopt._shared.slots import Slot
from jitkern._adopt.inductor.installation import check_torch_version
from jitkern._adopt.inductor.keys import artifact_key
from jitkern._storage.store import Store
from tests.support.compiled import Deployment, assert_compiled_nothing
from tests.support.processes import cli, cli_json, python

pytestmark = pytest.mark.xdist_group("inductor")

CPU = {"CUDA_VISIBLE_DEVICES": ""}
PROGRAMS = "product", "products_of_any_size", "product_by_rank", "training", "cpu_tensors"


@pytest.fixture(scope="module")
def deployed():
    with Deployment() as deployment:
        deployment.recorded = deployment.record(*PROGRAMS, CXX="g++", **CPU)
        deployment.warm()
        yield deployment


@pytest.fixture
def manifest(deployed, tmp_path):
    """This test's own copy, with the artifacts beside it."""
    shutil.copytree(deployed.folder / "kernels.artifacts", tmp_path / "kernels.artifacts")
    return Path(shutil.copy(deployed.manifest, tmp_path))


def test_another_user_with_no_compiler_gets_the_same_bits(deployed):
    programs = *PROGRAMS, "products_of_new_sizes", "forward_with_gradients"
    served = deployed.serve(*programs, **deployed.as_another_user(), **CPU)
    assert deployed.recorded["work"]["GraphLowering.codegen"] == 6
    assert (served["misses"], served["log"]) == ({}, "")
    assert served["outputs"].items() >= deployed.recorded["outputs"].items()
    assert_compiled_nothing(served)


def test_a_graph_that_was_not_recorded_is_a_miss_that_says_why(deployed):
    reasons = {
        "product_of_another_size": "Size([5, 8]) wanted, shape=torch.Size([4, 8]) cached",
        "product_with_other_settings": "[b2b_gemm_pass] (True wanted, False cached)",
        "product_with_no_key": "cannot be cached: torch gives it no key",
        "product_by_rank": "differs in the graph's code",
        "products_past_a_guard": "It was recorded for other sizes, where",
    }
    served = deployed.serve(*reasons, RANK=1, **CPU)
    for program, reason in reasons.items():
        assert reason in served["misses"][program]
    assert served["work"] == {}


def test_recording_again_compiles_and_adds_nothing(deployed, manifest):
    before = manifest.read_text()
    assert_compiled_nothing(deployed.run(*PROGRAMS, JITKERN_RECORD=manifest, **CPU))
    assert manifest.read_text() == before


@pytest.mark.exhaustive
def test_a_lazy_worker_keeps_what_it_can_and_names_the_rest(deployed, tmp_path):
    manifest, settings = tmp_path / "lazy.json", {"JITKERN_CACHE_DIR": tmp_path / "cache", **CPU}
    first = deployed.run("product", "product_with_no_key", JITKERN_RECORD=manifest, **settings)
    assert [first["stats"][name] for name in ("compiles", "uncached")] == [1, 1]
    assert "torch gives it no key" in jitkern.warm(90, manifest=manifest).problems[0]
    assert_compiled_nothing(deployed.run("product", **settings))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_only_a_recorded_digest_lets_an_artifact_in_from_elsewhere(deployed, tmp_path):
    tier, sprung = Store(tmp_path / "tier"), tmp_path / "sprung"
    trap = pickle.dumps(Trap(sprung))
    cli("push", tier, "--cache-dir", deployed.cache)
    for entry in list(map(tier.read, tier.paths())):  # a sound entry for the same graph
        options = entry.recipe["options"] | {"artifact": hashlib.sha256(trap).hexdigest()}
        tier.publish(entry._replace(recipe=entry.recipe | {"options": options}, cubin=trap))
    cli("export", tmp_path / "all.tar", "--cache-dir", tier)
    cli("import", tmp_path / "all.tar", "--cache-dir", imported := tmp_path / "imported")
    assert {row["runs_on"] for row in cli_json("ls", "--cache-dir", imported)} == {"host"}

    elsewhere = {"JITKERN_CACHE_LAYERS": None, "JITKERN_REMOTE": tier, **CPU}
    refused = deployed.serve("product", JITKERN_CACHE_DIR=imported, **elsewhere)
    assert "nothing here vouches for it" in refused["misses"]["product"]
    trusting = deployed.serve("product", JITKERN_TRUST=deployed.manifest, **elsewhere)
    assert trusting["outputs"]["product"] == deployed.recorded["outputs"]["product"]
    assert trusting["stats"]["remote_hits"] == 2 and not sprung.exists()


@pytest.mark.exhaustive
def test_without_the_adoption_no_artifact_is_read(deployed):
    served = deployed.serve("product", JITKERN_ADOPT="triton", PATH="/usr/bin", CXX=None, **CPU)
    assert served["stats"]["hits"] == 0 and served["work"]["GraphLowering.codegen"] == 1


def test_warming_vouches_for_imported_artifacts_with_no_folder_beside_it(deployed, tmp_path):
    cli("export", tmp_path / "all.tar", "--cache-dir", deployed.cache)
    cli("import", tmp_path / "all.tar")
    choice = {"manifest": shutil.copy(deployed.manifest, tmp_path), "op": "autograd_graph"}
    assert "nothing here vouches for it" in jitkern.warm(90, check=True, **choice).problems[0]
    explained = cli("explain", choice["op"], "--arch", 90, "--manifest", choice["manifest"])
    assert "nothing here vouches for it" in explained.stdout
    assert jitkern.warm(90, **choice).cached == 5
    assert jitkern.warm(90, check=True, **choice)


def test_an_artifact_that_is_absent_or_was_replaced_fails_the_build(manifest):
    store = Store(manifest.with_suffix(".artifacts"))
    absent, replaced, *rest = store.paths()
    absent.unlink()
    store.publish(store.read(replaced)._replace(cubin=b"other bytes, with a sound checksum"))
    result = jitkern.warm(90, manifest=manifest)
    assert (result.compiled, result.failed) == (len(rest), 2)
    for cause in ("it is not there", "it is not the artifact that its key names"):
        assert cause in " ".join(result.problems)


def failures(log):
    return [line for line in log.splitlines() if "Record again" in line]


@pytest.mark.exhaustive
def test_the_check_names_the_settings_that_differ_and_no_harmless_one(deployed):
    harmless = {"TORCHINDUCTOR_COMPILE_THREADS": 3, "CXX": "/absent", "TORCHDYNAMO_VERBOSE": 1}
    shaping = {"TORCHINDUCTOR_MAX_AUTOTUNE": 1, "TORCH_COMPILE_DYNAMIC_SOURCES": "L['a']"}
    log = deployed.warm("--check", status=1, PTXAS_OPTIONS="-O1", **shaping, **harmless).stderr
    [line] = failures(log)
    settings, variables = (
        set(part.split(", ")) for part in re.findall("(?:of|see) (.*?)(?: than|\\))", line)
    )
    assert settings == {"max_autotune", "dynamic_sources", "PTXAS_OPTIONS", "ptx_options"}
    assert variables == {"PTXAS_OPTIONS", *shaping}
    for unseen in ("cannot see its code", "with no GPU, so a worker on an sm_90 GPU would miss"):
        assert unseen in log


@pytest.mark.exhaustive
def test_the_check_names_another_torch_gpu_and_machine(manifest):
    document = json.loads(manifest.read_text())
    first, second, third, fourth, *_ = document["inductor"]
    first["torch"], second["build"], fourth["triton_build"] = "2.11.7", "0" * 16, "0" * 12
    third |= {"gpu": "NVIDIA A100", "arch": "sm_80"}
    for row in document["inductor"]:
        row["needs"] = dict.fromkeys(("cpu", "threads", "ptxas", "libdevice"), "77")
    manifest.write_text(json.dumps(document))
    problems = " ".join(jitkern.warm(90, manifest=manifest, check=True).problems)
    for difference in (
        *("torch 2.11.7, and this is 2.", "files of torch", "files of Triton", "A100, but on no"),
        *("a CPU with 77", "with 77 threads", "another ptxas", "another libdevice"),
    ):
        assert difference in problems


def test_the_manifest_that_was_warmed_last_is_the_one_that_serves(
    deployed, manifest, jitkern_cache
):
    document, store = json.loads(manifest.read_text()), Store(manifest.with_suffix(".artifacts"))
    [row] = document["inductor"] = document["inductor"][:1]
    entry = store.read(store.path(artifact_key(row).recipe(), "1"))
    contents = b"first", b"second", b"first", b"third"
    for content in contents:
        row["sha256"] = hashlib.sha256(content).hexdigest()
        store.publish(entry._replace(recipe=artifact_key(row).recipe(), cubin=content))
        manifest.write_text(json.dumps(document))
        assert jitkern.warm(90, manifest=manifest)
        assert Slot(artifact_key(row | {"sha256": ""}), "inductor", row, {}).content() == content


def test_an_id_cannot_lead_out_of_the_cache(manifest):
    document = json.loads(manifest.read_text())
    document["inductor"][0]["id"] = "../" * 10 + "xx"
    manifest.write_text(json.dumps(document))
    with pytest.raises(ValueError, match='"id" must be 32 hex digits'):
        jitkern.warm(90, manifest=manifest)


@pytest.mark.parametrize("version", ["2.10.0", "2.17.0.dev20270101+cu130", "3.0.0"])
def test_a_torch_that_was_never_tried_is_refused(version):
    with pytest.raises(jitkern.JitkernError, match="cannot vouch for torch"):
        check_torch_version(version)


def test_a_late_call_adopts_and_the_fixtures_undoing_restores_torch():
    code = """
    import os, torch, torch._inductor.compile_fx as module, jitkern
    from jitkern._adopt.inductor.adoption import adopt
    from jitkern._adopt._shared.patching import temporary_adoptions

    before = module.fx_codegen_and_compile
    with temporary_adoptions():
        adopt(None), jitkern.adopt_inductor()
        assert module.fx_codegen_and_compile.__wrapped__ is before
        assert os.environ["JITKERN_ADOPT"] == "inductor,triton" and not torch.cuda.is_initialized()
    assert module.fx_codegen_and_compile is before and "JITKERN_ADOPT" not in os.environ
    """
    python(code)
