"""The kind of entry that CuPy needs, and its key."""

import re
from collections.abc import Mapping

from jitkern._manifest.ecosystems import Row
from jitkern._model.key import Key
from jitkern._model.kinds import DeclaredCuda

SOURCE = "kernel.cu"

_ARCH_FLAG = re.compile(r"\s*(-arch|--gpu-architecture)\b")


class Module(DeclaredCuda):
    name, backend = "cupy", "jitkern._adopt.cupy.backend"
    label, listed = "{op} (CuPy, {arch})", ()
    needs_installed_compiler = True
    to_record = "Record this call with JITKERN_RECORD=kernels.json"


def cupy_key(row: Row, files: Mapping[str, str], arch: int) -> Key:
    # CuPy's headers lay out the arguments, so another version's entry must never serve.
    options = {"flags": row["flags"], "names": row.get("names", []), "cupy": row["cupy"]}
    options |= {"edited_headers": row["edited_headers"]} if "edited_headers" in row else {}
    if any(map(_ARCH_FLAG.match, row["flags"])):
        options["arch"] = "the GPU's"  # else it is a key under which 0.2.0 let the flag win
    return Key(row["op"], arch, Module.name, row["op"], options, dict(files))
