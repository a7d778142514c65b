"""Record, warm and serve other people's Triton kernels, and compare the outputs bit for bit.

    python tools/prove_adoption.py [example] [liger] [fastvideo]

It needs a GPU; `liger` needs liger-kernel, and `fastvideo` fastvideo-kernel. Each workload goes
through four processes of its own, each with an empty Triton cache:

    record   with JITKERN_RECORD
    warm     from the manifest alone, into an empty cache, with the GPU hidden
    alone    without jitkern, and held to the recorded autotuning choice, for reference
    serve    in strict mode, with no C compiler
"""

import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

REPO = Path(__file__).resolve().parents[1]
STEP_SECONDS = 300


def random(*shape, dtype=None):
    import torch

    return torch.randn(shape).to(device="cuda", dtype=dtype or torch.bfloat16)


# A workload returns its autotuners, a function that computes its outputs, and one call to time.


def example():
    import torch
    import triton
    import triton.language as tl

    @triton.autotune([triton.Config({"BLOCK": block}) for block in (256, 1024)], key=["n"])
    @triton.jit
    def shift_and_scale(x, out, n, shift, factor, negate, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        values = (tl.load(x + offsets, mask=offsets < n) + shift) * factor
        tl.store(out + offsets, tl.where(negate, -values, values), mask=offsets < n)

    x = random(5001, dtype=torch.float32)

    def call(source=x):
        out = torch.empty_like(x)
        shift_and_scale[lambda meta: (triton.cdiv(5001, meta["BLOCK"]),)](
            source, out, 5001, 3, 0.5, True
        )
        return out

    def outputs():
        results = [call()]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results.append(call())
        graph.replay()
        pinned = x.cpu().pin_memory()
        results.append(call(pinned))
        torch.cuda.synchronize()
        for result in results:
            torch.testing.assert_close(result, (x + 3) * -0.5, rtol=0, atol=0)
        return results

    return [shift_and_scale], outputs, call


def liger():
    import torch
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.ops.rope import LigerRopeFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    x, weight, gate, up = random(2, 96, 4096), random(4096), random(96, 1408), random(96, 1408)
    q, k = random(2, 8, 96, 128), random(2, 2, 96, 128)
    cos, sin = random(1, 96, 128), random(1, 96, 128)

    def both_ways(function, inputs, *rest):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        results = function.apply(*(leaf * 1 for leaf in leaves), *rest)
        results = results if isinstance(results, tuple) else (results,)
        kept = [result.detach().clone() for result in results]
        return [*kept, *torch.autograd.grad(results, leaves, [r.clone() for r in kept])]

    def outputs():
        return [
            *both_ways(LigerRMSNormFunction, (x, weight), 1e-6),
            *both_ways(LigerSiLUMulFunction, (gate, up)),
            *both_ways(LigerRopeFunction, (q, k), cos, sin),
        ]

    return [], outputs, lambda: LigerRMSNormFunction.apply(x, weight, 1e-6)


def fastvideo():
    import torch
    from fastvideo_kernel.triton_kernels import block_sparse_attn_triton as attention

    heads, blocks, kept = 4, 16, 6
    q, k, v = (random(1, heads, 64 * blocks, 64) for _ in range(3))
    integers = {"device": "cuda", "dtype": torch.int32}
    chosen = torch.rand(1, heads, blocks, blocks).argsort()[..., :kept].contiguous().to(**integers)
    counts = torch.full((1, heads, blocks), kept, **integers)
    sizes = torch.full((blocks,), 64, **integers)

    def call():
        return attention.triton_block_sparse_attn_forward(q, k, v, chosen, counts, sizes)

    return [attention._attn_fwd_sparse], call, call


WORKLOADS = {workload.__name__: workload for workload in (example, liger, fastvideo)}


def work(name, step, manifest):
    """What a worker's process does. It prints its findings as JSON."""
    import torch

    import jitkern

    if step != "alone":
        jitkern.adopt_triton()
    torch.manual_seed(0)
    tuners, outputs, call = WORKLOADS[name]()
    if step == "alone":
        choices = [row["config"] for row in json.loads(manifest.read_text()).get("autotuned", [])]
        for tuner in tuners:
            tuner.configs = [config for config in tuner.configs if config.all_kwargs() in choices]
    torch.cuda.synchronize()
    start = time.perf_counter()
    results = outputs()
    torch.cuda.synchronize()
    first_seconds = time.perf_counter() - start
    data = [r.detach().cpu().contiguous().flatten().view(torch.uint8).numpy() for r in results]
    batches = []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(100):
            call()
        batches.append((time.perf_counter() - start) / 100)
        torch.cuda.synchronize()
    findings = {
        "outputs": [hashlib.sha256(array.tobytes()).hexdigest()[:16] for array in data],
        "finite": all(bool(result.isfinite().all() and result.any()) for result in results),
        "benchmarked": sum(hasattr(tuner, "bench_time") for tuner in tuners),
        "tuners": len(tuners),
        "first_seconds": round(first_seconds, 3),
        "host_us_a_call": round(statistics.median(batches) * 1e6, 1),
        **{count: jitkern.stats().get(count, 0) for count in ("compiles", "hits", "uncached")},
    }
    print(json.dumps(findings))


class Proof:
    def __init__(self, name, folder):
        self.name, self.folder, self.lines = name, folder, []
        self.manifest = folder / "kernels.json"

    def run(self, step, arguments, **variables):
        environment = {
            **{n: v for n, v in os.environ.items() if not n.startswith("JITKERN_")},
            "PYTHONPATH": os.pathsep.join(filter(None, [str(REPO), os.environ.get("PYTHONPATH")])),
            "JITKERN_CACHE_DIR": self.folder / ("recorded" if step == "record" else "warmed"),
            "TRITON_CACHE_DIR": self.folder / f"triton-{step}",
            "TRITON_INTERPRET": 0,
            **variables,
        }
        start = time.perf_counter()
        result = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env={name: str(value) for name, value in environment.items()},
            capture_output=True,
            text=True,
            timeout=STEP_SECONDS,
        )
        seconds = time.perf_counter() - start
        self.lines.append(f"{step} ({seconds:.1f} s): {result.stdout}{result.stderr}".strip())
        if result.returncode:
            raise RuntimeError(f"{step} exited with status {result.returncode}")
        return json.loads(result.stdout.splitlines()[-1])

    def worker(self, step, **variables):
        return self.run(step, [__file__, "--work", self.name, step, self.manifest], **variables)

    def checks(self):
        recorded = self.worker("record", JITKERN_RECORD=self.manifest)
        with ThreadPoolExecutor() as pool:
            reference = pool.submit(self.worker, "alone")
            words = ["-m", "jitkern", "warm", "--arch", _arch(self.manifest), "--json"]
            warmed = self.run(
                "warm", [*words, "--manifest", self.manifest], CUDA_VISIBLE_DEVICES=""
            )
        served = self.worker("serve", JITKERN_STRICT=1, CC=self.folder / "no-compiler")
        yield "recording benchmarked each autotuner", recorded["benchmarked"] == recorded["tuners"]
        yield "nothing went unrecorded", recorded["uncached"] == served["uncached"] == 0
        yield "serving compiled nothing", served["compiles"] == 0
        yield "serving benchmarked nothing", served["benchmarked"] == 0
        yield "serving used all that was warmed", served["hits"] == warmed["compiled"] > 0
        yield "Triton's cache stayed empty", not any((self.folder / "triton-serve").rglob("*"))
        yield "the outputs are finite and not all zero", served["finite"]
        yield "they equal the recording's", served["outputs"] == recorded["outputs"]
        yield "they equal Triton's alone", served["outputs"] == reference.result()["outputs"]


def _arch(manifest):
    return json.loads(manifest.read_text())["triton"][0]["arch"]


def prove(name):
    with tempfile.TemporaryDirectory() as folder:
        proof, passed = Proof(name, Path(folder)), True
        try:
            for claim, holds in proof.checks():
                proof.lines.append(f"{'ok    ' if holds else 'FAILED'} {claim}")
                passed &= holds
        except Exception:
            proof.lines.append(traceback.format_exc())
            passed = False
    print("\n".join([f"== {name}: {'passed' if passed else 'FAILED'}", *proof.lines]), flush=True)
    return passed


def main(names):
    if unknown := [name for name in names if name not in WORKLOADS]:
        sys.exit(f"unknown workload {unknown[0]}\n\n{__doc__}")
    with ThreadPoolExecutor() as pool:
        sys.exit(0 if all(list(pool.map(prove, names or WORKLOADS))) else 1)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(sys.argv[2], sys.argv[3], Path(sys.argv[4]))
    else:
        main(sys.argv[1:])
