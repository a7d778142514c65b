"""The persistent kernels on a Hopper GPU of which some multiprocessors are taken.

Each case runs on the whole GPU, beside a kernel that holds 8 multiprocessors as NCCL's does, and in
green contexts. Its time is then divided by the time that its share of the multiprocessors explains.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import neighborhood
import torch
from timing import print_machine, verdict
from torch.cuda.green_contexts import GreenContext

import jitkern
from jitkern import ops
from jitkern.ops import ltx2

TARGET = 1.2
HELD, GREEN_SIZES = 8, (112, 64)
ROUNDS, REPEATS = 3, 5

# With so much shared memory, a block leaves no room for one of ours.
HOLD = jitkern.Kernel(
    "hold",
    source="hold.cu",
    args={"flags": "*i32"},
    options={"threads": 1, "shared_bytes": 200 << 10},
)

Run = Callable[[], torch.Tensor]


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def windows(case: neighborhood.Case, tiled: bool = False) -> Run:
    tensors = neighborhood.inputs(1, case.grid, case.heads, case.dim, torch.bfloat16, "cuda")
    if tiled:
        tensors = neighborhood.tile_inputs(*tensors)
        return partial(ops.fna3d, *tensors, shape=case.grid, window=[case.window] * 3)
    return partial(getattr(ops, f"na{len(case.grid)}d"), *tensors, case.window, case.stride)


def blocks(count: int, heads: int, even: bool, backward: bool = False, **options: str) -> Run:
    """A tenth of the blocks. Long rows are paced if they are even, and go in parts if not."""
    scores = torch.rand(1, heads, count, count, device="cuda")
    bar = scores.kthvalue(count // 10, keepdim=True).values if even else scores[..., :1] / 5
    block_map, sizes = scores <= bar, torch.full((count,), 64, dtype=torch.int32, device="cuda")
    qkv = normal(3, 1, heads, 64 * count, 128).unbind()
    forward = partial(ops.block_sparse_attn, *qkv, block_map, sizes, **options)
    if not backward:
        return lambda: forward()[0]
    # The op itself, since autograd would go back to the stream of the forward pass.
    out, lse = forward()
    given = [torch.randn_like(out), torch.zeros_like(lse), out, lse]
    op = torch.ops.jitkern.block_sparse_attn_backward
    return lambda: op(given, *qkv, block_map, sizes, None, "16bit")[1]


def swiglu(tokens: int) -> Run:
    weights = (normal(*shape) / 16 for shape in ((1024, 256), (1024, 256), (256, 1024)))
    return partial(ltx2.try_swiglu_tiled_exact, normal(1, tokens, 256), *weights)


CASES: dict[str, Callable[[], Run]] = {
    **{name: partial(windows, case) for name, case in neighborhood.CASES.items()},
    "few-columns": partial(windows, neighborhood.Case((121, 32, 32), 4, 64, 11)),
    "fna3d": partial(windows, neighborhood.CASES["ltx2"], tiled=True),
    "swiglu": partial(swiglu, 49 * 16384),
    "blocks": partial(blocks, 624, 12, even=True),
    "blocks-paced": partial(blocks, 2048, 4, even=True),
    "blocks-parts": partial(blocks, 2048, 4, even=False),
    "blocks-8bit": partial(blocks, 4096, 2, even=True, precision="8bit"),
    "blocks-backward": partial(blocks, 2048, 2, even=True, backward=True),
}


@contextmanager
def beside_a_kernel() -> Iterator[None]:
    flags = torch.zeros(2, dtype=torch.int32, device="cuda")
    side = torch.cuda.Stream()
    HOLD.variant().load()
    flags[1:].fill_(0)  # to load that kernel, which could otherwise wait for the holder
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        HOLD.variant().launch(HELD, flags)
    while flags.tolist()[0] < HELD:
        time.sleep(0.001)
    try:
        yield
        assert not side.query(), "the holder gave up"
    finally:
        flags[1:].fill_(1)


@contextmanager
def inside(green: GreenContext) -> Iterator[None]:
    green.set_context()
    try:
        yield
    finally:
        green.pop_context()


def measure(run: Run, settings: dict[int, Callable[[], AbstractContextManager]]) -> list[float]:
    """Median milliseconds in each setting, all of which must give the same bits."""
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda").zero_()
    expected, times = run(), {size: [] for size in settings}
    for _ in range(ROUNDS):
        for size, setting in settings.items():
            torch.cuda.synchronize()
            with setting():
                assert torch.equal(run(), expected)
                events = [
                    [torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)
                ]
                torch.cuda._sleep(5_000_000)  # so that the device never waits for the host
                for start, end in events:
                    flush.zero_()
                    start.record()
                    run()
                    end.record()
                end.synchronize()
                times[size] += (start.elapsed_time(end) for start, end in events)
    return [statistics.median(values) for values in times.values()]


def main(names: list[str]) -> None:
    print_machine()
    torch.cuda.synchronize()  # a green context needs the primary one
    total = jitkern.device_info().multiprocessors
    settings = {total: nullcontext, total - HELD: beside_a_kernel}
    for size in GREEN_SIZES:
        settings[size] = partial(inside, GreenContext.create(num_sms=size, device_id=0))
    print(f"{'':16}{'free, ms':>10}" + "".join(f"{size:>6} SMs" for size in list(settings)[1:]))
    worst = 0.0
    for name in names:
        torch.manual_seed(0)
        times = measure(CASES[name](), settings)
        ratios = [ms * size / (times[0] * total) for ms, size in zip(times, settings, strict=True)]
        print(f"{name:16}{times[0]:10.3f}" + "".join(f"{x:10.2f}" for x in ratios[1:]), flush=True)
        worst = max(worst, *ratios[1:])
    print(f"the worst: {worst:.2f} (target {TARGET}, {verdict(worst <= TARGET)})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    with torch.no_grad():
        main(parser.parse_args().only)
