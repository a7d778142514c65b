"""Wan's VAE in diffusers with seeded random weights, stock and with `enable_wan_vae`.

It runs in strict mode, so `jitkern warm --op enable_wan_vae` comes first.
"""

import argparse
import copy
import sys
from functools import partial
from pathlib import Path

import torch
from profiles import breakdown, wall_times
from timing import print_machine

import jitkern
from jitkern.integrations.diffusers import enable_wan_vae

sys.path.append(str(Path(__file__).parents[2]))
from tests.support import models

VERSIONS = {"2.1": ({}, (81, 480, 832)), "2.2": (models.WAN_2_2_VAE, (121, 704, 1280))}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
CHECKED_FRAMES = 9


def channels_last(vae: torch.nn.Module) -> torch.nn.Module:
    vae = copy.deepcopy(vae)
    for weight in vae.parameters():
        if weight.dim() > 3:
            layout = torch.channels_last_3d if weight.dim() == 5 else torch.channels_last
            weight.data = weight.data.contiguous(memory_format=layout)
    return vae


def compiled(vae: torch.nn.Module) -> torch.nn.Module:
    torch._dynamo.config.recompile_limit = 64  # its graph breaks, and its blocks share their code
    vae = channels_last(vae)
    for coder in (vae.encoder, vae.decoder):
        coder.compile(dynamic=False)
    return vae


@torch.no_grad()
def compare(options: argparse.Namespace) -> None:
    config, size = VERSIONS[options.version]
    frames, height, width = options.video or size
    stock = models.wan_vae(options.device, DTYPES[options.dtype], **config)
    sides = (n // stock.spatial_compression_ratio for n in (height, width))
    shape = (3, frames, height, width) if options.encode else (stock.z_dim, 1 + frames // 4, *sides)
    x = torch.randn(1, *shape, device=options.device).bfloat16().to(stock.dtype)
    start = x[:, :, : CHECKED_FRAMES if options.encode else 1 + CHECKED_FRAMES // 4]
    if options.tiled:
        stock.enable_tiling()

    def run(vae: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        return vae.encode(x).latent_dist.mode() if options.encode else vae.decode(x).sample

    vaes = {"stock": stock} | ({"stock, compiled": compiled(stock)} if options.compile else {})
    enable_wan_vae(vaes.setdefault("jitkern", copy.deepcopy(stock)))
    what = f"{'encode' if options.encode else 'decode'} {frames}x{height}x{width}"
    print(f"Wan {options.version}, {what}, {options.dtype}{', tiled' * options.tiled}")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = run(copy.deepcopy(stock).float(), start.float())
    for name, vae in vaes.items():
        result = run(vae, x if "compiled" in name else start)  # or it would compile twice
        error = models.relative_error(result[:, :, : exact.shape[2]], exact)
        print(f"  {name}: {error:.5f} from fp32, over {CHECKED_FRAMES} frames", flush=True)
    del exact, result
    wall_times({name: partial(run, vae, x) for name, vae in vaes.items()}, options.rounds)
    for name, vae in {
        "stock, channels last": channels_last(stock),
        "jitkern": vaes["jitkern"],
    }.items():
        print(f"  ms on the device, {name}: {breakdown(partial(run, vae, x))}", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--version", choices=VERSIONS, default="2.1")
parser.add_argument("--dtype", choices=DTYPES, default="bf16")
parser.add_argument("--encode", action="store_true", help="time the encoder, not the decoder")
parser.add_argument("--tiled", action="store_true")
parser.add_argument("--compile", action="store_true", help="time stock under torch.compile too")
parser.add_argument("--video", type=int, nargs=3, metavar=("FRAMES", "HEIGHT", "WIDTH"))
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--device", default="cuda")

if __name__ == "__main__":
    jitkern.configure(strict=True)
    print_machine()
    compare(parser.parse_args())
