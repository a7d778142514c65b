"""`ops.attention` beside PyTorch, and beside SageAttention and comfy-kitchen where installed."""

import argparse
import importlib.util
from functools import partial

import torch
from timing import device_ms, host_us, print_machine, verdict
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from jitkern import ops

# The shape, the keys that are masked, and each precision's target: a lead over a peer.
CASES = {
    "Wan 480p": ((1, 12, 32760, 128), 0, (1.2, "cuDNN"), (1.2, "Sage")),
    "Wan 720p": ((1, 40, 75600, 128), 0, (1.15, "cuDNN"), (1.2, "Sage")),
    "CogVideoX": ((2, 48, 17776, 64), 0, (1.15, "cuDNN"), (1.15, "Sage")),
    "FLUX": ((1, 24, 4608, 128), 0, (1.05, "cuDNN"), (1.15, "cuDNN")),
    "Wan 480p, masked": ((1, 12, 32760, 128), 300, (0.98, "no mask"), (0.98, "no mask, 8bit")),
}
PRECISIONS = {"16bit": 0.005, "8bit": 0.045}  # and the most error of each
LEAST_LEAD = 0.95
TEXT_KEYS = 512


def cudnn(q, k, v, mask=None):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return sdpa(q, k, v, mask)


def peers(q, k, v, mask):
    found = {"cuDNN": partial(cudnn, q, k, v, mask)}
    if importlib.util.find_spec("sageattention") and mask is None:
        from sageattention import sageattn_qk_int8_pv_fp8_cuda_sm90 as sage

        found["Sage"] = partial(sage, q, k, v, qk_quant_gran="per_warp")
    if importlib.util.find_spec("comfy_kitchen") and mask is None:
        from comfy_kitchen import int8_attention

        found["comfy-kitchen"] = partial(int8_attention, q, k, v)
    return found


def ours(*problem, **options):
    return {
        bits: partial(ops.attention, *problem, **options, precision=bits) for bits in PRECISIONS
    }


def inputs(batch, heads, queries, dim, keys=None):
    lengths = queries, keys or queries, keys or queries
    return [torch.randn(batch, heads, n, dim, dtype=torch.bfloat16, device="cuda") for n in lengths]


def check(contenders, q, k, v, mask=None, is_causal=False):
    """Against fp32, on the first rows of the last head."""
    wide = (x[-1:, -1:].float() for x in (q[:, :, :1024], k, v))
    exact = sdpa(*wide, mask, is_causal=is_causal)
    for name, run in contenders.items():
        error = (run()[-1:, -1:, :1024] - exact).norm() / exact.norm()
        assert error < PRECISIONS.get(name, 0.06), f"{name} is off by {error:.3f}"


def timed(contenders, work):
    """Long enough for the GPU to throttle as it would in use, and no longer."""
    return device_ms(contenders, *(3, 1) if work > 1e13 else (3, 8) if work > 1e11 else (5, 20))


def models():
    for title, (shape, masked, *targets) in CASES.items():
        q, k, v = inputs(*shape)
        mask = (torch.arange(shape[2], device="cuda") < shape[2] - masked).view(1, 1, 1, -1)
        problem = q, k, v, mask if masked else None
        contenders = ours(*problem) | peers(*problem)
        check(contenders, *problem)
        if masked:
            contenders |= dict(
                zip(("no mask", "no mask, 8bit"), ours(q, k, v).values(), strict=True)
            )
        times = timed(contenders, work := q.numel() * shape[2])
        print(f"{title}, {list(shape)}:", ", ".join(f"{x} {ms:.3f}" for x, ms in times.items()))
        for bits, (target, peer) in zip(PRECISIONS, targets, strict=True):
            lead = times.get(peer, torch.nan) / times[bits]
            rate = 4 * work / times[bits] / 1e9
            print(f"  {bits}: {rate:.0f} TFLOP/s, {lead:.3f} x {peer}, {verdict(lead >= target)}")


def lengths():
    print("Lead over PyTorch's own choice, in 16 and in 8 bits, with 24 heads or as many as fit")
    kinds = {"self": {}, "causal": {"is_causal": True}, "text": {}}
    worst = torch.inf
    for dim in (64, 128):
        print(f"{f'D = {dim}':>8}", *(f"{kind:>12}" for kind in kinds))
        for tokens in (256, 512, 1000, 1536, 2048, 3000, 4096, 8192, 16384, 32768, 131072):
            cells = []
            for kind, options in kinds.items():
                heads = 24 if kind == "text" else min(24, 2**18 // tokens)
                problem = inputs(1, heads, tokens, dim, TEXT_KEYS if kind == "text" else None)
                contenders = ours(*problem, **options)
                check(contenders, *problem, **options)
                contenders["torch"] = partial(sdpa, *problem, **options)
                is_long = tokens > 8192 and kind != "text"
                times = device_ms(contenders, 3, 2 if is_long else 9, is_short=not is_long)
                leads = [times["torch"] / times[bits] for bits in PRECISIONS]
                worst = min(worst, *leads)
                cells.append(f"{leads[0]:7.2f}{leads[1]:5.2f}")
            print(f"{tokens:8}", *cells)
    print(f"The least is {worst:.3f}, {verdict(worst >= LEAST_LEAD)}")
    tiny = inputs(1, 1, 256, 128)
    times = host_us({"jitkern": partial(ops.attention, *tiny), "torch": partial(sdpa, *tiny)})
    print("Host time of a call:", ", ".join(f"{name} {us:.1f} us" for name, us in times.items()))


@torch.no_grad()
def main() -> None:
    parts = {"models": models, "lengths": lengths}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    torch.manual_seed(0)
    print_machine()
    for name, part in parts.items():
        if only in (None, name):
            part()


if __name__ == "__main__":
    main()
