"""Record, warm and serve other people's Triton kernels, and compare the outputs with Triton's.

`example`, `liger` (liger-kernel) and `fastvideo` (fastvideo-kernel) run at one size. The others are
recorded at two sizes and served at random ones. They need the Python files of vllm, sglang, fla or
sageattention on the path, but not the engines' dependencies, and jitkern must be installed.

    record   on a GPU, with JITKERN_ADOPT and JITKERN_RECORD
    warm     from the manifest alone, with any GPU hidden, and then check
    serve    on a GPU, from a spawned worker in strict mode with no C compiler

Two more processes get the same requests as the worker. `alone` is the reference: it has no jitkern,
and is held to the recorded autotuning choices. `exact` has JITKERN_EXACT, and so shows which
requests need no substitute and must agree in every bit. Last, one large request is timed on the
device. Workloads run side by side, so name only one for undisturbed host times.

The stages may run on different machines. They pass on the manifests and results.json in --folder,
and the warmed caches in --cache-dir. Warming again checks that the entries have the same bytes.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import adoption_verdict
from adoption_worker import LARGE, ONE_SIZE, short_hash
from kernel_files import OFFLINE

HERE = Path(__file__).resolve().parent
STAGES = ("record", "warm", "serve")
WORKLOADS = (*ONE_SIZE, *LARGE)
CHECK = """
import json, sys, jitkern
result = jitkern.warm(sys.argv[1], manifest=sys.argv[2], check=True)
print(json.dumps({"passed": bool(result), "notes": list(result.notes)}))
"""


def say(text):
    print(f"{text}\n", end="", flush=True)  # in one piece, since threads share the stream


def side_by_side(*jobs):
    with ThreadPoolExecutor(len(jobs) or 1) as pool:
        for future in [pool.submit(*job) for job in jobs]:
            future.result()


def summary(findings):
    """The findings with the first request's time in place of every request's answer."""
    shown = {name: value for name, value in findings.items() if value is not None}
    if answers := shown.pop("answers", None):
        shown = {"first_seconds": answers[0].get("seconds", answers[0]), **shown}
    return json.dumps(shown)


class Proof:
    """One workload's way through the stages. `found` has each process's findings by its role."""

    def __init__(self, name, options, scratch, found):
        self.name, self.options, self.scratch, self.found = name, options, scratch, found
        self.manifest, self.cache = options.folder / f"{name}.json", options.cache_dir / name
        self.passed = True

    def claim(self, text, holds):
        say(f"{'ok    ' if holds else 'FAILED'} {self.name}: {text}")
        self.passed &= bool(holds)

    def run(self, role, arguments, **variables):
        """Keep the process's last line, which is JSON, or `None` if it failed."""
        path = filter(None, [str(HERE.parents[1]), os.environ.get("PYTHONPATH")])
        environment = {
            **{n: v for n, v in os.environ.items() if not n.startswith("JITKERN_")},
            **OFFLINE,
            "PYTHONPATH": os.pathsep.join(path),
            "JITKERN_CACHE_DIR": self.cache,
            "TRITON_CACHE_DIR": self.scratch / f"triton-{role}-{self.name}",
            "TRITON_INTERPRET": 0,
            "OMP_NUM_THREADS": 1,  # the processes run side by side
            **variables,
        }
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env={name: str(value) for name, value in environment.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,  # so that its own children can be ended with it
        )
        try:
            out, log = process.communicate(timeout=self.options.timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            out, log = process.communicate()
        (self.options.folder / f"{self.name}-{role}.log").write_text(log + out)
        label = f"{role} {self.name} ({time.perf_counter() - start:.1f} s)"
        self.found[role] = None if process.returncode else json.loads(out.splitlines()[-1])
        if process.returncode:
            say(f"{label}: {log[-2000:]}{out[-500:]}")
            self.claim(f"{role} ended with status {process.returncode}", False)
        else:
            say(f"{label}: {summary(self.found[role])}")

    def worker(self, role, **variables):
        job = role, self.name, self.options.folder, self.scratch, self.options.sizes
        self.run(role, [HERE / "adoption_worker.py", *job], **variables)

    def strict(self, role):
        exact = {"JITKERN_EXACT": 1} if role == "exact" else {}
        absent = self.scratch / "no-compiler"
        self.worker(role, JITKERN_ADOPT="triton", JITKERN_STRICT=1, CC=absent, **exact)

    def plain(self, role):
        self.worker(role, TRITON_CACHE_DIR=self.scratch / f"triton-alone-{self.name}")

    def record(self):
        self.found.clear()
        self.manifest.unlink(missing_ok=True)  # or its autotuning choices would be kept
        cache = self.scratch / f"recorded-{self.name}"
        self.worker(
            "record", JITKERN_ADOPT="triton", JITKERN_RECORD=self.manifest, JITKERN_CACHE_DIR=cache
        )
        self.manifest.with_name(f".{self.manifest.name}.lock").unlink(missing_ok=True)

    def warm(self):
        rows = json.loads(self.manifest.read_text())
        self.found["tuners"] = len({row["op"] for row in rows.get("autotuned", [])})
        arch = rows["triton"][0]["arch"]
        words = ["-m", "jitkern", "warm", "--arch", arch, "--manifest", self.manifest, "--json"]
        self.run("warm", words, CUDA_VISIBLE_DEVICES="")
        self.run("check", ["-c", CHECK, arch, self.manifest], CUDA_VISIBLE_DEVICES="")
        self.claim("the check passes", (self.found["check"] or {}).get("passed"))
        entries = sorted(short_hash(path.read_bytes()) for path in self.cache.rglob("*.jkc"))
        if "entries" in self.found:
            same = entries == self.found["entries"]
            self.claim(f"the {len(entries)} entries have the bytes of the first warming", same)
        self.found.setdefault("entries", entries)

    def go_through(self):
        stages = self.options.stages
        if "record" in stages:
            self.record()
        if not (self.found.get("record") and self.manifest.exists()):
            self.claim(f"it has been recorded in {self.manifest}", False)
            return
        with ThreadPoolExecutor() as pool:
            reference = pool.submit(self.plain, "alone") if "serve" in stages else None
            if "warm" in stages:
                self.warm()
            if reference:
                roles = ("serve", "exact") if self.name in LARGE else ("serve",)
                side_by_side(*((self.strict, role) for role in roles))
                reference.result()

    def has(self, *roles):
        return all(map(self.found.get, roles))

    def time(self):
        if self.name in LARGE and self.has("record", "serve", "alone"):
            side_by_side((self.strict, "time-served"), (self.plain, "time-alone"))

    def judge(self):
        if not self.has("record", "check", "serve", "alone", *["exact"] * (self.name in LARGE)):
            self.claim("it went through every stage", False)
            return
        for text, holds in adoption_verdict.claims(self.name, self.found, self.scratch):
            self.claim(text, holds)


def prove(options, scratch):
    options.folder = (options.folder or scratch).resolve()
    options.cache_dir = (options.cache_dir or scratch / "warmed").resolve()
    options.folder.mkdir(parents=True, exist_ok=True)
    file = options.folder / "results.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    names = dict.fromkeys(options.workloads)
    proofs = [Proof(name, options, scratch, results.setdefault(name, {})) for name in names]
    side_by_side(*([proof.go_through] for proof in proofs))
    if "serve" in options.stages:
        side_by_side(*([proof.time] for proof in proofs))  # now that the GPU is quiet
    file.write_text(json.dumps(results))
    if "serve" in options.stages:
        for proof in proofs:
            proof.judge()
        for proof in proofs:
            if proof.has("time-served", "time-alone"):
                say(adoption_verdict.device_times(proof.name, proof.found))
    return all(proof.passed for proof in proofs)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--sizes", type=int, default=200, help="how many random ones to serve")
    parser.add_argument("--folder", type=Path, help="also for logs; by default a temporary one")
    parser.add_argument("--cache-dir", type=Path, help="by default a temporary one")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each process")
    options = parser.parse_args()
    if "serve" in options.stages and "warm" not in options.stages and not options.cache_dir:
        parser.error("serving apart from warming needs --cache-dir")
    with tempfile.TemporaryDirectory() as scratch:
        passed = prove(options, Path(scratch))
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
