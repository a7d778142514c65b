"""Runs the attention layers of installed video servers on our kernels, from their own files.

For each host, one worker has JITKERN_PROVIDE, and one also has JITKERN_BACKENDS. Each is recorded,
its manifest is warmed into an empty cache, and a strict worker must then give the same bits. A last
worker has neither variable, and runs whichever of the real packages are installed. Errors are from
the host's own reference back end, and times are of the whole layer.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

REPO = Path(__file__).parents[2]

MODES = {
    "real": {},
    "provided": {"JITKERN_PROVIDE": "all"},
    "backends": {"JITKERN_PROVIDE": "all", "JITKERN_BACKENDS": "all"},
}
HOSTS = {
    "vllm_omni": list(MODES),
    "sglang": list(MODES),
    "fastvideo": ["real", "provided"],
    "comfy_kitchen": ["real", "backends"],
}


def work(host: str, mode: str) -> None:
    """Answers each command on the standard input with a line of JSON."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # hosts log to both
    sys.path.append(str(REPO / "tools/benchmarks"))
    # By its path, since FastVideo installs a package of this name.
    sys.modules["tests"] = module_from_spec(PathFinder.find_spec("tests", [str(REPO)]))
    sys.modules["tests"].__path__ = [str(REPO / "tests")]
    import hosts_layers

    cases = getattr(hosts_layers, host)()
    for line in sys.stdin:
        command, argument = json.loads(line)
        results = getattr(hosts_layers, command)(cases, mode, argument)
        print(json.dumps(results), file=answers)


class Worker:
    def __init__(self, host: str, mode: str, **variables: object) -> None:
        env = os.environ | MODES[mode] | {name: str(x) for name, x in variables.items()}
        command = sys.executable, __file__, host, "--worker", mode
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=env, text=True, bufsize=1, **pipes)

    def ask(self, command: str, argument: object = None) -> dict:
        print(json.dumps([command, argument]), file=self.process.stdin)
        return json.loads(self.process.stdout.readline())

    def close(self) -> None:
        self.process.communicate()


def prove(host: str, mode: str, folder: Path) -> tuple[Worker, bool]:
    """Returns a worker that is ready to be timed."""
    name = folder / f"{host}-{mode}"
    if mode == "real":
        worker = Worker(host, mode)
        for case, result in worker.ask("check", str(name)).items():
            print(f"{host}, {mode}, {case}: {result}", flush=True)
        return worker, True
    manifest = f"{name}.json"
    recorder = Worker(host, mode, JITKERN_RECORD=manifest)
    strict = Worker(host, mode, JITKERN_STRICT=1, JITKERN_CACHE_DIR=name, JITKERN_REMOTE=0)
    recorded = recorder.ask("check", str(name))
    recorder.close()
    warm = "warm", "--arch", "native", "--manifest", manifest, "--cache-dir", name
    subprocess.run([sys.executable, "-m", "jitkern", *warm], check=True, stdout=sys.stderr)
    digests, is_sound = strict.ask("digest"), True
    for case, result in recorded.items():
        is_same = "digest" in result and result.pop("digest") == digests[case]
        is_good = is_same and result["error"] < result["bound"] and result["launched"]
        print(f"{host}, {mode}, {case}: {result}, same when strict: {is_same}", flush=True)
        is_sound &= bool(is_good)
    return strict, is_sound


def measure(workers: dict[tuple[str, str], Worker], folder: Path) -> None:
    """One at a time."""
    for (host, mode), worker in workers.items():
        for case, result in worker.ask("measure", str(folder / f"{host}-real")).items():
            print(f"{host}, {mode}, {case}: {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hosts", nargs="+", choices=HOSTS)
    parser.add_argument("--worker", choices=MODES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.hosts[0], options.worker)
    runs = [(host, mode) for host in options.hosts for mode in HOSTS[host]]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(runs)) as pool:
        proofs = {run: pool.submit(prove, *run, Path(folder)) for run in runs}
        failures = {run: error for run, proof in proofs.items() if (error := proof.exception())}
        workers = {run: proofs[run].result()[0] for run in runs if run not in failures}
        measure(workers, Path(folder))
        list(pool.map(Worker.close, workers.values()))
    failures |= {run: "a case is wrong" for run in workers if not proofs[run].result()[1]}
    print(f"FAILED: {failures}" if failures else "passed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
