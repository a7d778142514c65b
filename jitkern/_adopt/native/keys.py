"""The two kinds of entry that native builds need, and their keys."""

from collections.abc import Mapping
from typing import Any

from jitkern._adopt._shared.targets import ANY_ARCH, words_apart
from jitkern._model.key import Key
from jitkern._model.kinds import Facts, Kind


class NativeBuild(Kind):
    name, toolchain, backend = "native", None, None
    label, listed, noun = "{op} (native, {constants[id]:.12})", (), "build"
    doing, done = "building", "built"
    to_record = "Record this call with JITKERN_RECORD=kernels.json, not in strict mode"

    def facts(self, recipe: Mapping[str, Any], metadata: Mapping[str, Any]) -> Facts:
        found = {"flags": " ".join(metadata.get("flags", ())), **metadata.get("needs", {})}
        found |= {f"variable {name}": x for name, x in metadata.get("variables", {}).items()}
        inputs = metadata.get("inputs", {}).items()
        return found | {f"source file {name.partition('/')[2]}": x for name, x in inputs}

    def contrast(self, value: str, other: str) -> str:
        return words_apart(value, other)


class ToolAnswers(Kind):
    """Text that a stand-in prints, and that nothing runs."""

    name, toolchain, backend, runs_on_host = "native_tools", None, None, False
    label, listed, noun = "what ninja, nvcc and c++ say of themselves", (), "answer"
    to_record = NativeBuild.to_record


TOOLS_KEY = Key(ToolAnswers.name, ANY_ARCH, ToolAnswers.name, ToolAnswers.name, {}, {})
