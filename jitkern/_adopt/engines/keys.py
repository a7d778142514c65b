"""The one kind of entry that an engine saves for itself, and its key."""

from collections.abc import Mapping
from typing import Any

from jitkern._manifest.ecosystems import Row
from jitkern._model.arch import parse_arch
from jitkern._model.key import Key
from jitkern._model.kinds import Facts, Kind

TRACE, MODEL_INFO = "vllm_trace", "vllm_model_info"
HASHED = "#"  # starts a fact's value that is not to be shown

_NO_GPU = 0


class Saved(Kind):
    name, toolchain, backend = "engine", None, None
    label, listed, noun = "{op} ({constants[model]})", (), "artifact"
    to_record = "Record a start with JITKERN_RECORD=kernels.json"
    decisive = ("model",)

    def facts(self, recipe: Mapping[str, Any], metadata: Mapping[str, Any]) -> Facts:
        named = {"model": recipe["constants"]["model"], "engine": recipe["options"]["engine"]}
        return named | dict(metadata.get("facts", {}))

    def contrast(self, value: str, other: str) -> str:
        return "" if HASHED in (value[:1], other[:1]) else value


def saved_key(row: Row) -> Key:
    op, arch = row["op"], parse_arch(row["arch"]) if "arch" in row else _NO_GPU
    options = {"artifact": row["sha256"], "engine": row["engine"]}
    return Key(op, arch, Saved.name, op, options, {}, {"id": row["id"], "model": row["model"]})
