from pathlib import Path

from vllm.compilation.backends import CompilerManager


def _model_hash_key(forward):
    return forward.__qualname__


def _try_load_aot_compiled_fn(model, path):
    if not Path(path).exists():
        return None
    (manager := CompilerManager()).initialize_cache("folder")
    return int(Path(manager.cache[0]["graph_handle"][1]).read_text())
