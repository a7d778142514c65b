"""One LTX-2 decode and one Wan 1.3B step in diffusers, with seeded random weights.

It runs in strict mode, so `jitkern warm` comes first. It fails if a fusion returns None.
"""

import argparse
import copy
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
from profiles import breakdown, measured
from timing import print_machine, verdict
from torch.nn import ModuleList

import jitkern
from jitkern.integrations.diffusers import (
    enable_ltx2_attention,
    enable_ltx2_fusions,
    enable_sparse_attention,
    enable_wan_fusions,
)

sys.path.append(str(Path(__file__).parents[2]))
from tests.support import models
from tests.support.ltx2 import assert_same, every_fusion_applied, normal, stock

Setups = Mapping[str, Callable[[], AbstractContextManager]]

DECODE_TARGET, STEP_TARGET = 3.0, 2.0
WAN_LATENT, WAN_SPARSITY = (21, 60, 104), 0.8  # 81 x 480 x 832


def compare(run: Callable[[], object], setups: Setups, target: float, rounds: int) -> None:
    """The first setup is the baseline and the last is jitkern. All have already run once."""
    times, peaks = {name: [] for name in setups}, {}
    for _ in range(rounds):
        for name, setup in setups.items():
            with setup():
                times[name].append(measured(run)[0])
                peaks[name] = torch.cuda.max_memory_allocated() / 2**30
    medians = {name: statistics.median(values) for name, values in times.items()}
    first, *_, last = setups
    for name, ms in medians.items():
        print(f"  {name:24}{ms:9.1f} ms {medians[first] / ms:5.2f} x, peak {peaks[name]:.3f} GiB")
    fast, lean = medians[first] / medians[last] >= target, peaks[last] <= peaks[first]
    print(f"  target {target} x: {verdict(fast)}; no more memory: {verdict(lean)}", flush=True)
    for name in (first, last):
        with setups[name]():
            print(f"  ms on the device, {name}: {breakdown(run)}", flush=True)


def first_results(run: Callable[[], torch.Tensor], setups: Setups) -> Iterator[torch.Tensor]:
    for setup in setups.values():
        with setup():
            result = run()
        yield result


def check_close(actual: torch.Tensor, expected: torch.Tensor, what: str, tolerance: float) -> None:
    error = models.relative_error(actual, expected)
    print(f"  {what}: relative error {error:.4f}, of {tolerance} allowed", flush=True)
    assert error < tolerance, f"{what} is too far from stock"


def decode(options: argparse.Namespace) -> None:
    model = models.decoder("cuda")
    frames, height, width = options.video
    latent = normal(1, 128, (frames - 1) // 8 + 1, height // 32, width // 32, device="cuda")

    @contextmanager
    def with_both() -> Iterator[None]:
        with enable_ltx2_attention(model), enable_ltx2_fusions(model), every_fusion_applied():
            yield

    def run() -> torch.Tensor:
        return models.decode(model, latent)

    setups = {
        "stock, jitkern attention": lambda: enable_ltx2_attention(model),
        "jitkern": with_both,
    }
    if options.stock == "flex":
        setups = {"stock, compiled flex": models.stock_attention_compiled, **setups}
    elif options.stock == "natten":
        model.set_attn_processor(stock.LTX2VideoVaeNeighborhoodNattenProcessor())
        setups = {"stock, NATTEN": nullcontext, **setups}

    *theirs, unfused, ours = first_results(run, setups)
    print(f"LTX-2 decode to {list(ours.shape)}")
    assert ours.isfinite().all(), "the video is not finite"
    assert_same(ours, unfused, "the video with the fusions")
    if theirs:
        check_close(ours, theirs.pop(), "the video", models.DECODER_TOLERANCE)
    del unfused, ours
    compare(run, setups, DECODE_TARGET, options.rounds)
    if options.compile:
        with enable_ltx2_attention(model), enable_ltx2_fusions(model):
            compiled, current = torch.compile(run), [run]
            check_close(compiled(), run(), "the compiled video", models.DECODER_TOLERANCE)

            def using(function: Callable[[], object]) -> AbstractContextManager:
                current[0] = function
                return nullcontext()

            both = {"eager": lambda: using(run), "compiled": lambda: using(compiled)}
            compare(lambda: current[0](), both, 1.0, options.rounds)


def wan(options: argparse.Namespace) -> None:
    model = models.wan("cuda", **models.WAN_1_3B)
    inputs = models.wan_inputs(model, 1, WAN_LATENT)

    def run() -> torch.Tensor:
        return models.denoise(model, inputs)

    print(f"Wan 1.3B step on {list(inputs['hidden_states'].shape)}, sparsity {WAN_SPARSITY}")
    dense = {"stock": nullcontext, "dense": lambda: enable_sparse_attention(model, sparsity=0)}
    theirs, ours = first_results(run, dense)
    check_close(ours, theirs, "sparsity 0", models.WAN_TOLERANCE)
    compiled = copy.copy(model)  # with the same weights, so that memory compares
    compiled._modules = {**model._modules, "blocks": ModuleList(map(copy.copy, model.blocks))}
    compiled.compile_repeated_blocks()
    current = [model]

    @contextmanager
    def under_compile(setup: Callable[[], AbstractContextManager]) -> Iterator[None]:
        current[0] = compiled
        with setup():
            yield
        current[0] = model

    @contextmanager
    def with_both(precision: str = "16bit", **rule: float) -> Iterator[None]:
        settings = {**(rule or {"sparsity": WAN_SPARSITY}), "precision": precision}
        with enable_wan_fusions(current[0]), enable_sparse_attention(current[0], **settings):
            yield

    def step() -> torch.Tensor:
        return models.denoise(current[0], inputs)

    setups = {
        "stock, compiled": lambda: under_compile(nullcontext),
        "stock": nullcontext,
        "fusions alone": lambda: enable_wan_fusions(model),
        "routed": lambda: with_both(threshold=1),
        "routed, 8-bit": lambda: with_both("8bit", threshold=1),
        "jitkern, compiled": lambda: under_compile(with_both),
        "jitkern, 8-bit": lambda: with_both("8bit"),
        "jitkern": with_both,
    }
    for name, setup in sorted(setups.items(), key=lambda item: item[0] != "jitkern"):
        with setup():
            print(f"  first step, {name}: {measured(step)[0] / 1000:.2f} s")
    compare(step, setups, STEP_TARGET, options.rounds)


if __name__ == "__main__":
    benchmarks = {"decode": decode, "wan": wan}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=benchmarks)
    parser.add_argument("--compile", action="store_true", help="time the decoder compiled too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--video", type=int, nargs=3, default=(33, 544, 768), metavar=("FRAMES", "HEIGHT", "WIDTH")
    )
    parser.add_argument(
        "--stock",
        choices=("flex", "natten", "none"),
        default="flex",
        help="the stock decoder's attention, whose default needs too much memory: compiled "
        "FlexAttention, NATTEN from the Hub, or none, which lends it jitkern's",
    )
    options = parser.parse_args()
    jitkern.configure(strict=True, log="debug")  # which says why a fusion returned None
    print_machine()
    failures = []
    for name in [options.only] if options.only else benchmarks:
        try:
            benchmarks[name](options)
        except AssertionError as failure:
            failures.append(f"FAILED: {failure}")
    sys.exit("\n".join(failures) or None)
