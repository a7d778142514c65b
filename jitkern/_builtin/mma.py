"""What the declarations of the `mma.sync` attention kernels share."""

from typing import Any

from jitkern._builtin.common import ATTENTION_DTYPES, DIMS, SOURCES, WARP_HEADERS, typed

# Those with no faster way to multiply.
ARCHS = 80, 86, 87, 89, 120, 121

# By their bits. Values in INT8 are typed as unsigned, as block_quantise.py says.
OPERANDS = {16: typed("*T:16 k v"), 8: typed("*i8:16 k; *u8:16 v")}


def _options(values: dict[str, Any]) -> dict[str, Any]:
    """Shared memory holds the queries, and two stages of keys and of values."""
    shared_bytes = (values["QUERIES"] + 4 * values["KEYS"]) * values["DIM"] * values["BITS"] // 8
    # A warp takes 32 queries, but in 8 bits two warps could not hide each other's softmax.
    threads = 128 if values["BITS"] == 8 else values["QUERIES"]
    return {"threads": threads, "shared_bytes": shared_bytes}


def declared(bits: int, queries: list[int], **sizes: int) -> dict[str, Any]:
    """The keywords of a `Kernel`. A KV tile has as many bytes in either precision."""
    constants = {"DIM": DIMS, "BITS": [bits], "KEYS": [512 // bits]}
    return {
        "dtypes": ATTENTION_DTYPES,
        "tiles": [{"QUERIES": count} for count in queries],
        "constants": constants | {name: [size] for name, size in sizes.items()},
        "archs": ARCHS,
        "include_dirs": [SOURCES / "mma", WARP_HEADERS],
        "options": _options,
    }
