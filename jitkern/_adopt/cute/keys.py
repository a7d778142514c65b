"""The kind of entry that CuTe DSL needs: a compiled module, as MLIR's bytecode."""

from collections.abc import Mapping
from typing import Any

from jitkern._adopt._shared.targets import words_apart
from jitkern._model.kinds import Facts, Kind


class CuteModule(Kind):
    name, toolchain, backend = "cute", None, None
    label, listed, noun = "{op} (CuTe DSL, {constants[id]:.12})", (), "kernel"
    to_record = "Record this call with JITKERN_RECORD=kernels.json, not in strict mode"

    def facts(self, recipe: Mapping[str, Any], metadata: Mapping[str, Any]) -> Facts:
        found = {"the traced code": metadata.get("trace", "")[:12], **metadata.get("needs", {})}
        return found | {"flags": " ".join(metadata.get("flags", ()))}

    def contrast(self, value: str, other: str) -> str:
        return words_apart(value, other)
