"""Neighbourhood attention beside dense cuDNN attention, and NATTEN where it is installed."""

import math
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from timing import device_ms, portable, print_machine, verdict
from torch.nn.attention import SDPBackend, sdpa_kernel

import jitkern
from jitkern import ops

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.neighborhood import (
    KEY_TILE,
    QUERY_TILE,
    assert_accurate,
    from_tiles,
    inputs,
    sample,
    tile_inputs,
)

# Grid, heads, head size, window, and the target in milliseconds on an H100.
CASES = [
    ((31, 136, 192), 4, 64, (11, 11, 11), 6.3),
    ((121, 128, 192), 4, 64, (11, 11, 11), 23.5),
    ((69, 64, 96), 8, 64, (3, 5, 5), 1.0),
    ((18, 32, 48), 16, 64, (3, 7, 7), 0.28),
    ((31, 68, 96), 4, 64, (15, 15, 15), None),
    ((31, 68, 96), 4, 128, (11, 11, 11), None),
]
TILED_ALLOWANCE = 1.25
DENSE_SHAPE = (1, 16, 16384)  # batch, heads, tokens


def natten_contender(tiled, grid, window):
    """NATTEN's Hopper kernel alone. It works on fna3d's layout, so no permutation is counted."""
    from natten._libnatten import hopper_na3d_forward

    q, k, v = (x.nan_to_num() for x in tiled)  # it multiplies the padding too
    q_shape, kv_shape = (
        [-(-n // side) * side for n, side in zip(grid, tile, strict=True)]
        for tile in (QUERY_TILE, KEY_TILE)
    )
    stride = dilation = (1, 1, 1)
    problem = window, stride, dilation, (False,) * 3, 1.0, q_shape, kv_shape, grid
    return lambda: hopper_na3d_forward(q, k, v, *problem, QUERY_TILE, KEY_TILE, 0)[0]


def measure(grid, heads, dim, window, target) -> None:
    q, k, v = inputs(1, grid, heads, dim, torch.bfloat16, "cuda")
    tiled = tile_inputs(q, k, v)
    contenders = {
        "jitkern": lambda: ops.neighborhood_attention_3d(q, k, v, window, scale=1),
        "jitkern fna3d": lambda: ops.fna3d(*tiled, shape=grid, window=window),
    }
    contenders |= {f"{name}, portable": portable(run) for name, run in contenders.items()}
    if find_spec("natten") and dim == 64 and jitkern.device_info().arch == 90:
        contenders["NATTEN"] = natten_contender(tiled, grid, window)
    for run in contenders.values():
        out = run()
        out = out if out.shape == q.shape else from_tiles(out, grid)
        assert_accurate(*sample(out, q, k, v, window, 1))

    dense = torch.randn(3, *DENSE_SHAPE, dim, dtype=torch.bfloat16, device="cuda")
    contenders["dense"] = lambda: torch.nn.functional.scaled_dot_product_attention(*dense)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        times = device_ms(contenders, rounds=3, repeats=5)
    dense_rate = 4 * dense[0].numel() * DENSE_SHAPE[-1] / times.pop("dense") / 1e9

    print(f"grid {grid}, {heads} heads of {dim}, window {window}; dense {dense_rate:.0f} TFLOP/s")
    targets = {"jitkern": target, "jitkern fna3d": target and target * TILED_ALLOWANCE}
    for name, ms in times.items():
        rate = 4 * q.numel() * math.prod(window) / ms / 1e9
        line = (
            f"  {name:24}{ms:8.3f} ms {rate:4.0f} useful TFLOP/s, {rate / dense_rate:.2f} of dense"
        )
        if "NATTEN" in times:
            line += f", {times['NATTEN'] / ms:.1f} x NATTEN"
        if limit := targets.get(name):
            line += f" (target {limit:.3g} ms, {verdict(ms <= limit)})"
        print(line)


if __name__ == "__main__":
    torch.manual_seed(0)
    print_machine()
    for case in CASES:
        measure(*case)
