"""Block-sparse attention beside FlexAttention, and beside cuDNN and FastVideo where installed."""

import argparse
from dataclasses import replace

import block_sparse_peers as peers
import torch
from block_sparse_peers import CUDNN, FASTVIDEO, FLEX, FP8, KPAGE, SPLITS, Case, Problem, plain
from timing import device_ms, portable, print_machine, verdict

from jitkern import ops
from tests.support.gradients import as_tuple

OURS, OURS_8BIT = "jitkern", "jitkern, 8-bit"
PORTABLE, PORTABLE_8BIT, DENSE = "portable", "portable, 8-bit", "cuDNN, dense"
ERROR_BOUNDS = {OURS_8BIT: 0.04, PORTABLE_8BIT: 0.04, FP8: 0.07}

WAN_480P = Case((21, 30, 52), (4, 4, 4), 12, 125)
WAN_720P = Case((21, 45, 80), (4, 4, 4), 40, 144)
BLOCK_128 = Case((21, 45, 80), (4, 4, 8), 40, 72)
BLOCK_256 = Case((21, 45, 80), (4, 8, 8), 40, 36)
LONG = Case((64, 64, 64), (4, 4, 4), 8, 410)

# Multiples of the speed of the better of cuDNN's plain forward and KPage, and of its FP8.
TARGETS = {
    WAN_480P: 1.15,
    replace(WAN_480P, mask="local"): 1.15,
    WAN_720P: 1.15,
    replace(WAN_720P, mask="local"): 1.15,
    BLOCK_128: 1.05,
    LONG: 1.5,
    BLOCK_256: None,
}
TARGETS_8BIT = {WAN_480P: 1.2, WAN_720P: 1.2, BLOCK_128: 1.1, LONG: 1.2}
VIDEO_TARGET = 1.2  # of FastVideo's speed


def ours(p: Problem, precision: str):
    arguments = *p.qkv, p.lists, p.counts, p.sizes
    return lambda: ops.block_sparse_attn_from_indices(*arguments, precision=precision)[0]


