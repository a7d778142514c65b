"""Routed attention: its speed beside comfy-kitchen's, and its error on a vision transformer."""

import argparse
import importlib.util
import math
import sys
from functools import partial
from pathlib import Path

import precision
import torch
from timing import device_ms, print_machine, verdict

from jitkern import ops
from jitkern.ops._routed.blocks import tile_order

sys.path.append(str(Path(__file__).parents[2]))
from tests.support import routed as rule
from tests.support.block_sparse import top_map

SHAPES, THRESHOLDS = [(32760, 12), (75600, 40)], (0.8, 1.0, 1.3)
LEADS, MOST_ADDED = {"16bit": 1.55, "8bit": 2.1}, 1.10
PATCHES = 128  # along each side of the photograph


def error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def on_a_map(q, k, v, chosen, bits="16bit"):
    """`block_sparse_attn` on BSHD tensors, which are padded now."""
    tokens = q.shape[1]
    padded = [torch.nn.functional.pad(x, (0, 0, 0, 0, 0, -tokens % 64)) for x in (q, k, v)]
    sizes = (tokens - torch.arange(0, tokens, 64, device="cuda", dtype=torch.int32)).clamp(max=64)
    heads_first = (x.transpose(1, 2) for x in padded)
    return partial(ops.block_sparse_attn, *heads_first, chosen, sizes, precision=bits)


def check_against_comfy():
    from comfy_kitchen.backends.eager.sol_attn import sol_attn

    problem = rule.smooth("cuda", 8000, 2, 128)
    for threshold in THRESHOLDS:
        theirs = sol_attn(*problem, tau=threshold)
        errors = [
            error(ops.routed_attention(*problem, threshold=threshold, precision=bits), theirs)
            for bits in LEADS
        ]
        print(
            f"From comfy-kitchen's eager sol_attn at {threshold}: {errors[0]:.4f}, {errors[1]:.4f}"
        )


def speed(_):
    if has_comfy := importlib.util.find_spec("comfy_kitchen"):
        from comfy_kitchen import sol_attn

        check_against_comfy()
    for tokens, heads in SHAPES:
        q, k, v = rule.smooth("cuda", tokens, heads, 128)
        for threshold in THRESHOLDS:
            run = partial(ops.routed_attention, q, k, v, threshold=threshold)
            chosen = rule.route(q.transpose(1, 2), k.transpose(1, 2), threshold)[0]
            contenders = {bits: partial(run, precision=bits) for bits in LEADS}
            if has_comfy:
                contenders["comfy-kitchen"] = partial(sol_attn, q, k, v, tau=threshold)
            exact = rule.reference(q[:, :1024, :1], k[:, :, :1], v[:, :, :1], threshold)[0]
            errors = {name: error(f()[:, :1024, :1], exact) for name, f in contenders.items()}
            assert errors["16bit"] < 0.01 and errors["8bit"] < 0.05, errors
            contenders |= {f"map, {bits}": on_a_map(q, k, v, chosen, bits) for bits in LEADS}
            order = "16bit", "map, 16bit", "8bit", "map, 8bit", "comfy-kitchen"
            # The clock follows the power just drawn, so short turns would favour some contenders.
            repeats = 150 if heads < 20 else 12
            times = device_ms({x: contenders[x] for x in order if x in contenders}, 3, repeats)
            density = float(run(return_density=True)[1])
            print(f"{list(q.shape)} at {threshold}, {density:.1%}:", end=" ")
            print(", ".join(f"{name} {ms:.3f}" for name, ms in times.items()))
            for bits, target in LEADS.items():
                lead = times.get("comfy-kitchen", math.nan) / times[bits]
                added = times[bits] / times[f"map, {bits}"]
                print(
                    f"  {bits}: {lead:.2f} x, {verdict(lead >= target)}; {added:.3f} of the map's "
                    f"time, {verdict(added <= MOST_ADDED)}; error {errors[bits]:.4f}"
                )


def accuracy(options):
    """The mean over the layers of the error from dense attention."""
    model, pixels = precision.load(options.model, PATCHES)
    layers = [
        [x.transpose(1, 2).bfloat16() for x in qkv]
        for _, qkv in precision.activations(model, pixels)
    ]
    raster = torch.arange(PATCHES**2, device="cuda")
    orders = {"raster": raster, "tiles": tile_order(raster, (0, 1, PATCHES, PATCHES, 1, 8, 8))}
    print("Order, threshold, density; the error when routed, in 8 bits, and of top-k")
    for name, order in orders.items():
        for threshold in (0, 0.5, 1, 1.5):
            rows = []
            for layer in layers:
                q, k, v = (x[:, order] for x in layer)
                dense = ops.attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
                run = partial(ops.routed_attention, q, k, v, threshold=threshold)
                out, density = run(return_density=True)
                scores = rule.route(q.transpose(1, 2), k.transpose(1, 2))[1]
                best = top_map(scores, round(float(density) * scores.shape[-1]))
                results = out, run(precision="8bit"), on_a_map(q, k, v, best)()[0].transpose(1, 2)
                rows.append([float(density), *(error(x, dense) for x in results)])
            print(f"{name:8}{threshold:4}", *(f"{x:8.3f}" for x in torch.tensor(rows).mean(0)))


if __name__ == "__main__":
    parts = {"speed": speed, "accuracy": accuracy}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--model", default=precision.MODEL, help="a name or a folder")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print_machine()
    for name in [options.only] if options.only else parts:
        parts[name](options)
