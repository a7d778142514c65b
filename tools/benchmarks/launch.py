"""Host time of a launch and of an op, and time to a first result, beside the peers."""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from timing import host_us, print_machine, verdict

ROWS, WIDTH = 64, 128
OPS = {"neighbourhood": 1.5, "block-sparse": 3, "video sparse": 6}  # targets, in PyTorch's calls
ADOPTED = ["triton", "triton, autotuned", "triton, two maps"]
Launch = Callable[[], object]


def declare(mapped: bool = False):
    import jitkern

    array = jitkern.TensorMap("T", (1, "BLOCK")) if mapped else "*T:16"
    sizes = dict.fromkeys(("width", "source_stride", "out_stride"), "i32:16")
    return jitkern.Kernel(
        "gather_mapped" if mapped else "gather",
        source="gather.py",
        args={"source": array, "out": array, "indices": "*i64", **sizes},
        dtypes=["bf16"],
        tiles=[{"BLOCK": WIDTH}],
        archs="sm_90+" if mapped else "sm_80+",
        candidates=[{"num_warps": 1}],
    )


def with_jitkern(source, out, indices, mapped: bool = False) -> Launch:
    kernel = declare(mapped)
    return lambda: kernel.variant(source.dtype).launch(
        ROWS, source, out, indices, WIDTH, WIDTH, WIDTH
    )


def with_choice(source, out, indices) -> Launch:
    import jitkern

    kernel = declare()

    @kernel.autotune(key=lambda source, out, indices: source.numel().bit_length())
    def gather(variant, source, out, indices):
        variant.launch(ROWS, source, out, indices, WIDTH, WIDTH, WIDTH)

    jitkern.configure(tune=True)
    gather(kernel.variant(), source, out, indices)
    jitkern.configure(tune=None)
    return lambda: gather(kernel.variant(source.dtype), source, out, indices)


def with_names(source, out, indices) -> Launch:
    kernel = declare()
    return lambda: kernel.variant(source.dtype).launch(
        ROWS,
        source=source,
        out=out,
        indices=indices,
        width=WIDTH,
        source_stride=WIDTH,
        out_stride=WIDTH,
    )


def with_triton(source, out, indices) -> Launch:
    from gather import gather

    return lambda: gather[(ROWS,)](source, out, indices, WIDTH, WIDTH, WIDTH, BLOCK=WIDTH)


def with_autotuner(source, out, indices) -> Launch:
    import triton
    from gather import gather

    configs = [triton.Config({"BLOCK": WIDTH}, num_warps=warps) for warps in (2, 4)]
    tuned = triton.autotune(configs, key=["width"])(gather)
    return lambda: tuned[(ROWS,)](source, out, indices, WIDTH, WIDTH, WIDTH)


def with_tritons_maps(source, out, indices) -> Launch:
    from gather import gather_mapped
    from triton.tools.tensor_descriptor import TensorDescriptor

    maps = [TensorDescriptor.from_tensor(x, [1, WIDTH]) for x in (source, out)]
    return lambda: gather_mapped[(ROWS,)](*maps, indices, WIDTH, WIDTH, WIDTH, BLOCK=WIDTH)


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
MORE_GATHERS = {
    "named arguments": with_names,
    "autotuned": with_choice,
    "two tensor maps": partial(with_jitkern, mapped=True),
    "triton, two maps": with_tritons_maps,
    "triton, autotuned": with_autotuner,
}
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
    launch = (GATHERS | MORE_GATHERS | PACKS)[name](source, out, indices)
    result = launch()
    torch.cuda.synchronize()
    elapsed = (time.perf_counter() - start) * 1e3
    assert torch.equal(result.view_as(out) if name in PACKS else out, expected), name
    return launch, elapsed


