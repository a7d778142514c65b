"""Neighbourhood attention at each window from 3 to the whole axis, beside dense cuDNN attention."""

import argparse
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from timing import device_ms, print_machine, verdict
from torch.nn.attention import SDPBackend, sdpa_kernel

from jitkern import ops

sys.path.append(str(Path(__file__).parents[2]))
from tests.support.neighborhood import assert_accurate, inputs, sample

HEADS, DIMS = 16, (32, 64, 128)
GRIDS = (16384,), (128, 128), (26, 26, 26)
# On the sequence: where a tile first needs one more box of keys, each beside its neighbours.
SEQUENCE_WINDOWS = sorted(
    {*range(3, 9), 16383, 16384}
    | {base + i for base in (16, 32, 64) for i in (0, 1)}
    | {128 * boxes + i for boxes in (1, 2, 3, 4, 6, 8, 16, 32, 64, 96) for i in (0, 1, 2)}
)
# A cliff is a step to the next window that grows the time by this much more than it grows the work,
# or that shrinks it by this much.
CLIFF, MOST_OF_DENSE = 1.3, 1.3


def sweep(grid: tuple[int, ...], dim: int) -> tuple[dict[int, float], float]:
    """The time at each window, and that of dense attention."""
    tensors = inputs(1, grid, HEADS, dim, torch.bfloat16, "cuda")
    attention = partial(getattr(ops, f"na{len(grid)}d"), *tensors, scale=1.0)
    windows = SEQUENCE_WINDOWS if len(grid) == 1 else range(3, grid[0] + 1)
    for window in windows:
        assert_accurate(*sample(attention(window), *tensors, window, 1, count=4))
    by_head = [x.flatten(1, -3).transpose(1, 2) for x in tensors]
    contenders = {window: partial(attention, window) for window in windows}
    contenders["dense"] = partial(
        torch.nn.functional.scaled_dot_product_attention, *by_head, scale=1
    )
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        times = device_ms(contenders, rounds=3, repeats=2)
    return times, times.pop("dense")


def report(grid: tuple[int, ...], dim: int, times: dict[int, float], dense: float) -> None:
    steps = {
        b: max(times[b] / times[a] / (b / a) ** len(grid), times[a] / times[b])
        for a, b in pairwise(times)
        if b == a + 1
    }
    steepest, slowest = max(steps, key=steps.get), max(times, key=times.get)
    share = times[slowest] / dense
    print(
        f"{grid}, D = {dim}: {times[3]:.3f} ms at window 3, {times[grid[0]]:.3f} at the whole "
        f"axis, dense {dense:.3f}\n"
        f"  at most {share:.2f} of dense ({verdict(share <= MOST_OF_DENSE)}), "
        f"steepest step {steps[steepest]:.2f} to window {steepest} "
        f"({verdict(steps[steepest] <= CLIFF)})"
    )


def draw(results: dict, path: str) -> None:
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jitkern"})
    figure, panels = pyplot.subplots(1, 3, figsize=(10, 3.2), sharey=True, layout="constrained")
    for panel, grid in zip(panels, GRIDS, strict=True):
        for dim in DIMS:
            times, dense = results[grid, dim]
            [line] = panel.loglog(times.keys(), times.values(), label=f"D = {dim}")
            panel.axhline(dense, color=line.get_color(), linestyle="--", linewidth=1)
        ticks = [3, *(n for n in (7, 15, 63, 1024) if n < grid[0]), grid[0]]
        panel.set(title=f"Grid {' x '.join(map(str, grid))}", xlabel="Window on each axis")
        panel.set_xticks(ticks, map(str, ticks))
        panel.set_yticks((0.1, 0.3, 1, 3), ("0.1", "0.3", "1", "3"))
        panel.minorticks_off()
    panels[0].plot([], "--", color="grey", linewidth=1, label="Dense cuDNN")
    panels[0].set_ylabel("Milliseconds")
    panels[0].legend(frameon=False, loc="center left")
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", metavar="SVG", help="draw the times; needs matplotlib")
    parser.add_argument("--verbose", action="store_true", help="print every window's time")
    options, results = parser.parse_args(), {}
    torch.manual_seed(0)
    print_machine()
    for grid in GRIDS:
        for dim in DIMS:
            times, dense = results[grid, dim] = sweep(grid, dim)
            report(grid, dim, times, dense)
            if options.verbose:
                print(" ".join(f"{window}: {ms:.3f}" for window, ms in times.items()))
    if options.chart:
        draw(results, options.chart)
