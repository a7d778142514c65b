"""What vLLM knows of a model's class. Without it, vLLM starts a process to find out."""

import pickle
from typing import Any

from jitkern._adopt._shared.patching import Original
from jitkern._adopt.engines.code import digests
from jitkern._adopt.engines.keys import MODEL_INFO
from jitkern._adopt.engines.slots import Slot

_REGISTRY = "vllm.model_executor.models.registry"


def _slot(model: Any, module_hash: str) -> Slot:
    return Slot(MODEL_INFO, model.class_name, [model.module_name, module_hash], gpu={}, facts={})


def _load(original: Original, model: Any, module_hash: str) -> Any:
    """Never from vLLM's own folder, where it would outlive an edit to a base class."""
    slot = _slot(model, module_hash)
    for entry in slot.fresh():
        slot.record(entry)
        return pickle.loads(entry.cubin)
    return slot.lacking(slot.why or "No start of this model was recorded.")


def _save(original: Original, model: Any, info: Any, module_hash: str) -> None:
    code = digests(["vllm", model.module_name])
    _slot(model, module_hash).save(pickle.dumps(info), code)


WRAPPED: dict[str, Original] = {
    f"{_REGISTRY}:_LazyRegisteredModel._load_modelinfo_from_cache": _load,
    f"{_REGISTRY}:_LazyRegisteredModel._save_modelinfo_to_cache": _save,
}
