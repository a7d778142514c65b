"""A model of four layers, on vLLM's own compile path. It prints a report as JSON."""

import json
import os

import torch
from constants import SCALE
from vllm.compilation.counter import compilation_counter
from vllm.compilation.decorators import support_torch_compile
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import (
    CompilationConfig,
    DeviceConfig,
    SchedulerConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.registry import ModelRegistry

import jitkern

FixFunctionalizationPass.__call__ = lambda self, graph: None  # it names vLLM's CUDA ops


@torch.library.custom_op("toy::attention", mutates_args=["out"])
def attention(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x.flip(0))


@support_torch_compile
class Model(torch.nn.Module):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.randn(4, 16, 16).unbind())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for weight in self.weights:
            torch.ops.toy.attention(x @ weight, out := torch.empty_like(x))
            x = out.relu() * SCALE
        return x


def main():
    torch.manual_seed(0)
    pieces = {"backend": "inductor", "splitting_ops": ["toy::attention"], "cudagraph_mode": "NONE"}
    tokens = int(os.environ.get("TOKENS", 2048))
    config = VllmConfig(
        optimization_level=0,
        device_config=DeviceConfig("cpu"),
        scheduler_config=SchedulerConfig(64, False, max_num_batched_tokens=tokens),
        compilation_config=CompilationConfig(mode=3, compile_sizes=[], **pieces),
    )
    with torch.inference_mode(), set_current_vllm_config(config), set_forward_context({}, config):
        model = Model(vllm_config=config)
        outputs = [model(torch.randn(size, 16)).tolist() for size in (8, 3)]
    info = os.environ.get("INSPECT") and ModelRegistry.models["GPT2LMHeadModel"].inspect_model_cls()
    traces = compilation_counter.num_aot_compiles + compilation_counter.num_inductor_compiles
    print(json.dumps({"outputs": outputs, "traces": traces, "info": repr(info), **jitkern.stats()}))


if __name__ == "__main__":
    main()
