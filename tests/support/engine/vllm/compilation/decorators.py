from pathlib import Path

from vllm.compilation.backends import CompilerManager


def _model_hash_key(forward):
    return forward.__qualname__


def _try_load_aot_compiled_fn(model, path):
    return CompilerManager().compile_all(None) if Path(path).exists() else None
