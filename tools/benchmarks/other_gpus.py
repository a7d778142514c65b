"""The `mma.sync` kernels of sm_80 to sm_121, beside peers that use the same instruction.

On a GPU that is not one of those, it passes for sm_80, whose PTX is then assembled for it.
"""

import argparse
import tempfile
from functools import partial

import attention as dense
import block_sparse as sparse
import precision
import pytest
import torch
from block_sparse_peers import Problem
from timing import device_ms, print_machine, verdict
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from jitkern import ops
from jitkern._builtin import mma
from tests.support import older_ptx
from tests.support.attention import at_any_length

FLASH, COMFY = "FlashAttention-2", "comfy-kitchen"
MODELS = {name: dense.CASES[name][0] for name in ("Wan 480p", "CogVideoX", "FLUX")}


def flash(q, k, v, **options):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return sdpa(q, k, v, **options)


def judge(what, lead, target):
    print(f"  {what}: {lead:.3f} x (target {target}, {verdict(lead >= target)})")


def models(_):
    for title, shape in MODELS.items():
        problem = dense.inputs(*shape)
        contenders = dense.ours(*problem) | {FLASH: partial(flash, *problem)}
        contenders |= {x: run for x, run in dense.peers(*problem, None).items() if x == COMFY}
        dense.check(contenders, *problem)
        times = device_ms(contenders, 3, 3)
        print(f"{title}, {list(shape)}:", ", ".join(f"{x} {ms:.3f}" for x, ms in times.items()))
        judge(f"16 bits over {FLASH}", times[FLASH] / times["16bit"], 1)
        if COMFY in times and title == "Wan 480p":
            judge(f"8 bits over {COMFY}", times[COMFY] / times["8bit"], 1.1)


def blocks(_):
    p, (q, k, v) = Problem(sparse.WAN_480P), dense.inputs(*MODELS["Wan 480p"])
    contenders = {bits: sparse.ours(p, bits) for bits in dense.PRECISIONS}
    for bits, run in contenders.items():
        assert p.error(run()) < dense.PRECISIONS[bits]
    times = device_ms(contenders | {FLASH: partial(flash, q, k, v)}, 5, 3)
    flops = dict.fromkeys(contenders, p.useful_flops()) | {FLASH: 4 * q.numel() * k.shape[2]}
    rates = {name: flops[name] / ms / 1e9 for name, ms in times.items()}
    print(f"{sparse.WAN_480P}, beside dense attention on that video")
    for name, ms in times.items():
        print(f"  {name:17}{ms:7.3f} ms {rates[name]:4.0f} useful TFLOP/s")
    judge(f"16 bits over {FLASH}", rates["16bit"] / rates[FLASH], 1)
    judge("8 bits over 16", rates["8bit"] / rates["16bit"], 1.1)


def lengths(_):
    print(f"Lead over {FLASH} in 16 and in 8 bits, with 24 heads")
    kinds = {"self": {}, "causal": {"is_causal": True}, "text": {}}
    for dim in (64, 128):
        print(f"{f'D = {dim}':>8}", *(f"{kind:>12}" for kind in kinds))
        for tokens in (256, 1000, 2048, 4096, 8192):
            cells = []
            for kind, options in kinds.items():
                keys = dense.TEXT_KEYS if kind == "text" else None
                problem = dense.inputs(1, 24, tokens, dim, keys)
                contenders = dense.ours(*problem, **options)
                dense.check(contenders, *problem, **options)
                peer = {FLASH: partial(flash, *problem, **options)}
                times = device_ms(contenders | peer, 3, 5, is_short=True)
                cells.append("".join(f"{times[FLASH] / times[bits]:6.2f}" for bits in contenders))
            print(f"{tokens:8}", *cells)


def accuracy(options):
    print(f"{'Relative L2 error in 8 bits':28}    dense   sparse")
    for cases in (precision.hard_data(), precision.activations(*precision.load(options.model))):
        for title, tensors in cases:
            qkv = [x.bfloat16() for x in tensors]
            exact = precision.reference(*qkv)
            results = ops.attention(*qkv, precision="8bit"), precision.sparse(*qkv, "8bit")
            errors = ((out[0] - exact).norm() / exact.norm() for out in results)
            print(f"{title:28}", *(f"{error:8.4f}" for error in errors))


@torch.no_grad()
def main() -> None:
    parts = {part.__name__: part for part in (models, blocks, lengths, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name or a folder")
    options = parser.parse_args()
    torch.manual_seed(0)
    print_machine()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        if int("{}{}".format(*torch.cuda.get_device_capability())) not in mma.ARCHS:
            older_ptx.pass_for(80, patch, f"{folder}/cache")
        at_any_length(patch)  # which shows where the op should stop taking our kernels
        for name in options.only or parts:
            parts[name](options)


if __name__ == "__main__":
    main()
