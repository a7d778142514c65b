"""The one kind of entry that `torch.compile` needs, and its key."""

from jitkern._manifest.ecosystems import Row
from jitkern._model.arch import parse_arch
from jitkern._model.key import NO_DTYPE, NO_TILE, Key
from jitkern._model.kinds import Kind

# The ops. A kernel's is its own name.
GRAPH, AUTOGRAD_GRAPH = "inductor_graph", "autograd_graph"
CPU_KERNEL, PADDING = "inductor_cpp", "inductor_padding"

VERSIONS = ("torch", "triton", "python", "build", "triton_build")  # the last is new in 0.3.0
TOO_OLD = (
    "by jitkern 0.2.0, which did not note the Python that was traced into a graph or what its "
    "kernels were built with"
)
_NO_GPU = 0


class Artifact(Kind):
    name, toolchain, backend, is_artifact = "inductor", None, None, True
    label, listed, noun = "{op} ({constants[id]:.12}, {constants[gpu]})", (), "artifact"
    to_record = "Record this call with JITKERN_RECORD=kernels.json, not in strict mode"


def is_too_old(versions: Row) -> bool:
    return VERSIONS[-1] not in versions


def artifact_key(row: Row) -> Key:
    return Key(
        op=row["op"],
        dtype=NO_DTYPE,
        tile=NO_TILE,
        arch=parse_arch(row["arch"]) if "arch" in row else _NO_GPU,
        compiler=Artifact.name,
        function=row["op"],
        args=(),
        constants={"id": row["id"], "gpu": row.get("gpu", "no GPU")},
        types={},
        options={"artifact": row["sha256"]} | {name: row[name] for name in VERSIONS if name in row},
        files={},
    )
