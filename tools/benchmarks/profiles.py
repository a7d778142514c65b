"""Where a whole model's time and memory go."""

import re
import statistics
import time
from collections import Counter
from collections.abc import Callable

import torch
from timing import Contenders
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

# Kernels that match none of these, as jitkern's do, are listed by name.
KINDS = {
    "library attention": r"sdpa|flash|fmha|fna|flex|triton_tem",
    "library convolutions": r"fprop|convolve|cudnn",
    "matrix products": r"nvjet|gemm|gemv|cutlass|xmma|cublas",
    "norms": r"layer_norm|RowwiseMoments",
    "elementwise and copies": r"at::native|^Mem(cpy|set)",
}


def breakdown(run: Callable[[], object]) -> str:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    times = Counter()
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA:
            kinds = (kind for kind, pattern in KINDS.items() if re.search(pattern, event.name))
            times[next(kinds, event.name.split("(")[0][:40])] += event.device_time / 1000
    return ", ".join(f"{kind} {ms:.1f}" for kind, ms in times.most_common() if ms >= 0.05)


def measured(run: Callable[[], object]) -> tuple[float, float]:
    """One call's wall time in ms, and the most GiB that it added to what was allocated before."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    run()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start), (
        torch.cuda.max_memory_allocated() - before
    ) / 2**30


def wall_times(contenders: Contenders, rounds: int) -> None:
    """Prints their medians, and how much faster each is than the first. All have run before."""
    results = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            results[name].append(measured(run))
    medians = {name: statistics.median(ms for ms, _ in found) for name, found in results.items()}
    for name, ms in medians.items():
        ratio, peak = next(iter(medians.values())) / ms, results[name][-1][1]
        print(f"  {name:28}{ms:9.1f} ms {ratio:5.2f} x, {peak:.2f} GiB above weights", flush=True)
