"""The one kind of entry that `torch.compile` needs, and its key."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jitkern._manifest.ecosystems import Row
from jitkern._model.arch import parse_arch
from jitkern._model.key import Key
from jitkern._model.kinds import OBSOLETE, Facts, Kind

# The ops. A kernel's is its own name.
GRAPH, AUTOGRAD_GRAPH = "inductor_graph", "autograd_graph"
CPU_KERNEL, PADDING = "inductor_cpp", "inductor_padding"

VERSIONS = ("torch", "triton", "python", "build", "triton_build")  # the last is new in 0.3.0
TOO_OLD = (
    "by jitkern 0.2.0, which did not note the Python that was traced into a graph or what its "
    "kernels were built with"
)
AGAIN = "Record again in this image, into a new manifest."

_NO_GPU = 0
_LINE = r"\[(\w+)\] ([^:]+): (.*)"
_CODE = "the graph's code"
_SAID_OTHERWISE = ("torch_version", "system_info")  # by the versions and the GPU's name
_LONGEST_TEXT = 600


class Artifact(Kind):
    name, toolchain, backend = "inductor", None, None
    label, listed, noun = "{op} ({constants[id]:.12}, {constants[gpu]})", (), "artifact"
    to_record = "Record this call with JITKERN_RECORD=kernels.json, not in strict mode"
    decisive = (_CODE,)  # the same code at other sizes says more than other code at the same

    def facts(self, recipe: Mapping[str, Any], metadata: Mapping[str, Any]) -> Facts:
        if is_too_old(options := recipe["options"]):
            return {OBSOLETE: f"What is cached was recorded {TOO_OLD}. {AGAIN}"}
        found = {name: options[name] for name in VERSIONS} | {"GPU": recipe["constants"]["gpu"]}
        if not (parts := metadata.get("parts")):
            return found | dict(metadata.get("needs", {}))
        names = sorted(parts, key=lambda name: name.startswith("example_inputs"))
        return found | {name: "{1}\0{0}".format(*parts[name]) for name in names}

    def contrast(self, value: str, other: str) -> str:
        """Of a description such as a tensor's, only the fields that the other does not have."""
        texts = (one.partition("\0")[0].removeprefix("TensorMetadata(") for one in (value, other))
        fields, others = (re.split(r", (?=\w+=)", text) for text in texts)
        return ", ".join(field for field in fields if field not in others)


def parts_of(lines: Sequence[str]) -> dict[str, list[str]]:
    """The hash and the text of each part of a graph's key, from torch's lines that explain it."""
    found = (match.groups() for line in lines if (match := re.match(_LINE, line, re.DOTALL)))
    return {
        _CODE if name == "gm" else name: [hashed[:12], "" if name == "gm" else _plain(text)]
        for hashed, name, text in found
        if not name.startswith(_SAID_OTHERWISE)
    }


def _plain(text: str) -> str:
    return re.sub(r" at 0x\w+", "", text[:_LONGEST_TEXT])  # an address differs in every process


def is_too_old(versions: Row) -> bool:
    return VERSIONS[-1] not in versions


def artifact_key(row: Row) -> Key:
    op, arch = row["op"], parse_arch(row["arch"]) if "arch" in row else _NO_GPU
    options = {"artifact": row["sha256"]} | {name: row[name] for name in VERSIONS if name in row}
    constants = {"id": row["id"], "gpu": row.get("gpu", "no GPU")}
    return Key(op, arch, Artifact.name, op, options, {}, constants)
