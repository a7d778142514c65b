"""Block-sparse and video sparse attention beside FlexAttention, and FastVideo where installed."""

import argparse
import math
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from timing import device_ms, portable, print_machine, verdict
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import jitkern
from jitkern import ops

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import block_sparse as plain

DIM = 128
# Grid, tile, heads, topk, and for each mask the target as a multiple of the best peer's speed.
CASES = [
    ((21, 30, 52), (4, 4, 4), 12, 125, {"random": 1.10, "local": 1.15}),
    ((21, 45, 80), (4, 4, 4), 40, 144, {"random": 1.10, "local": 1.15}),
    ((21, 45, 80), (4, 8, 8), 40, 36, {"random": 1.35}),
]
WHOLE_TARGET = 1.2
OURS, PORTABLE, FASTVIDEO, FLEX = "jitkern", "jitkern, portable", "FastVideo", "FlexAttention"

compiled_flex = torch.compile(flex_attention, dynamic=False)


def make_map(mask, tiles, heads, topk):
    """The top-k of normal scores, less the distance between tiles if the mask is local."""
    places = torch.cartesian_prod(*(torch.arange(n, device="cuda") for n in tiles)).float()
    scores = torch.randn(1, heads, len(places), len(places), device="cuda")
    return plain.top_map(scores - torch.cdist(places, places) * (mask == "local"), topk)


def flex_contender(q, k, v, idx, num, block):
    """With no mask for the padding, which flatters it."""
    idx = idx.clamp(min=0)
    mask = BlockMask.from_kv_blocks(
        torch.zeros_like(num), idx.clone(), num, idx, BLOCK_SIZE=block, compute_q_blocks=False
    )
    options = {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4} if block == 64 else None
    return lambda: compiled_flex(q, k, v, block_mask=mask, kernel_options=options)


def extra_megabytes(run) -> float:
    """The peak of allocated memory during one call, less the output."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = run()
    return (torch.cuda.max_memory_allocated() - before - out.nbytes) / 1e6


def report(title, contenders, target, flops) -> dict[str, float]:
    times = device_ms(contenders, rounds=3, repeats=3)
    best_peer = min((times[name] for name in (FASTVIDEO, FLEX) if name in times), default=None)
    goals = {OURS: (best_peer, target, "the best peer"), PORTABLE: (times.get(FLEX), 1, FLEX)}
    print(title)
    for name, ms in times.items():
        line = f"  {name:18}{ms:7.2f} ms {flops / ms / 1e9:4.0f} useful TFLOP/s"
        line += f" {extra_megabytes(contenders[name]):7.1f} MB extra"
        peer_ms, goal, peer = goals.get(name, (None, None, None))
        if peer_ms:
            line += (
                f", {peer_ms / ms:.2f} x {peer} (target {goal}, {verdict(peer_ms >= goal * ms)})"
            )
        print(line, flush=True)
    return times


def attention_contenders(q, k, v, block_map, sizes, peers):
    block = k.shape[2] // len(sizes)
    idx, num = ops.map_to_index(block_map)
    contenders = {OURS: lambda: ops.block_sparse_attn_from_indices(q, k, v, idx, num, sizes)[0]}
    contenders[PORTABLE] = portable(contenders[OURS])
    if FASTVIDEO in peers and block == 64:
        from fastvideo_kernel._C.fastvideo_kernel_ops import block_sparse_fwd

        contenders[FASTVIDEO] = lambda: block_sparse_fwd(q, k, v, idx, num, sizes)[0]
    if FLEX in peers:
        contenders[FLEX] = flex_contender(q, k, v, idx, num, block)
    for name, run in contenders.items():
        seen = torch.full_like(sizes, block) if name == FLEX else sizes
        plain.assert_accurate(*plain.sample(run(), q, k, v, block_map, seen))
    return contenders


def pipeline_contenders(q, k, v, sizes, topk, tile, peers):
    gate = torch.randn_like(q)
    problem = q, k, v, sizes, sizes, topk, tile, gate
    contenders = {OURS: lambda: ops.video_sparse_attn(*problem)}
    out = contenders[OURS]()
    corner = ..., slice(-1, None), slice(4 * math.prod(tile)), slice(None)
    reference = plain.video_attention(
        q[corner], k[:, -1:], v[:, -1:], sizes, sizes[:4], topk, gate[corner]
    )
    plain.assert_accurate(out[corner], reference)
    if FASTVIDEO in peers and math.prod(tile) == 64:
        from fastvideo_kernel import video_sparse_attn

        contenders[FASTVIDEO] = lambda: video_sparse_attn(*problem)
        # It rounds its scores to bf16, and so picks a few other blocks.
        assert (contenders[FASTVIDEO]()[corner] - reference).norm() < 0.2 * reference.norm()
    return contenders


def measure(grid, tile, heads, topk, targets, peers) -> dict[str, dict[str, float]]:
    metadata = ops.build_vsa_metadata(grid, tile)
    sizes, block = metadata["variable_block_sizes"], metadata["max_block_size"]
    qkv = torch.randn(3, 1, heads, len(sizes) * block, DIM, dtype=torch.bfloat16, device="cuda")
    # FastVideo's block means need the padding to be zero.
    q, k, v = qkv.mul_(plain.real_rows(sizes, block)[:, None])

    def useful_flops(block_map):
        return 4 * block * DIM * (block_map.sum((0, 1, 2)) * sizes).sum().item()

    case, results = f"{grid}, blocks of {block}", {}
    for mask, target in targets.items():
        block_map = make_map(mask, metadata["num_tiles"], heads, topk)
        flops = useful_flops(block_map)
        contenders = attention_contenders(q, k, v, block_map, sizes, peers)
        results[f"{case}, {mask}"] = report(f"{case}, {mask}", contenders, target, flops)
    flops = useful_flops(plain.top_map(plain.coarse_stage(q, k, v, sizes, sizes)[0], topk))
    contenders = pipeline_contenders(q, k, v, sizes, topk, tile, peers)
    report(f"{case}, all of video_sparse_attn", contenders, WHOLE_TARGET, flops)
    return results


def draw(results, path, device) -> None:
    from matplotlib import pyplot

    colours = {OURS: "#0b6e4f", PORTABLE: "#8fc7b2", FASTVIDEO: "#e09f3e", FLEX: "#8d99ae"}
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(len(results), figsize=(7.5, 6), layout="constrained")
    for panel, (case, times) in zip(axes, results.items(), strict=True):
        bars = panel.barh(list(times), list(times.values()), color=[colours[x] for x in times])
        panel.bar_label(bars, fmt="%.2f ms", padding=3)
        panel.set(xticks=[], xmargin=0.15, frame_on=False, ylim=(len(colours) - 0.5, -0.5))
        panel.set_title(case, loc="left", fontsize=10, fontweight="bold")
    figure.suptitle(f"Block-sparse attention on an {device}; shorter is faster", fontsize=11)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", metavar="FILE", help="draw the times into this image")
    parser.add_argument("--without", action="append", default=[], choices=[FASTVIDEO, FLEX])
    options = parser.parse_args()
    peers = {FASTVIDEO, FLEX} - set(options.without)
    if not find_spec("fastvideo_kernel") or jitkern.device_info().arch != 90:
        peers.discard(FASTVIDEO)
    torch.manual_seed(0)
    print_machine()
    results = {}
    for case in CASES:
        results |= measure(*case, peers)
    if options.chart:
        draw(results, options.chart, torch.cuda.get_device_name())


if __name__ == "__main__":
    main()
