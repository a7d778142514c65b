"""One process of adoption.py: `ROLE WORKLOAD FOLDER SCRATCH COUNT`. It prints JSON.

Only its environment says whether jitkern records, serves or is absent.
"""

import fcntl
import gc
import hashlib
import json
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random

ONE_SIZE = ("example", "liger", "fastvideo")
# A size is a batch, a query length and a context length. Each recorded size lets Triton assume
# something that the other does not, so that many requests fit neither binary.
RECORDED = [(1, 64, 77), (16, 77, 256)]
# Where sizes specialise a kernel at all, these let Triton assume more than any cached binary does.
LARGE = {
    "vllm_attention": (6, 2048, 4097),
    "vllm_pdl": (6, 2001, 1),
    "sglang_decode": (50, 1, 8001),
    "fla_batched": (16, 2001, 1),
    "fla_packed": (6, 8001, 1),
    "sage": (3, 4096, 4096),
}


def sizes(name, count):
    """The recorded sizes, `count` random ones, and the large one."""
    random = Random(0)

    def draw(most):
        multiple = 16 * random.randint(1, most // 16)
        return random.choice([1, multiple, random.randint(2, most), random.randint(2, most)])

    return [*RECORDED, *((draw(16), draw(160), draw(600)) for _ in range(count)), LARGE[name]]


def hold_to_recorded_choices(manifest):
    """Make plain Triton take the recorded choice for a key, or else any one for that kernel."""
    from triton.runtime.autotuner import Autotuner

    rows = json.loads(manifest.read_text()).get("autotuned", [])

    def choose(tuner, key, configs, benchmark):
        own = [row for row in rows if row["op"] == tuner.base_fn.__name__]
        own.sort(key=lambda row: row["key"] != repr(key))
        held = [config for row in own for config in configs if config.all_kwargs() == row["config"]]
        tuner.cache[key] = (held or configs)[0]
        return True

    os.environ["TRITON_CACHE_AUTOTUNING"] = "1"
    Autotuner.check_disk_cache = choose


def short_hash(data):
    return hashlib.sha256(data).hexdigest()[:16]


def answer(call, file=None):
    """What came of one request. Its outputs go to `file`."""
    import torch

    torch.cuda.synchronize()
    start = time.perf_counter()
    try:
        results = call()
    except getattr(sys.modules.get("jitkern"), "CacheMiss", ()) as miss:
        return {"miss": str(miss)}
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    sound = all(bool(result.isfinite().all() and result.any()) for result in results)
    results = [result.detach().cpu().contiguous() for result in results]
    if file:
        torch.save(results, file)
    hashes = [short_hash(result.flatten().view(torch.uint8).numpy()) for result in results]
    return {"seconds": round(seconds, 3), "sound": sound, "hashes": hashes}


def host_microseconds(call):
    import torch

    batches = []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(100):
            call()
        batches.append((time.perf_counter() - start) / 100)
        torch.cuda.synchronize()
    return round(statistics.median(batches) * 1e6, 1)


def device_microseconds(call):
    """The least of several, since other processes may be starting on the GPU."""
    import torch
    from triton.testing import do_bench_cudagraph

    torch.cuda.synchronize()  # the graph's stream does not wait for the inputs
    return round(min(do_bench_cudagraph(call, 5, return_mode="min") for _ in range(3)) * 1e3, 1)


def counts():
    from triton.runtime.autotuner import Autotuner

    tuners = [thing for thing in gc.get_objects() if issubclass(type(thing), Autotuner)]
    stats = sys.modules["jitkern"].stats() if "jitkern" in sys.modules else {}
    return {
        **{name: stats.get(name) for name in ("compiles", "hits", "substitutions", "uncached")},
        "benchmarked": sum(hasattr(tuner, "bench_time") for tuner in tuners),
        "triton_files": len(list(Path(os.environ["TRITON_CACHE_DIR"]).rglob("*"))),
    }


def work(role, name, folder, scratch, count):
    import adoption_workloads
    import torch

    findings = {"adopted_unasked": "jitkern" in sys.modules}
    if "JITKERN_ADOPT" in os.environ:
        import jitkern  # noqa: F401  A checkout that is not installed has no start-up hook.
    else:
        hold_to_recorded_choices(folder / f"{name}.json")
    torch.manual_seed(0)
    workload = getattr(adoption_workloads, name)()

    def prepare(size):
        torch.manual_seed(0)
        return workload(*size)

    if name in ONE_SIZE:
        outputs, call = workload
        findings |= {"answers": [answer(outputs)], "host_us_a_call": host_microseconds(call)}
    elif role.startswith("time"):
        with open(scratch / "gpu.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            findings["device_us"] = device_microseconds(prepare(LARGE[name]))
    else:
        kept = role in ("alone", "serve")
        findings["answers"] = [
            answer(prepare(size), kept and scratch / f"{role}-{name}-{index}.pt")
            for index, size in enumerate(RECORDED if role == "record" else sizes(name, count))
        ]
    return findings | counts()


if __name__ == "__main__":
    role, name, folder, scratch, count = sys.argv[1:]
    job = role, name, Path(folder), Path(scratch), int(count)
    if role == "serve":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(json.dumps(pool.submit(work, *job).result()))
    else:
        print(json.dumps(work(*job)))
