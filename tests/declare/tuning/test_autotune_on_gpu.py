import json
import runpy

import pytest
import torch

import jitkern
from jitkern import ops
from jitkern._model.entry import decode
from tests.support import block_sparse, neighborhood
from tests.support.manual import write_examples
from tests.support.processes import cli_json
from tests.support.project import entries
from tests.support.tuning import FLAWS, arrays, autotuned, block, declare

pytestmark = pytest.mark.gpu


def outcome(cache):
    [path] = [path for path in entries(cache.path) if "choice" in path.name]
    return decode(path.read_bytes()).metadata


def test_the_fastest_sound_triton_candidate_wins(jitkern_cache):
    kernel = declare(candidates=[*({"BLOCK": 1024, "FLAW": f} for f in FLAWS), {"BLOCK": 1024}])
    x, out = arrays(2**24 + 77, "cuda")
    x[77] = x[-1] = 1
    original = x.clone()
    out.copy_(3 * x)
    jitkern.configure(tune=True)
    assert autotuned(kernel)(kernel.variant(), x, out).config == {"BLOCK": 1024}
    assert torch.equal(x, original) and torch.equal(out, 3 * x)
    assert [config["FLAW"] for config, _ in outcome(jitkern_cache)["rejected"]] == FLAWS


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_cuda_in_place_on_a_stream_of_its_own(jitkern_cache, library):
    kernel = declare(
        "../kernels/tunable.cu",
        constants={},
        options=lambda values: {"threads": values["BLOCK"]},
        candidates=[{"BLOCK": 512, "shared_bytes": 1 << 20}, {"BLOCK": 256, "threads": (256, 1)}],
    )
    xp = pytest.importorskip(library)
    jitkern.configure(tune=True)
    with torch.cuda.stream(torch.cuda.Stream()) if xp is torch else xp.cuda.Stream(True, True):
        whole = xp.ones(2**24, dtype=xp.float32, **{"device": "cuda"} if xp is torch else {})
        assert block(autotuned(kernel)(kernel.variant(), whole[3:], whole[3:])) == 256
        assert bool((whole[:3] == 1).all()) and bool((whole[3:] == 3).all())
    [[_, reason]] = outcome(jitkern_cache)["rejected"]
    assert "bytes of shared memory" in reason


def test_a_capture_takes_the_default_and_a_later_call_tunes():
    kernel, (x, out) = declare(), arrays(2**24, "cuda")
    triple, graph = autotuned(kernel), torch.cuda.CUDAGraph()
    jitkern.configure(tune=True)
    with torch.cuda.graph(graph):
        assert triple(kernel.variant(), x, out) is kernel.variant()
    graph.replay()
    assert torch.equal(out, 3 * x) and block(triple(kernel.variant(), x, out)) == 128


def test_a_built_in_op_tunes_in_a_call_and_leaves_the_seed_alone(jitkern_cache):
    problem = block_sparse.make("cuda", [64, 17, 64], heads=2, dim=64)
    jitkern.configure(portable=True)
    block_sparse.check(*problem)
    state = torch.cuda.get_rng_state()
    jitkern.configure(tune=True)
    block_sparse.check(*problem)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert len(outcome(jitkern_cache)["timings"]) > 4 and not outcome(jitkern_cache)["rejected"]


def test_record_tune_warm_and_serve_a_built_in_op(jitkern_cache, tmp_path):
    q, k, v = neighborhood.inputs(1, (40, 50), 2, 64, torch.float16, "cuda")
    jitkern.configure(portable=True, record=(manifest := tmp_path / "kernels.json"))
    ops.na2d(q, k, v, 9)
    [row] = cli_json("tune", "--manifest", manifest, JITKERN_RECORD=manifest)
    assert (row["status"], row["key"]) == ("tuned", "window 1x9x9 stride 1x1x1 tokens 1024 heads 1")
    assert not row["rejected"]

    # Whichever won, serve the slowest, so that the choice is not the default.
    document = json.loads(manifest.read_text())
    document["tuned"][0]["config"] = config = max(row["timings"][1:], key=lambda pair: pair[1])[0]
    manifest.write_text(json.dumps(document))
    jitkern.configure(portable=None, record=None, cache_dir=tmp_path / "image")
    assert jitkern.warm("native", manifest=manifest)
    jitkern_cache.clear_memory()
    jitkern.configure(portable=True, strict=True)
    neighborhood.assert_accurate(ops.na2d(q, k, v, 9), neighborhood.reference(q, k, v, 9)[0])
    chosen = jitkern._base.settings.until_configured.values()
    assert next(x for x in chosen if isinstance(x, jitkern.Variant)).config == config


def test_the_manuals_example(jitkern_cache, tmp_path):
    module = write_examples(tmp_path) / "my_tuned_kernels.py"
    rows = cli_json("tune", "--module", module, "--op", "tuned_scale", "--dtype", "bf16")
    assert [(row["key"], row["status"], row["rejected"]) for row in rows] == [
        ("16", "tuned", []),
        ("24", "tuned", []),
    ]
    jitkern.configure(strict=True)
    x = torch.randn(10**7, dtype=torch.bfloat16, device="cuda")
    assert torch.equal(runpy.run_path(str(module))["scale"](x, 2.5), x * 2.5)
