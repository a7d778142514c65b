"""The host time that each provided function adds to the op that it calls.

Run it with JITKERN_PROVIDE=all. The tensors are so small that the GPU never holds the host up.
"""

from functools import partial

import fastvideo_kernel
import natten
import sageattention
import torch
import vsa
from fastvideo_kernel.block_sparse_attn_256 import block_sparse_attn_256_bshd
from timing import host_us, print_machine, verdict

from jitkern import ops

MOST_US = 5


def pairs() -> dict[str, tuple[partial, partial]]:
    bhsd = list(torch.randn(3, 1, 2, 256, 128, dtype=torch.bfloat16, device="cuda"))
    bshd = [x.transpose(1, 2).contiguous() for x in bhsd]
    grid = [x.unflatten(1, (4, 8, 8)) for x in bshd]
    sizes, one_size = (torch.full([256 // n], n, device="cuda").int() for n in (64, 256))
    block_map = torch.ones(1, 2, 4, 4, dtype=torch.bool, device="cuda")
    blocks, one_block = (block_map, sizes), (block_map[..., :1, :1].contiguous(), one_size)
    video = sizes, sizes, 2, (4, 4, 4)
    dense = partial(ops.attention, *bhsd, precision="8bit")
    sparse = partial(ops.video_sparse_attn, *bhsd, *video)
    return {
        "natten.na3d": (partial(natten.na3d, *grid, 3), partial(ops.na3d, *grid, 3)),
        "sageattn, HND": (partial(sageattention.sageattn, *bhsd), dense),
        "sageattn, NHD": (partial(sageattention.sageattn, *bshd, "NHD"), dense),
        "vsa.video_sparse_attn": (partial(vsa.video_sparse_attn, *bhsd, *video[1:]), sparse),
        "video_sparse_attn": (partial(fastvideo_kernel.video_sparse_attn, *bhsd, *video), sparse),
        "video_sparse_attn_bshd": (
            partial(fastvideo_kernel.video_sparse_attn_bshd, *bshd, *video),
            sparse,
        ),
        "block_sparse_attn": (
            partial(fastvideo_kernel.block_sparse_attn, *bhsd, *blocks),
            partial(ops.block_sparse_attn, *bhsd, *blocks),
        ),
        "block_sparse_attn_256_bshd": (
            partial(block_sparse_attn_256_bshd, *bshd, *one_block),
            partial(ops.block_sparse_attn, *bhsd, *one_block),
        ),
    }


def main() -> None:
    print_machine()
    for name, (provided, op) in pairs().items():
        us = host_us({"provided": provided, "op": op}, rounds=61, calls=40)
        added = us["provided"] - us["op"]
        print(f"{name}: {us['op']:.1f} µs {added:+.1f}, {verdict(added <= MOST_US)}")


if __name__ == "__main__":
    main()
