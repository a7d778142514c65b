"""Host time of a launch, and time to the first result in a new process, beside the peers."""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
from timing import host_us, print_machine, verdict

ROWS, WIDTH = 64, 128
Launch = Callable[[], object]


def declare():
    import jitkern

    pointers = {"source": "*T:16", "out": "*T:16", "indices": "*i64"}
    sizes = dict.fromkeys(("width", "source_stride", "out_stride"), "i32:16")
    return jitkern.Kernel(
        "gather",
        source="gather.py",
        args=pointers | sizes,
        dtypes=["bf16"],
        tiles=[{"BLOCK": WIDTH}],
    )


def with_jitkern(source, out, indices) -> Launch:
    kernel = declare()
    return lambda: kernel.variant(source.dtype).launch(
        ROWS, source, out, indices, WIDTH, WIDTH, WIDTH
    )


def with_triton(source, out, indices) -> Launch:
    from gather import gather

    return lambda: gather[(ROWS,)](source, out, indices, WIDTH, WIDTH, WIDTH, BLOCK=WIDTH)


def with_bindings(source, out, indices) -> Launch:
    """The least that cuda-bindings can do: a ready cubin, prepacked arguments and no checks."""
    from cuda.bindings import driver

    with open(os.environ["GATHER_CUBIN"], "rb") as cubin:
        _, module = driver.cuModuleLoadData(cubin.read())
    _, function = driver.cuModuleGetFunction(module, b"gather")
    addresses = [x.data_ptr() for x in (source, out, indices)]
    values = (ctypes.c_int64 * 8)(*addresses, WIDTH, WIDTH, WIDTH, 0, 0)
    pointers = (ctypes.c_void_p * 8)(*(ctypes.addressof(values) + 8 * i for i in range(8)))
    arguments = (
        function,
        ROWS,
        1,
        1,
        128,
        1,
        1,
        0,
        driver.CUstream(0),
        ctypes.addressof(pointers),
        0,
    )
    return lambda alive=(values, pointers): driver.cuLaunchKernel(*arguments)


def with_pack(source, out, indices) -> Launch:
    from jitkern.ops import fused_pack_qkv

    x = source.view(1, ROWS, 1, WIDTH)
    return lambda: fused_pack_qkv(x, x, x, indices)[0]


def with_index_selects(source, out, indices) -> Launch:
    return lambda: [torch.index_select(source, 0, indices) for _ in range(3)][0]  # noqa: RUF015


GATHERS = {"jitkern": with_jitkern, "triton": with_triton, "bare cuda-bindings": with_bindings}
PACKS = {"fused_pack_qkv": with_pack, "3 index_select": with_index_selects}


def first_call(
    name: str, wait_for_turn: Callable[[], object] = lambda: None
) -> tuple[Launch, float]:
    """A contender whose result has been checked, and the milliseconds that the result took."""
    source = torch.randn(ROWS, WIDTH, dtype=torch.bfloat16, device="cuda")
    out, indices = torch.zeros_like(source), torch.randperm(ROWS, device="cuda")
    expected = source[indices]
    torch.cuda.synchronize()
    wait_for_turn()
    start = time.perf_counter()
    launch = (GATHERS | PACKS)[name](source, out, indices)
    result = launch()
    torch.cuda.synchronize()
    elapsed = (time.perf_counter() - start) * 1e3
    assert torch.equal(result.view_as(out) if name in PACKS else out, expected), name
    return launch, elapsed


def first_results_ms(names: list[str], repeats: int) -> dict[str, float]:
    """Medians over new processes, which start torch together and are then timed one by one."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    order = names * repeats
    workers = [subprocess.Popen([sys.executable, __file__, name], **pipes) for name in order]
    for worker in workers:
        worker.stdout.readline()
    times = [float(worker.communicate(b"\n")[0]) for worker in workers]
    return {name: statistics.median(times[i :: len(names)]) for i, name in enumerate(names)}


def main(folder: str) -> None:
    os.environ.update(
        JITKERN_CACHE_DIR=f"{folder}/jitkern",
        TRITON_CACHE_DIR=f"{folder}/triton",
        GATHER_CUBIN=f"{folder}/gather.cubin",
    )
    print_machine()
    cold = first_results_ms(["jitkern", "triton"], repeats=1)
    with open(os.environ["GATHER_CUBIN"], "wb") as cubin:
        cubin.write(declare().variant().compile("native"))

    host = host_us({name: first_call(name)[0] for name in GATHERS | PACKS})
    warm = first_results_ms([*GATHERS, "fused_pack_qkv"], repeats=3)

    print(f"{'':20}{'launch, us':>12}{'first result, ms':>18}{'from empty, ms':>16}")
    for name, launch in host.items():
        later = (f"{times[name]:.1f}" if name in times else "" for times in (warm, cold))
        print(f"{name:20}{launch:12.2f}{next(later):>18}{next(later):>16}")
    for label, ratio, target in (
        ("launch / Triton's", host["jitkern"] / host["triton"], 0.5),
        ("first result / Triton's", warm["jitkern"] / warm["triton"], 0.1),
        ("pack's host time / 3 index_select", host["fused_pack_qkv"] / host["3 index_select"], 1),
    ):
        print(f"{label}: {ratio:.3f} (target {target}, {verdict(ratio <= target)})")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(first_call(sys.argv[1], wait_for_turn=lambda: input("ready\n"))[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(scratch)
