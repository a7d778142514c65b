"""The first request of workers that use torch.compile or CuPy. It needs transformers and diffusers.

Each program runs cold, then in turns from its library's own warm folders and as a strict worker of
jitkern with no compiler. The programs run side by side, each in new processes.
"""

import argparse
import math
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from timing import host_us, print_machine, verdict
from torch.nn.attention import SDPBackend, sdpa_kernel

import jitkern

sys.path.append(str(Path(__file__).parents[2]))
from tests.support.compiled import Deployment, assert_compiled_nothing

PROGRAMS = {"llama": "inductor", "wan": "inductor", "flex": "inductor", "cupy_images": "cupy"}
# Each tuning may choose another order of sums, so two runs that tune need not give the same bits.
MOST_ERROR = 0.02


def distance(run, cold, program: str) -> float:
    (bits, values), (cold_bits, expected) = (r["outputs"][program][0] for r in (run, cold))
    return 0.0 if bits == cold_bits else math.dist(values, expected) / math.hypot(*expected)


def measure(program: str, rounds: int, arch: str) -> str:
    with Deployment(PROGRAMS[program]) as deployment:
        # The driver's cache, where cuDNN keeps its attention, is neither's own. Both get it warm.
        driver = {"CUDA_CACHE_PATH": deployment.folder / "driver"}
        # Wan's own kernels are jitkern's either way, and stay warm in this folder too.
        plain = partial(deployment.run, program, scratch="own", JITKERN_ADOPT=None, **driver)
        cold = plain()
        # From the same folders, so that it keeps what tuning torch has kept.
        recorded = deployment.record(program, scratch="own", **driver)
        deployment.warm(arch=arch)
        deployment.warm("--check", arch=arch)
        runs = [(plain(), deployment.serve(program, **driver)) for _ in range(rounds)]
        size = sum(path.stat().st_size for path in deployment.cache.rglob("*.jkc"))
    for _, served in runs:
        assert_compiled_nothing(served)
        assert served["outputs"] == recorded["outputs"], f"{program} gave other bits when served"
    (warm, warm_next), (ours, our_next) = (
        [statistics.median(run["seconds"][program][n] for run in one) for n in (0, 1)]
        for one in zip(*runs, strict=True)
    )
    error, own_error = (distance(run, cold, program) for run in (recorded, runs[0][0]))
    assert error < MOST_ERROR, f"{program} is {error} from its cold run"
    return (
        f"{program}: cold {cold['seconds'][program][0]:.2f} s, own warm folders {warm:.3f}, "
        f"jitkern {ours:.3f} ({verdict(ours <= warm)}), from {size / 1e6:.1f} MB\n"
        f"  relative L2 error from cold: {own_error:.4f} from its own folders, {error:.4f} ours\n"
        f"  the second request: {1e3 * warm_next:.2f} ms from its own, {1e3 * our_next:.2f} ours\n"
        f"  still done from its own warm folders: {runs[-1][0]['work'] or 'nothing'}"
    )


@sdpa_kernel(SDPBackend.CUDNN_ATTENTION)
def print_cost_of_watching() -> None:
    x = torch.randn(1, 16, 256, 64, dtype=torch.bfloat16, device="cuda")
    call = {"attention": partial(torch.nn.functional.scaled_dot_product_attention, x, x, x)}
    [alone] = host_us(call).values()
    jitkern.watch_others()
    [watched] = host_us(call).values()
    print(f"host time of cuDNN attention: {alone:.1f} us, and {watched:.1f} while it is watched")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print_machine()
    arch = "{}{}".format(*torch.cuda.get_device_capability())
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(measure, program, options.rounds, arch) for program in options.only]
        for job in jobs:
            print(job.exception() or job.result(), flush=True)
    print_cost_of_watching()
    sys.exit(any(job.exception() for job in jobs))
