"""Timing for the benchmarks. Contenders alternate, so that drift in clocks hits them alike."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch

import jitkern

Contenders = Mapping[str, Callable[[], object]]


def device_ms(
    contenders: Contenders, rounds: int = 5, repeats: int = 10, is_short: bool = False
) -> dict[str, float]:
    """Median device time of one call, with the L2 cache flushed before each.

    A short call would be timed waiting for the host, so the host then gets a head start.
    """
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    events: dict[str, list[list[torch.cuda.Event]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            run = getattr(contender, "unforced", contender)
            with nullcontext() if run is contender else _portable_kernels():
                run()
                if is_short:
                    torch.cuda._sleep(400_000 * repeats)
                for _ in range(repeats):
                    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                    flush.zero_()
                    start.record()
                    run()
                    end.record()
                    events[name].append([start, end])
            torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in pairs)
        for name, pairs in events.items()
    }


def host_us(contenders: Contenders, rounds: int = 41, calls: int = 200) -> dict[str, float]:
    """Median host time of one call, in batches too short to fill the launch queue."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            run()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            times[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(values) for name, values in times.items()}


@contextmanager
def _portable_kernels() -> Iterator[None]:
    jitkern.configure(portable=True)
    try:
        yield
    finally:
        jitkern.configure(portable=None)


def portable(run: Callable[[], object]) -> Callable[[], object]:
    """`run`, with the portable kernels forced. `device_ms` does that outside its timing."""
    forced = _portable_kernels()(run)
    forced.unforced = run
    return forced


def print_machine() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
