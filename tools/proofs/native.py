"""Real libraries that build with ninja, nvcc or CuTe DSL, served to a worker with no toolkit.

Each workload of `native_workloads.py` makes its first call in new processes: alone from nothing,
alone from the library's own folders, adopted from nothing, recorded, and in a strict worker. That
worker has an empty home, no ninja, nvcc or C++ compiler, and a cache that was warmed with no GPU.
Its output must equal the library's own, and its times are the middle ones of three starts. With no
GPU, kernels are built for sm_90 and not launched.

Install the libraries that you name, and a CUDA toolkit.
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

import torch
from native_workloads import WORKLOADS

WITH_NO_GPU = {
    "CUTE_DSL_ARCH": "sm_90a",
    "FLASH_ATTENTION_ARCH": "sm_90",
    "FLASH_ATTENTION_NUM_SMS": "132",
    "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
    "QUACK_ARCH": "90",
    "TORCH_CUDA_ARCH_LIST": "9.0",
    "TVM_FFI_CUDA_ARCH_LIST": "9.0",
}
NEED_A_GPU = "deep_gemm", "cudnn_frontend"
UTILITIES = "grep", "nvidia-smi", "sh", "uname", "which"
CAPABILITY = torch.cuda.get_device_capability() if torch.cuda.is_available() else None


def run(python, arguments, home, variables):
    (home / "tmp").mkdir(parents=True, exist_ok=True)
    own = {"HOME": home, "XDG_CACHE_HOME": home / ".cache", "TMPDIR": home / "tmp"}
    merged = os.environ | ({} if CAPABILITY else WITH_NO_GPU) | own | variables
    environment = {name: str(value) for name, value in merged.items()}
    command = [python, *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{home.name} failed:\n{done.stdout[-1500:]}{done.stderr[-2500:]}")
    return done.stdout


def without_tools(folder):
    (folder / "bin").mkdir(parents=True)
    for name in filter(shutil.which, UTILITIES):
        (folder / "bin" / name).symlink_to(shutil.which(name))
    return {"PATH": folder / "bin", "CUDA_HOME": folder, "CUDA_PATH": folder, "LIBRARY_PATH": ""}


def prove(name, folder, options):
    def call(home, python=sys.executable, **variables):
        script = Path(__file__).absolute().with_name("native_workloads.py")
        return json.loads(run(python, [script, name], folder / home, variables).splitlines()[-1])

    def alone():
        return call("stock", JITKERN_ADOPT=""), call("stock", JITKERN_ADOPT="")

    def adopted():
        manifest, adopt = folder / "kernels.json", {"JITKERN_ADOPT": "native,cute"}
        built = call("first", **adopt)
        call("first", JITKERN_RECORD=manifest, **adopt)  # over the library's own warm folders
        worker = adopt | without_tools(folder / "toolkit") | {"JITKERN_CACHE_DIR": folder / "cache"}
        arch = "{}{}".format(*CAPABILITY or (9, 0))
        warm = ["-m", "jitkern", "warm", "--arch", arch, "--manifest", manifest]
        for command in (warm, [*warm, "--check"]):
            run(options.worker, command, folder / "image", worker | {"CUDA_VISIBLE_DEVICES": ""})
        workers = [
            call(f"worker-{n}", options.worker, JITKERN_STRICT=1, **worker) for n in range(3)
        ]
        return built, sorted(workers, key=lambda result: result["hit"])[1]

    with ThreadPoolExecutor(min(options.jobs, 2)) as pool:
        (cold, own), (built, served) = pool.map(lambda half: half(), (alone, adopted))
    if served["output"] != cold["output"] or served["compiles"] or served["uncached"]:
        raise RuntimeError(f"the worker gave {served}, and the library alone {cold}")
    times = [cold["seconds"], built["seconds"], own["seconds"], served["seconds"], served["hit"]]
    cells = [f"{seconds:.2f}" for seconds in (*times, cold["cpu"], built["cpu"])]
    return f"| {name} | {' | '.join(cells)} | {served['ran on']} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--jobs", type=int, default=1, help="workloads at a time")
    parser.add_argument("--worker", default=sys.executable, help="a Python at another path")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]!r}")

    def attempt(name):
        with tempfile.TemporaryDirectory() as folder:
            try:
                line = prove(name, Path(folder), options)
            except RuntimeError as error:
                line = f"FAILED: {name}: {error}"
        print(line, flush=True)
        return line.startswith("FAILED")

    possible = [name for name in WORKLOADS if CAPABILITY or name not in NEED_A_GPU]
    print(torch.cuda.get_device_name() if CAPABILITY else "No GPU", "and torch", torch.__version__)
    print("| Seconds | Cold | adopted | Own folder | Served | Hit | CPU, cold | adopted | Ran on |")
    with ThreadPoolExecutor(options.jobs) as pool:
        sys.exit(sum(pool.map(attempt, options.names or possible)))


if __name__ == "__main__":
    main()