def extra_megabytes(run) -> float:
    """The peak of allocated memory during one call, less its results."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = sum(x.nbytes for x in as_tuple(run()))
    return (torch.cuda.max_memory_allocated() - before - results) / 1e6


def race(title, heats, error_of, flops=None, bounds=ERROR_BOUNDS) -> dict[str, float]:
    """Check each contender's error, and time each heat's contenders in turn.

    The clock follows the power that was just drawn, so a slow contender speeds up the next one.
    Those that a target compares therefore have a heat to themselves.
    """
    print(title)
    times = {}
    for contenders in heats:
        errors = {name: error_of(name, run()) for name, run in contenders.items()}
        for name, error in errors.items():
            assert error <= bounds.get(name, 0.005), f"{name} has an error of {error}"
        times |= device_ms(contenders, rounds=5, repeats=3)
        for name, run in contenders.items():
            rate = f"{flops / times[name] / 1e9:4.0f} useful TFLOP/s " if flops else ""
            print(
                f"  {name:19}{times[name]:7.2f} ms {rate}"
                f"{extra_megabytes(run):7.1f} MB extra, error {errors[name]:.4f}"
            )
    return times


def race_on(p: Problem, title, *heats) -> dict[str, float]:
    return race(title, heats, lambda name, out: p.error(out, name == FLEX), p.useful_flops())


def judge(times, name, rivals, target) -> None:
    if best := min((x for x in rivals if x in times), key=times.get, default=None):
        ratio = times[best] / times[name]
        against = f" (target {target}, {verdict(ratio >= target)})" if target else ""
        print(f"  {name}: {ratio:.3f} x {best}{against}")


def edge_tiles(present) -> dict[Case, dict[str, float]]:
    results = {}
    for case, target in TARGETS.items():
        p = Problem(case)
        first = {OURS: ours(p, "16bit")}
        if CUDNN in present and p.block <= 128:
            first |= peers.cudnn(p)
        others = {PORTABLE: portable(first[OURS])}
        if FASTVIDEO in present and p.block == 64:
            others[FASTVIDEO] = peers.fastvideo(p)
        if FLEX in present:
            others[FLEX] = peers.flex(p)
        results[case] = race_on(p, case, first, {OURS_8BIT: ours(p, "8bit")}, others)
        judge(results[case], OURS, [CUDNN, KPAGE], target)
    return results


def whole_blocks(present) -> None:
    for case, target in TARGETS_8BIT.items():
        p = Problem(case, whole_blocks=True)
        first = {OURS_8BIT: ours(p, "8bit")}
        if CUDNN in present:
            first[FP8] = peers.cudnn_fp8(p)
        others = {OURS: ours(p, "16bit")}, {PORTABLE_8BIT: portable(first[OURS_8BIT])}
        judge(race_on(p, f"{case}, whole blocks", first, *others), OURS_8BIT, [FP8], target)


def lengths(present) -> None:
    """A tenth of the blocks each time."""
    for frames, heads in ((8, 32), (16, 16), (32, 8), (64, 4), (128, 2), (256, 1)):
        p = Problem(Case((frames, 64, 64), (4, 4, 4), heads, round(frames * 6.4)))
        both = {OURS: ours(p, "16bit"), OURS_8BIT: ours(p, "8bit")}
        race_on(p, f"{frames * 4096:,} tokens, {heads} heads", both)


def full_map(present) -> None:
    p = Problem(Case((32, 32, 32), (4, 4, 8), 12, 256))
    contenders = {OURS: ours(p, "16bit"), OURS_8BIT: ours(p, "8bit"), DENSE: peers.cudnn_dense(p)}
    race_on(p, "32,768 tokens, 12 heads, a full map", contenders)


def video_case(case: Case, present) -> None:
    p = Problem(case)
    (q, k, v), sizes, gate = p.qkv, p.sizes, torch.randn_like(p.qkv[0])
    arguments = q, k, v, sizes, sizes, case.topk, case.tile, gate
    contenders = {
        OURS: lambda: ops.video_sparse_attn(*arguments),
        OURS_8BIT: lambda: ops.video_sparse_attn(*arguments, precision="8bit"),
    }
    corner = ..., slice(-1, None), slice(4 * p.block), slice(None)
    reference = plain.video_attention(
        q[corner], k[:, -1:], v[:, -1:], sizes, sizes[:4], case.topk, gate[corner]
    )

    def error_of(name, out):
        return ((out[corner] - reference).norm() / reference.norm()).item()

    if FASTVIDEO in present and p.block == 64:
        from fastvideo_kernel import video_sparse_attn

        contenders[FASTVIDEO] = lambda: video_sparse_attn(*arguments)
    # FastVideo rounds its scores to bf16, and so picks a few other blocks.
    bounds = {**ERROR_BOUNDS, FASTVIDEO: 0.2}
    flops = p.useful_flops(plain.coarse_stage(q, k, v, sizes, sizes)[0].topk(case.topk).indices)
    title = f"{case.grid}, blocks of {p.block}, all of video_sparse_attn"
    judge(race(title, [contenders], error_of, flops, bounds), OURS, [FASTVIDEO], VIDEO_TARGET)


def video(present) -> None:
    for case in (WAN_480P, WAN_720P, BLOCK_256, LONG):
        video_case(case, present)


def draw(results, path) -> None:
    from matplotlib import pyplot

    colours = {OURS_8BIT: "#8fc7b2", OURS: "#0b6e4f", CUDNN: "#e09f3e"}
    colours |= dict.fromkeys((FASTVIDEO, FLEX), "#8d99ae")
    cases = WAN_480P, WAN_720P, BLOCK_128, LONG
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(len(cases), figsize=(7.5, 6), layout="constrained")
    for panel, case in zip(axes, cases, strict=True):
        times = results[case]
        if CUDNN in times:
            times[CUDNN] = min(times[CUDNN], times[KPAGE], times[SPLITS])
        names = [name for name in colours if name in times]
        bars = panel.barh(names, [times[x] for x in names], color=[colours[x] for x in names])
        panel.bar_label(bars, fmt="%.3g ms", padding=3)
        panel.set(xticks=[], xmargin=0.15, frame_on=False, ylim=(len(colours) - 0.5, -0.5))
        panel.set_title(str(case), loc="left", fontsize=10, fontweight="bold")
    device = torch.cuda.get_device_name()
    figure.suptitle(f"Block-sparse attention on an {device}; shorter is faster", fontsize=11)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    sections = {x.__name__: x for x in (edge_tiles, whole_blocks, lengths, full_map, video)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", metavar="FILE", help="draw edge_tiles' times into this image")
    parser.add_argument("--only", action="append", choices=sections)
    parser.add_argument("--without", action="append", default=[], choices=[CUDNN, FASTVIDEO, FLEX])
    options = parser.parse_args()
    present = peers.installed() - set(options.without)
    print_machine()
    for name in options.only or sections:
        results = sections[name](present)
        if results and options.chart:
            draw(results, options.chart)


if __name__ == "__main__":
    main()
