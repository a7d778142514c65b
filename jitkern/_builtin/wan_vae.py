"""The kernels of Wan's VAE: what lies between two convolutions, and Hopper's convolution."""

from typing import Any

from jitkern._builtin.common import ATTENTION_DTYPES, HOPPER_HEADERS, SOURCES, typed
from jitkern._declare.declaration import Family, families
from jitkern._declare.kernel import Kernel
from jitkern._model.signature import TensorMap

OP = "wan_vae"
DTYPES = (*ATTENTION_DTYPES, "float32")
WIDTHS = (128, 256, 512, 1024)  # a variant takes any number of channels up to its own
PATCH_WIDTH = 16

families[OP] = Family()

CONV_INPUT = Kernel(
    OP,
    source=SOURCES / "wan" / "wan_vae.py",
    entry="conv_input",
    args=typed(
        "*T:16 x bias residual gamma earlier total out latest; "
        "i32 has_bias has_residual has_gamma has_earlier has_total has_silu frames height width; "
        "i32:8 channels; i32 history split zoom out_width out_pixels"
    ),
    dtypes=DTYPES,
    tiles=[{"PIXELS": 4096 // width, "WIDTH": width} for width in WIDTHS],
    options={"num_warps": 4},
)


def _hopper_options(values: dict[str, Any]) -> dict[str, Any]:
    return {"threads": 128 * (values["CONSUMERS"] + 1), "shared_bytes": 226 << 10}


def _is_built(values: dict[str, Any]) -> bool:
    """A chunk is 64 bytes. In 16 bits, cuDNN is as fast on multiples of 128 channels."""
    is_wide = values["dtype"] == "float32"
    return bool(
        values["CHUNK"] == (16 if is_wide else 32) and (is_wide or values["COLUMNS"] != 128)
    )


HOPPER_CONV = Kernel(
    OP,
    source=SOURCES / "wan" / "wan_conv_sm90.cu",
    entry="conv::conv",
    args={
        "x": TensorMap("T", (1, 1, "HALO_ROWS", PATCH_WIDTH + 2, "CHUNK"), swizzle=64),
        "weight": TensorMap("T", (1, 1, 3, "COLUMNS", "CHUNK"), swizzle=64),
        **typed("*T:16 out; i32 frames height width channels depth inputs tiles; *i32 counter"),
    },
    dtypes=DTYPES,
    tiles=[
        {"COLUMNS": columns, "CONSUMERS": groups, "ROWS": 2, "HALO_ROWS": 8 * groups + 2}
        for columns, groups in ((32, 3), (96, 3), (96, 2), (128, 2), (160, 2))
    ],
    constants={"CHUNK": [16, 32]},
    where=_is_built,
    archs="sm_90",
    include_dirs=HOPPER_HEADERS,
    options=_hopper_options,
)
