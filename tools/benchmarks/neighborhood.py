"""Neighbourhood attention beside NATTEN, where that is installed. Each takes the plain layout."""

import argparse
import math
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from timing import device_ms, portable, print_machine, verdict

from jitkern import ops

sys.path.append(str(Path(__file__).parents[2]))
from tests.support.neighborhood import (
    assert_accurate,
    from_tiles,
    inputs,
    sample,
    settings,
    tile_inputs,
)


class Case(NamedTuple):
    grid: tuple[int, ...]
    heads: int
    dim: int
    window: int | tuple[int, ...]
    stride: int | tuple[int, ...] = 1
    target: float | None = None  # in milliseconds, on an H100


CASES = {
    "ltx2": Case((31, 136, 192), 4, 64, 11, target=6.3),
    "ltx2-long": Case((121, 128, 192), 4, 64, 11, target=23.5),
    "ltx2-5": Case((69, 64, 96), 8, 64, (3, 5, 5), target=1.0),
    "ltx2-7": Case((18, 32, 48), 16, 64, (3, 7, 7), target=0.28),
    "window-15": Case((31, 68, 96), 4, 64, 15, target=3.0),
    "window-11": Case((31, 68, 96), 4, 128, 11),
    "sequence": Case((65536,), 16, 128, 2048, target=2.2),
    "flux": Case((256, 256), 24, 128, 80, target=13.0),
    "flux-stride": Case((256, 256), 24, 128, 80, 16, target=8.8),
    "image": Case((256, 256), 8, 64, 7, target=0.14),
    "hunyuan": Case((30, 48, 80), 24, 128, (18, 24, 24), target=45),
    "hunyuan-stride": Case((30, 48, 80), 24, 128, (18, 24, 24), (16, 8, 8), target=25),
}
# From NATTEN: the output's relative L2 error, and the largest error of its log-sum-exp.
MOST_ERROR, MOST_LSE_ERROR = 0.005, 0.001


def fastest_natten(name: str, tensors, options):
    """NATTEN's call with the best of its Hopper configurations, token permutation included."""
    import natten

    calls = {}
    for (q_tile, kv_tile), schedule in natten.get_configs_for_cutlass_hopper_fna(*tensors):
        tuning = {"q_tile_shape": q_tile, "kv_tile_shape": kv_tile, "kernel_schedule": schedule}
        call = partial(getattr(natten, name), *tensors, backend="hopper-fna", **options, **tuning)
        calls[str(tuning)] = call
    times = device_ms(calls, rounds=1, repeats=3)
    return calls[min(times, key=times.get)]


def compare(ours, theirs) -> None:
    (out, lse), (their_out, their_lse) = ours(return_lse=True), theirs(return_lse=True)
    error = (out.float() - their_out).norm() / their_out.float().norm()
    lse_error = (lse - their_lse).abs().max()
    print(f"  from NATTEN: relative L2 error {error:.4f}, largest error of lse {lse_error:.1e}")
    assert error < MOST_ERROR and lse_error < MOST_LSE_ERROR


def measure(case: Case) -> None:
    grid, name = case.grid, f"na{len(case.grid)}d"
    q, k, v = tensors = inputs(1, grid, case.heads, case.dim, torch.bfloat16, "cuda")
    window = [size for _, size in settings(grid, case.window)]
    options = {"kernel_size": window, "stride": case.stride, "scale": 1.0}
    ours = partial(getattr(ops, name), q, k, v, **options)
    contenders = {name: ours, "portable": portable(ours)}
    if case.stride == 1 and all(size % 2 for size in window):
        missing = 3 - len(grid)
        views = [x.view(1, *[1] * missing, *x.shape[1:]) for x in tensors]
        contenders["neighborhood_attention_3d"] = lambda: ops.neighborhood_attention_3d(
            *views, [1] * missing + window, scale=1
        ).view_as(q)
        if not missing:
            contenders["fna3d"] = partial(
                ops.fna3d, *tile_inputs(*tensors), shape=grid, window=window
            )
    if find_spec("natten"):
        contenders["NATTEN"] = fastest_natten(name, tensors, options)
        compare(ours, contenders["NATTEN"])
    for contender, run in contenders.items():
        out = from_tiles(run(), grid) if contender == "fna3d" else run()
        assert_accurate(*sample(out, q, k, v, window, 1, case.stride))

    times = device_ms(contenders, rounds=3, repeats=5)
    for contender, ms in times.items():
        rate = 4 * q.numel() * math.prod(window) / ms / 1e9
        line = f"  {contender:26}{ms:8.3f} ms {rate:4.0f} useful TFLOP/s"
        if "NATTEN" in times:
            line += f", {times['NATTEN'] / ms:.2f} x NATTEN"
        if case.target and contender in (name, "neighborhood_attention_3d"):
            line += f" (target {case.target} ms, {verdict(ms <= case.target)})"
        print(line)


def measure_merge(shape=(1, 65536, 24, 128)) -> None:
    outputs = list(torch.randn(2, *shape, dtype=torch.bfloat16, device="cuda"))
    lse_tensors = list(torch.randn(2, *shape[:-1], device="cuda"))

    def eager():
        lse = torch.logaddexp(*lse_tensors)
        parts = zip(outputs, lse_tensors, strict=True)
        return sum(out * (own - lse).exp()[..., None] for out, own in parts).bfloat16(), lse

    contenders = {"jitkern": partial(ops.merge_attentions, outputs, lse_tensors), "eager": eager}
    torch.testing.assert_close(*(run() for run in contenders.values()))
    print(f"merge_attentions, two parts of {list(shape)}")
    for name, ms in device_ms(contenders).items():
        print(f"  {name:26}{ms:8.3f} ms {3 * outputs[0].nbytes / ms / 1e9:.2f} TB/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*CASES, "merge"], default=[*CASES, "merge"])
    options = parser.parse_args()
    torch.manual_seed(0)
    print_machine()
    for label in options.only:
        if label == "merge":
            measure_merge()
        else:
            print(f"{label}: {CASES[label]}")
            measure(CASES[label])
