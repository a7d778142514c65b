"""Record, warm and serve other people's Triton kernels, and compare the outputs bit for bit.

`liger` needs liger-kernel, and `fastvideo` fastvideo-kernel. In each stage, each workload has a
process of its own, with an empty Triton cache.

    record   on a GPU, with JITKERN_RECORD; all workloads write one manifest
    alone    on a GPU, without jitkern and held to the recorded autotuning choices, for reference
    warm     from the manifest alone, with any GPU hidden
    serve    on a GPU, in strict mode, with no C compiler

The stages may run on different machines. They pass on kernels.json and results.json in --folder,
and the warmed cache in --cache-dir. Warming again checks that the entries have the same bytes.
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

REPO = Path(__file__).resolve().parents[1]
STAGES = ("record", "alone", "warm", "serve")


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
    # liger-kernel imports these if it finds them, which takes longer than all the rest.
    sys.modules.update(peft=None, transformers=None)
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


def work(name, stage, manifest):
    """What a worker's process does. It prints its findings as JSON."""
    import torch

    import jitkern

    if stage != "alone":
        jitkern.adopt_triton()
    torch.manual_seed(0)
    tuners, outputs, call = WORKLOADS[name]()
    if stage == "alone":
        for tuner in tuners:
            rows = json.loads(manifest.read_text())["autotuned"]
            choices = [row["config"] for row in rows if row["op"] == tuner.base_fn.__name__]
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
        "first_seconds": round(first_seconds, 3),
        "host_us_a_call": round(statistics.median(batches) * 1e6, 1),
        **{count: jitkern.stats()[count] for count in ("compiles", "hits", "uncached")},
        "tuners": len(tuners),
        "benchmarked": sum(hasattr(tuner, "bench_time") for tuner in tuners),
        "triton_files": len(list(Path(os.environ["TRITON_CACHE_DIR"]).rglob("*"))),
        "finite": all(bool(result.isfinite().all() and result.any()) for result in results),
        "outputs": [short_hash(array.tobytes()) for array in data],
    }
    print(json.dumps(findings))


def short_hash(data):
    return hashlib.sha256(data).hexdigest()[:16]


