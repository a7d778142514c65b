"""vLLM's saved traces and model information, on a stand-in for the few functions that are wrapped.

tools/proofs/compile_paths.py does the same with the real engines, which take too long to import.
"""

import gc
import json
import shutil

from jitkern._adopt._shared.patching import Patches
from jitkern._adopt.engines.collector import defer_full_collections
from tests.support.differential_inductor import Workers
from tests.support.processes import REPO, cli
from tests.support.project import write

START = """
import os, sys, jitkern
from jitkern._adopt.engines.adoption import adopt
sys.path[:0] = [os.environ["APP"], {site!r}]
adopt(None)
import model, vllm
result = vllm.start(model.Model, int(os.environ.get("TOKENS", 2048)))
"""
MODEL = """
import torch
from constants import SCALE

class Model(torch.nn.Module):
    def forward(self, x):
        return x * SCALE
"""


def test_a_trace_travels_and_never_outlives_an_edit_or_hides_a_graph(tmp_path):
    program = START.format(site=str(REPO / "tests/support/engine"))
    app = tmp_path / "app"
    write(app, {"model.py": MODEL, "constants.py": "SCALE = 2"})
    moved = shutil.copytree(app, tmp_path / "moved")
    with Workers(tmp_path) as workers:

        def serve(**env):
            return workers.serve(program, APP=moved, HOME=moved, VLLM_API_KEY="other", **env)

        traced = {"output": 2, "traced": True, "inspected": True}
        assert workers.record(program, APP=app, VLLM_API_KEY="s3cret") == traced
        stored = [workers.manifest, *tmp_path.rglob("*.jkc")]
        assert not any(b"s3cret" in file.read_bytes() for file in stored)
        assert not workers.record(program, APP=app)["traced"]
        workers.manifest = tmp_path / "again.json"
        assert workers.record(program, APP=app)["traced"]
        rows = json.loads(workers.manifest.read_text())["engines"]
        assert sorted(row["op"] for row in rows) == ["vllm_model_info", "vllm_trace"]
        workers.warm()
        assert serve()["result"] == {"output": 2, "traced": False, "inspected": False}

        cli("push", tmp_path / "tier", "--cache-dir", workers.cache)
        shared = {"APP": moved, "JITKERN_REMOTE": tmp_path / "tier"}
        assert workers.run(program, **shared)["result"] == traced
        assert not workers.run(program, JITKERN_TRUST=workers.manifest, **shared)["result"][
            "traced"
        ]

        assert "max_num_batched_tokens (4096 wanted, 2048 cached)" in serve(TOKENS=4096)["miss"]
        write(moved, {"constants.py": "SCALE = 30"})
        assert serve()["result"] == {"output": 30, "traced": True, "inspected": False}


def test_full_collections_wait_only_for_the_first():
    before = gc.get_threshold(), list(gc.callbacks)
    with Patches() as patches:
        defer_full_collections(patches)
        gc.collect(1)
        assert gc.get_threshold()[2] > before[0][2]
        gc.collect()
        assert (gc.get_threshold(), gc.callbacks) == before
        defer_full_collections(patches)
    assert (gc.get_threshold(), gc.callbacks) == before
