"""A FastWan request from embeddings to frames, and Wan's steps in the ways that people run them.

The weights are seeded and random. It runs in strict mode, so `jitkern warm` comes first.
"""

import argparse
import copy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from diffusers import FirstBlockCacheConfig, FlowMatchEulerDiscreteScheduler, WanPipeline
from profiles import breakdown, measured, wall_times
from safetensors.torch import save_file
from timing import print_machine
from wan_vae import compiled

import jitkern
from jitkern.integrations.diffusers import (
    enable_pipeline,
    enable_sparse_attention,
    enable_wan_fusions,
)

sys.path.append(str(Path(__file__).parents[2]))
from tests.support import models

VIDEO = {"num_frames": 81, "height": 480, "width": 832}
TOPK = 103  # FastWan's, at that size
LATENT_1_3B, LATENT_5B = (21, 60, 104), (31, 44, 80)
LORA_RANK = 32


def pipeline_of(transformer: torch.nn.Module, vae: torch.nn.Module | None = None) -> WanPipeline:
    scheduler = FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    pipeline = WanPipeline(None, None, vae, scheduler, transformer)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def save_gates(model: torch.nn.Module, file: str) -> None:
    layer = model.blocks[0].attn1.to_q
    weights = {
        f"blocks.{i}.to_gate_compress.{name}": x.cpu()
        for i in range(len(model.blocks))
        for name, x in layer.state_dict().items()
    }
    save_file({name: x.clone() for name, x in weights.items()}, file)


def request(options: argparse.Namespace) -> None:
    model = models.wan(options.device, **models.WAN_1_3B)
    stock = pipeline_of(model, models.wan_vae(options.device, torch.bfloat16))
    prompt = models.wan_inputs(model, 1, (1, 2, 2))["encoder_hidden_states"]

    def twin() -> WanPipeline:
        return pipeline_of(copy.deepcopy(model), copy.deepcopy(stock.vae))

    def runner(pipeline: WanPipeline, output: str = "pt") -> Callable[[], object]:
        settings = {"num_inference_steps": 3, "guidance_scale": 1.0, "output_type": output}
        return lambda: pipeline(prompt_embeds=prompt, **VIDEO, **settings).frames

    pipelines = {"stock VAE, two patches": twin(), "stock": stock}
    pipelines |= {"enable_pipeline": twin(), "enable_pipeline, 8bit": twin()}
    with tempfile.NamedTemporaryFile(suffix=".safetensors") as gates:
        save_gates(model, gates.name)
        patch = enable_pipeline(pipelines["enable_pipeline"], gates=gates.name)
        enable_pipeline(pipelines["enable_pipeline, 8bit"], accuracy="8bit", gates=gates.name)
        enable_wan_fusions(transformer := pipelines["stock VAE, two patches"].transformer)
        enable_sparse_attention(transformer, topk=TOPK, gates=gates.name)
    if options.compile:
        pipelines["stock, compiled"] = pipeline_of(copy.deepcopy(model), compiled(stock.vae))
        pipelines["stock, compiled"].transformer.compile_repeated_blocks()

    print(f"A FastWan request, {VIDEO}")
    for name in sorted(pipelines, key=lambda name: name != "enable_pipeline"):
        print(f"  first request, {name}: {measured(runner(pipelines[name]))[0]:.0f} ms", flush=True)
    print(patch.report())
    wall_times({name: runner(one) for name, one in pipelines.items()}, options.rounds)
    print(f"  ms on the device: {breakdown(runner(pipelines['enable_pipeline']))}")
    print("With the frames copied to NumPy")
    wall_times({name: runner(pipelines[name], "np") for name in list(pipelines)[:3:2]}, 1)


def timesteps(options: argparse.Namespace) -> None:
    model = models.wan(options.device, **models.WAN_5B)
    one = models.wan_inputs(model, 1, LATENT_5B)
    frames, tokens = LATENT_5B[0], LATENT_5B[1] * LATENT_5B[2] // 4
    each = one | {"timestep": one["timestep"].repeat(1, frames * tokens)}
    each["timestep"][:, :tokens] = 0  # the first frame is the given image
    steps = {"one timestep": lambda: models.denoise(model, one)}
    steps["one for each token"] = lambda: models.denoise(model, each)
    for sparsity in (None, 0.8):
        print(f"A Wan 2.2 5B step on {LATENT_5B}, sparsity {sparsity}")
        with enable_pipeline(pipeline_of(model), sparsity=sparsity):
            steps["one for each token"]()
            wall_times(steps, options.rounds)


def add_lora(model: torch.nn.Module) -> None:
    from peft import LoraConfig

    layers = ["to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]
    model.add_adapter(LoraConfig(r=LORA_RANK, target_modules=layers, init_lora_weights=False))


def offload(model: torch.nn.Module) -> None:
    device = model.device
    model.cpu().enable_group_offload(device, offload_type="leaf_level", use_stream=True)


CHANGES = {
    "nothing": lambda model: None,
    "a LoRA": add_lora,
    "fp8 storage": lambda model: model.enable_layerwise_casting(
        torch.float8_e4m3fn, torch.bfloat16
    ),
    "a cache hook": lambda model: model.enable_cache(FirstBlockCacheConfig(threshold=-1)),
    "offloading": offload,
}


def changes(options: argparse.Namespace) -> None:
    original = models.wan(options.device, **models.WAN_1_3B)
    inputs = models.wan_inputs(original, 1, LATENT_1_3B)
    for name, change in CHANGES.items():
        change(model := copy.deepcopy(original))

        def step(model: torch.nn.Module = model) -> torch.Tensor:
            with model.cache_context("cond"):
                return models.denoise(model, inputs)

        stock, stock_ms = step(), measured(step)[0]
        with enable_pipeline(pipeline_of(model)) as patch:
            error, ms = models.relative_error(step(), stock), measured(step)[0]
        left = [row.part for row in patch.report().rows if row.implementation == "diffusers"]
        print(f"A dense Wan 1.3B step with {name}: stock {stock_ms:.0f} ms, jitkern {ms:.0f} ms")
        print(f"  {error:.4f} from stock; left to diffusers: {left}", flush=True)


BENCHMARKS = {one.__name__: one for one in (request, timesteps, changes)}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", choices=BENCHMARKS)
parser.add_argument("--compile", action="store_true", help="time stock under torch.compile too")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--device", default="cuda")

if __name__ == "__main__":
    options = parser.parse_args()
    jitkern.configure(strict=True)
    print_machine()
    for name in [options.only] if options.only else BENCHMARKS:
        BENCHMARKS[name](options)