def attention_calls() -> dict[str, Launch]:
    """Ops on two tiles of tokens, each set to see every key, and checked against PyTorch's."""
    from jitkern import ops

    raster = q, k, v = torch.randn(
        3, 1, 3, 3, 7, 2, 64, dtype=torch.bfloat16, device="cuda"
    ).unbind()
    sequences = [x.flatten(1, 3) for x in raster]
    tokens = [x.transpose(1, 2) for x in sequences]
    padded = [F.pad(x, (0, 0, 0, 65)) for x in tokens]
    block_map = torch.ones(1, 2, 2, 2, dtype=torch.bool, device="cuda")
    sizes, gate = torch.tensor([63, 0], dtype=torch.int32, device="cuda"), torch.zeros_like(q)
    calls = {
        "torch attention": lambda: F.scaled_dot_product_attention(*tokens),
        "neighbourhood": lambda: ops.neighborhood_attention_3d(q, k, v, (3, 3, 7)),
        "na1d": lambda: ops.na1d(*sequences, 63),
        "block-sparse": lambda: ops.block_sparse_attn(*padded, block_map, sizes),
        "video sparse": lambda: ops.video_sparse_attn_3d(q, k, v, sparsity=0, gate=gate),
    }
    expected, near, line, (blocks, _), video = (call() for call in calls.values())
    for result in (
        *(x.flatten(1, -3).transpose(1, 2) for x in (near, line, video)),
        blocks[:, :, :63],
    ):
        torch.testing.assert_close(result, expected, atol=0.02, rtol=0.02)
    return calls


def adopted_us(names: list[str], rounds: int = 7) -> dict[str, float]:
    """Host times of Triton's contenders with and without adoption, in turn."""
    from jitkern import adopt_triton
    from jitkern._adopt._shared.patching import temporary_adoptions

    times: dict[str, list[float]] = {}
    for adopts in (False, True) * rounds:
        with temporary_adoptions():  # which ends the adoption
            if adopts:
                adopt_triton()
            calls = {name: first_call(name)[0] for name in names}
            for name, us in host_us(calls, rounds=3, calls=500).items():
                times.setdefault(f"{name}, adopted" if adopts else name, []).append(us)
    return {name: statistics.median(values) for name, values in times.items()}


def planning_us(calls: dict[str, Launch]) -> dict[str, float]:
    """Host times when no plan is kept, as for a shape that the op has not seen."""
    from jitkern._base.memo import forget
    from jitkern.ops._shared import plan

    forget()
    with mock.patch.object(plan, "MAX_PLANS", 0):
        return host_us(calls, rounds=5, calls=100)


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

    calls = {
        name: first_call(name)[0] for name in GATHERS | MORE_GATHERS | PACKS
    } | attention_calls()
    host = host_us(calls, rounds=21, calls=500)
    planning = planning_us({name: calls[name] for name in (*OPS, "na1d", "fused_pack_qkv")})
    warm = first_results_ms([*GATHERS, "fused_pack_qkv"], repeats=3)
    adoption = adopted_us(ADOPTED)

    columns = {
        "call, us": host,
        "new shape, us": planning,
        "first result, ms": warm,
        "from empty, ms": cold,
    }
    print(" " * 20 + "".join(f"{title:>18}" for title in columns))
    for name in host:
        cells = (f"{times[name]:.2f}" if name in times else "" for times in columns.values())
        print(f"{name:20}" + "".join(f"{cell:>18}" for cell in cells))
    for name in ADOPTED:
        ours, theirs = adoption[f"{name}, adopted"], adoption[name]
        outcome = f"{ours / theirs:.3f} (target 0.65, {verdict(ours / theirs <= 0.65)})"
        print(f"call, {name}: {ours:.2f} us adopted / {theirs:.2f} alone: {outcome}")
    dearer = host["autotuned"] - host["jitkern"]
    print(f"call, autotuned - jitkern: {dearer:.2f} us (target 1, {verdict(dearer <= 1)})")
    for times, ours, peer, target in (
        (host, "jitkern", "triton", 0.45),
        (host, "two tensor maps", "triton", 0.6),
        *((host, name, "torch attention", target) for name, target in OPS.items()),
        (host, "fused_pack_qkv", "3 index_select", 1),
        (warm, "jitkern", "triton", 0.1),
    ):
        label, ratio = (
            f"{'call' if times is host else 'first result'}, {ours} / {peer}",
            times[ours] / times[peer],
        )
        print(f"{label}: {ratio:.3f} (target {target}, {verdict(ratio <= target)})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worker", nargs="?", help=argparse.SUPPRESS)
    if worker := parser.parse_args().worker:
        print(first_call(worker, wait_for_turn=lambda: input("ready\n"))[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(scratch)
