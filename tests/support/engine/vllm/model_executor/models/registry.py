from dataclasses import dataclass


@dataclass
class _ModelInfo:
    is_text_generation_model: bool


@dataclass
class _LazyRegisteredModel:
    module_name: str
    class_name: str

    def _load_modelinfo_from_cache(self, module_hash):
        return "stale"

    def _save_modelinfo_to_cache(self, info, module_hash):
        pass
