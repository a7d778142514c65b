"""Runs a toy model through vLLM's or SGLang's own compile path, with jitkern and without.

It records, warms, and serves from another home and another copy of the model, with no compiler.
Then it changes a setting, edits the model, and records again. It needs the engine's Python and no
GPU. With a GPU, SGLang's kernels run too, with its crash on a late load turned on.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernel_files import OFFLINE

TOY = Path(__file__).with_name("toy_engine")
JITKERN = sys.executable, "-m", "jitkern"
NO_COMPILER = {"PATH": "", "CC": "/absent", "CXX": "/absent"}
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class Trial:
    def __init__(self, engine, folder):
        self.engine, self.folder, self.passed = engine, folder, True
        self.manifest, self.layer = folder / "kernels.json", folder / "layer"

    def run(self, home, *before, scale=2.0, **variables):
        """The toy's report, or its error. Each home has its own copy of the model."""
        app = shutil.copytree(TOY, self.folder / home / "app", dirs_exist_ok=True)
        (app / "constants.py").write_text(f"SCALE = {scale}\n")
        variables |= {"HOME": app.parent, "TMPDIR": app.parent, "OMP_NUM_THREADS": 1}
        result = subprocess.run(
            [*map(str, before), sys.executable, app / f"in_{self.engine}.py"],
            env=os.environ | OFFLINE | LOOPBACK | {name: str(x) for name, x in variables.items()},
            capture_output=True,
            text=True,
        )
        reports = [line for line in result.stdout.splitlines() if line.startswith('{"outputs"')]
        return (json.loads(reports[0]) if reports else {}) | {"log": result.stderr}

    def record(self, manifest, **variables):
        return self.run("recorder", JITKERN_ADOPT="all", JITKERN_RECORD=manifest, **variables)

    def serve(self, home, **variables):
        server = *JITKERN, "serve", "--manifest", self.manifest
        return self.run(
            home, *server, JITKERN_ADOPT="all", JITKERN_CACHE_LAYERS=self.layer, **variables
        )

    def expect(self, claim, holds, report):
        print(f"{'ok' if holds else 'FAILED':8}{self.engine}: {claim}", flush=True)
        if not holds:
            self.passed = False
            print({**report, "outputs": "..."} | {"log": ""}, report["log"][-4000:], flush=True)


def is_like(report, stock):
    return report.get("outputs") == stock.get("outputs", "none")


def ops_in(manifest):
    sections = json.loads(manifest.read_text()).items()
    return sorted(
        row["op"] for name, rows in sections if name in ("engines", "inductor") for row in rows
    )


def prove(trial, arch, pool):
    is_vllm = trial.engine == "vllm"
    stock = pool.submit(trial.run, "stock", INSPECT=1)
    edited = pool.submit(trial.run, "stock-edited", scale=3.0)
    recorded = trial.record(trial.manifest, INSPECT=1, BATCHES="1 16")
    trial.expect("it records", "outputs" in recorded, recorded)
    warm = (
        *JITKERN,
        "warm",
        "--arch",
        arch,
        "--manifest",
        trial.manifest,
        "--cache-dir",
        trial.layer,
    )
    subprocess.run(warm, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})

    strict = {"JITKERN_STRICT": 1, **NO_COMPILER}
    watched = {"SGLANG_CRASH_ON_TRITON_LOAD_AFTER_READY": 1, "INSPECT": 1, **NO_COMPILER}
    served = pool.submit(trial.serve, "worker", **watched)
    changed = pool.submit(trial.serve, "edited", scale=3.0)
    again = pool.submit(
        trial.record, second := trial.folder / "again.json", INSPECT=1, BATCHES="1 16"
    )
    other = is_vllm and pool.submit(trial.serve, "other", TOKENS=4096, **strict)

    report, alone = served.result(), stock.result()
    trial.expect("a worker gives the engine's own outputs", is_like(report, alone), report)
    trial.expect("it misses nothing", report.get("misses") == 0, report)
    report = changed.result()
    trial.expect(
        "an edit to an imported constant takes effect", is_like(report, edited.result()), report
    )
    report = again.result()
    is_whole = second.exists() and ops_in(second) == ops_in(trial.manifest)
    trial.expect("a recording over the engine's own folders has every graph", is_whole, report)
    if is_vllm:
        report = served.result()
        trial.expect(
            "a worker traces neither the model nor a layer", report.get("traces") == 0, report
        )
        trial.expect("it has the model's information", report.get("info") == alone["info"], report)
        report, named = other.result(), "max_num_batched_tokens (4096 wanted, 2048 cached)"
        trial.expect(
            "a miss names the setting", named in report["log"].rpartition("CacheMiss")[2], report
        )
    return trial.passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("--arch", default="sm_90", help="That of the GPU, if there is one.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(os.cpu_count()) as threads:
        sys.exit(not prove(Trial(options.engine, Path(name)), options.arch, threads))
