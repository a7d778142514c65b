"""A model of two layers on SGLang's own compile path and, on a GPU, two of SGLang's Triton kernels.

SGLang's watch for late loads is armed before the kernels run. It prints a report as JSON.
"""

import json
import os
import sys
from types import SimpleNamespace

import torch
from constants import SCALE

import jitkern

# Its CUDA extension is built for one release of torch, and only CUDA graphs need this of it.
sys.modules["sglang.srt.model_executor.runner_backend_utils.weak_ref_tensor"] = SimpleNamespace(
    weak_ref_tensors=None
)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.library.custom_op("toy::attention", mutates_args=["out"])
def attention(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x.flip(0))


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def model():
    from sglang.srt.compilation.backend import SGLangBackend
    from sglang.srt.compilation.compilation_config import CompilationConfig

    config, weight = CompilationConfig([], compiler="inductor"), random(16, 16)
    config.add_split_op("toy.attention.default")

    @torch.compile(backend=lambda graph, inputs: SGLangBackend(config, ())(graph, inputs))
    def forward(x):
        torch.ops.toy.attention.default(x @ weight, out := torch.empty_like(x))
        return (out @ weight).relu() * SCALE

    first = random(8, 16)
    torch._dynamo.mark_dynamic(first, 0)
    return [forward(x).tolist() for x in (first, random(3, 16))]


def kernels(batch):
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd
    from sglang.kernels.ops.diffusion.activation.silu_mul_bitexact import (
        fused_packed_silu_mul_bitexact,
    )

    length, splits, half = 37, 8, torch.bfloat16
    q, k, v = (
        random(n, heads, 128, dtype=half) for n, heads in ((batch, 8), *[(batch * length, 2)] * 2)
    )
    starts = torch.arange(batch + 1, device=DEVICE, dtype=torch.int32) * length
    slots, used = torch.arange(batch * length, device=DEVICE), torch.ones_like(starts)
    partial = random(batch, 8, splits, 128), random(batch, 8, splits)
    out = torch.empty_like(q)
    decode_attention_fwd(q, k, v, out, starts, slots, *partial, used, splits, 0.1, 1.0, 1.0)
    # The second call replays the launch that the first one made.
    gated = [fused_packed_silu_mul_bitexact(out.view(1, batch, -1)) for _ in range(2)]
    return [x.float().sum().item() for x in (out, *gated)]


def main():
    from sglang.srt.utils import triton_load_watch

    torch.manual_seed(0)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    triton_load_watch.install()
    with torch.no_grad():
        outputs = model()
        triton_load_watch.mark_serving_started()
        if DEVICE == "cuda":
            outputs += [kernels(int(n)) for n in os.environ.get("BATCHES", "1 7 16 33").split()]
    print(json.dumps({"outputs": outputs, **jitkern.stats()}))


if __name__ == "__main__":
    main()