class Proof:
    """`results` has the findings of each process by a name such as "serve liger"."""

    def __init__(self, options, scratch):
        self.names, self.timeout, self.scratch = options.workloads, options.timeout, scratch
        self.cache = options.cache_dir or scratch / "warmed"
        folder = options.folder or scratch
        folder.mkdir(parents=True, exist_ok=True)
        self.manifest, self.file = folder / "kernels.json", folder / "results.json"
        self.results = json.loads(self.file.read_text()) if self.file.exists() else {}
        self.passed = True

    def claim(self, text, holds):
        print(f"{'ok    ' if holds else 'FAILED'} {text}", flush=True)
        self.passed &= holds

    def run(self, label, arguments, **variables):
        """The process's last line as JSON, or `None` if it failed."""
        environment = {
            **{n: v for n, v in os.environ.items() if not n.startswith("JITKERN_")},
            "PYTHONPATH": os.pathsep.join(filter(None, [str(REPO), os.environ.get("PYTHONPATH")])),
            "JITKERN_CACHE_DIR": self.cache,
            "TRITON_CACHE_DIR": self.scratch / label.replace(" ", "-"),
            "TRITON_INTERPRET": 0,
            "OMP_NUM_THREADS": 1,  # the processes run side by side
            **variables,
        }
        start = time.perf_counter()
        try:
            done = subprocess.run(
                [sys.executable, *map(str, arguments)],
                env={name: str(value) for name, value in environment.items()},
                capture_output=True,
                timeout=self.timeout,
            )
        except subprocess.TimeoutExpired as late:
            done = subprocess.CompletedProcess([], "late", late.stdout or b"", late.stderr or b"")
        said = (done.stderr[-3000:] + done.stdout).decode(errors="replace").rstrip()
        print(f"{label} ({time.perf_counter() - start:.1f} s): {said}\n", end="", flush=True)
        if done.returncode:
            self.claim(f"{label} ended with status {done.returncode}", False)
            return None
        return json.loads(done.stdout.splitlines()[-1])

    def workers(self, stage, **variables):
        def worker(name):
            arguments = [__file__, "--work", name, stage, self.manifest]
            self.results[f"{stage} {name}"] = self.run(f"{stage} {name}", arguments, **variables)

        with ThreadPoolExecutor() as pool:
            list(pool.map(worker, self.names))

    def record(self):
        self.results = {}
        self.manifest.unlink(missing_ok=True)  # or its autotuning choices would be kept
        cache = self.scratch / "recorded"
        self.workers("record", JITKERN_RECORD=self.manifest, JITKERN_CACHE_DIR=cache)
        self.manifest.with_name(".kernels.json.lock").unlink(missing_ok=True)

    def alone(self):
        self.workers("alone")

    def warm(self):
        arch = json.loads(self.manifest.read_text())["triton"][0]["arch"]
        words = ["-m", "jitkern", "warm", "--arch", arch, "--manifest", self.manifest, "--json"]
        self.run("warm", words, CUDA_VISIBLE_DEVICES="")
        entries = sorted(short_hash(path.read_bytes()) for path in self.cache.rglob("*.jkc"))
        if "entries" in self.results:
            same = entries == self.results["entries"]
            self.claim(f"the {len(entries)} entries have the bytes of the first warming", same)
        self.results.setdefault("entries", entries)

    def serve(self):
        self.workers("serve", JITKERN_STRICT=1, CC=self.scratch / "no-compiler")

    def save(self):
        self.file.write_text(json.dumps(self.results, indent=1))

    def judge(self):
        hits = 0
        for name in self.names:
            recorded, alone, served = (
                self.results.get(f"{stage} {name}") for stage in ("record", "alone", "serve")
            )
            if not (recorded and served):
                self.claim(f"{name}: it was recorded and served", False)
                continue
            hits += served["hits"]
            for text, holds in {
                "recording benchmarked each tuner": recorded["benchmarked"] == recorded["tuners"],
                "nothing went unrecorded": recorded["uncached"] == served["uncached"] == 0,
                "serving compiled nothing": served["compiles"] == served["triton_files"] == 0,
                "serving benchmarked nothing": served["benchmarked"] == 0,
                "the outputs are finite and not all zero": served["finite"],
                "they equal the recording's": served["outputs"] == recorded["outputs"],
                "they equal Triton's alone": served["outputs"] == (alone or {}).get("outputs"),
            }.items():
                self.claim(f"{name}: {text}", holds)
        warmed = len(self.results.get("entries", ()))
        self.claim(f"serving used {hits} of the {warmed} warmed entries", hits == warmed)

    def go_through(self, stages):
        if "record" in stages:
            self.record()
            self.save()
        if not self.manifest.exists():
            sys.exit(f"nothing has been recorded in {self.manifest}")
        with ThreadPoolExecutor() as pool:
            reference = pool.submit(self.alone if "alone" in stages else dict)
            if "warm" in stages:
                self.warm()
            if "serve" in stages:
                self.serve()
            reference.result()
        self.save()
        if "serve" in stages:
            self.judge()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--folder", type=Path, help="by default a temporary one")
    parser.add_argument("--cache-dir", type=Path, help="by default a temporary one")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each process")
    options = parser.parse_args()
    if "serve" in options.stages and "warm" not in options.stages and not options.cache_dir:
        parser.error("serving apart from warming needs --cache-dir")
    with tempfile.TemporaryDirectory() as scratch:
        proof = Proof(options, Path(scratch))
        proof.go_through(options.stages)
    print("passed" if proof.passed else "FAILED")
    sys.exit(not proof.passed)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(sys.argv[2], sys.argv[3], Path(sys.argv[4]))
    else:
        main()
