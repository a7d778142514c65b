"""The kind of entry that CuPy needs, and its key."""

from collections.abc import Mapping

from jitkern._manifest.ecosystems import Row
from jitkern._model.key import NO_DTYPE, NO_TILE, Key
from jitkern._model.kinds import DeclaredCuda

SOURCE = "kernel.cu"


class Module(DeclaredCuda):
    name, backend = "cupy", "jitkern._adopt.cupy.backend"
    label, listed = "{op} (CuPy, {arch})", ()
    to_record = "Record this call with JITKERN_RECORD=kernels.json"


def cupy_key(row: Row, files: Mapping[str, str], arch: int) -> Key:
    return Key(
        op=row["op"],
        dtype=NO_DTYPE,
        tile=NO_TILE,
        arch=arch,
        compiler=Module.name,
        function=row["op"],
        args=(),
        constants={},
        types={},
        # CuPy's headers lay out the arguments, so another version's entry must never serve.
        options={"flags": row["flags"], "names": row.get("names", []), "cupy": row["cupy"]},
        files=dict(files),
    )
