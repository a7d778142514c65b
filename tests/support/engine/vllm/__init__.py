"""Stands for vLLM: the functions that jitkern wraps, called in its order. A trace is a number."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from torch._dynamo.aot_compile import AOTCompiledFunction

from vllm.compilation import backends, decorators
from vllm.model_executor.models import registry

__version__ = "0.0"


@dataclass
class Config:
    max_num_batched_tokens: int
    parallel_config = SimpleNamespace(rank=0, data_parallel_index=0)


def start(kind, tokens):
    registered = registry._LazyRegisteredModel(kind.__module__, kind.__name__)
    if inspected := registered._load_modelinfo_from_cache("hash") is None:
        registered._save_modelinfo_to_cache(registry._ModelInfo(True), "hash")
    model, path = kind(), str(Path("trace").absolute())
    model.vllm_config = Config(tokens)
    if traced := (output := decorators._try_load_aot_compiled_fn(model, path)) is None:
        if tokens != 2048:  # which is in the key of its graphs
            torch.compile(lambda x: x @ x)(torch.ones(2, 2))
        _save(output := model.forward(1), path)
    return {"output": output, "traced": traced, "inspected": inspected}


def _save(output, path):
    """The output goes into a piece, which the trace does not hold."""
    (manager := backends.CompilerManager()).compile_all(output)
    backend = SimpleNamespace(vllm_backend=SimpleNamespace(compiler_manager=manager))

    class Saved(AOTCompiledFunction):
        def __init__(self):
            sources = SimpleNamespace(inlined_sources=())
            self._artifacts = SimpleNamespace(compiled_fn=backend, source_info=sources)

        @classmethod
        def serialize(cls, *args):
            return SimpleNamespace(serialized_data=b"trace")

    Saved().save_compiled_function(f"{path}.1.tmp")
    Path("piece").unlink()
