"""Backward passes beside those of cuDNN, FastVideo and NATTEN, where they are installed."""

import argparse
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import block_sparse_peers as peers
import neighborhood
import torch
from block_sparse import BLOCK_128, LONG, OURS, PORTABLE, WAN_480P, WAN_720P, judge, race
from block_sparse_peers import CUDNN, FASTVIDEO, KPAGE, Problem, plain
from timing import device_ms, portable, print_machine

from jitkern import ops
from tests.support.gradients import BOUND, leaves

NATTEN, EVERY_ROW = "NATTEN", "jitkern, every row"

# Multiples of the peer's speed.
BLOCK_TARGETS = {
    WAN_480P: 1.1,
    replace(WAN_480P, mask="local"): 1.1,
    WAN_720P: 1.1,
    replace(WAN_720P, mask="local"): 1.1,
    BLOCK_128: 1.05,
    LONG: 1.05,
}
VIDEO_TARGET = 1.6
WINDOW_TARGETS = {"ltx2": 2} | dict.fromkeys(("flux", "flux-stride", "hunyuan", "hunyuan-stride"))


def backward_of(function, tensors, d_out):
    """The backward pass alone, of one forward pass."""
    out = function(*(tensors := leaves(tensors)))
    return partial(torch.autograd.grad, out, tensors, d_out, retain_graph=True)


def worst_error(found, expected) -> float:
    pairs = zip(found, expected, strict=True)
    return max(((x.float() - y).norm() / y.float().norm()).item() for x, y in pairs)


def block_case(case, present) -> dict[str, float]:
    """dO is zero in the queries' padding, as it is in a model, except for EVERY_ROW."""
    p = Problem(case)
    everywhere = torch.randn_like(p.qkv[0])
    d_out = everywhere * p.real[:, None]

    def attend(*qkv):
        return ops.block_sparse_attn_from_indices(*qkv, p.lists, p.counts, p.sizes)[0]

    first = {OURS: backward_of(attend, p.qkv, d_out)}
    others = {PORTABLE: portable(first[OURS])}
    expected = dict.fromkeys((OURS, PORTABLE, CUDNN, KPAGE), p.last_gradients(d_out))
    if not p.real.all():
        others[EVERY_ROW] = backward_of(attend, p.qkv, everywhere)
        expected[EVERY_ROW] = p.last_gradients(everywhere)
    if CUDNN in present:
        first |= peers.cudnn_backward(p, d_out)

    def error_of(name, found):
        return worst_error([x[0, -1] for x in found], expected[name])

    return race(case, (first, others), error_of)


def blocks(present) -> None:
    for case, target in BLOCK_TARGETS.items():
        judge(times := block_case(case, present), OURS, [CUDNN], target)
        judge(times, OURS, [KPAGE], None)  # which leaves out the inversion of its lists


def video(present) -> None:
    p = Problem(case := WAN_480P)
    gate, d_out = (torch.randn_like(p.qkv[0]) * p.real[:, None] for _ in range(2))
    tensors, settings = leaves([*p.qkv, gate]), (p.sizes, p.sizes, case.topk)

    def both_passes(attend):
        return torch.autograd.grad(
            attend(*tensors[:3], *settings, case.tile, tensors[3]), tensors, d_out
        )

    contenders = {OURS: partial(both_passes, ops.video_sparse_attn)}
    if FASTVIDEO in present:
        from fastvideo_kernel import video_sparse_attn

        contenders[FASTVIDEO] = partial(both_passes, video_sparse_attn)
    last = leaves([x[:, -1:] for x in tensors], torch.float32)
    out = plain.video_attention(*last[:3], *settings, last[3], dtype=gate.dtype)
    expected = torch.autograd.grad(out, last, d_out[:, -1:].float())

    def error_of(name, found):
        return worst_error([x[:, -1:] * p.real[:, None] for x in found], expected)

    title = f"{case.grid}, video_sparse_attn with a gate, forward and backward"
    # FastVideo rounds its scores to bf16, and so picks a few other blocks.
    times = race(title, [contenders], error_of, bounds={OURS: BOUND, FASTVIDEO: 0.3})
    judge(times, OURS, [FASTVIDEO], VIDEO_TARGET)


def fastest_natten(name, tensors, d_out, options):
    """With the best of its Hopper configurations, token permutation included."""
    import natten

    calls = {}
    for tiles in natten.get_bwd_configs_for_cutlass_hopper_fna(*leaves(tensors)):
        tuning = dict(zip(("backward_q_tile_shape", "backward_kv_tile_shape"), tiles, strict=True))
        attend = partial(getattr(natten, name), backend="hopper-fna", **options, **tuning)
        calls[str(tiles)] = backward_of(attend, tensors, d_out)
    times = device_ms(calls, rounds=1, repeats=1)
    return calls[min(times, key=times.get)]


def window_case(case) -> dict[str, float]:
    """Each is checked against the last contender, which is NATTEN if that is installed."""
    name, options = f"na{len(case.grid)}d", {"kernel_size": case.window, "stride": case.stride}
    shape = 1, *case.grid, case.heads, case.dim
    *tensors, d_out = torch.randn(4, *shape, dtype=torch.bfloat16, device="cuda")
    contenders = {OURS: backward_of(partial(getattr(ops, name), **options), tensors, d_out)}
    if find_spec("natten"):
        contenders[NATTEN] = fastest_natten(name, tensors, d_out, options)
    expected = [*contenders.values()][-1]()

    def error_of(name, found):
        return worst_error(found, expected)

    return race(case[:5], [contenders], error_of, bounds=dict.fromkeys(contenders, BOUND))


def windows(present) -> None:
    for label, target in WINDOW_TARGETS.items():
        judge(window_case(neighborhood.CASES[label]), OURS, [NATTEN], target)


if __name__ == "__main__":
    sections = {x.__name__: x for x in (blocks, video, windows)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=sections)
    options = parser.parse_args()
    torch.manual_seed(0)
    print_machine()
    for section in options.only or sections:
        sections[section](peers.installed())
