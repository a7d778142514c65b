"""What the families share."""

from pathlib import Path

ATTENTION_DTYPES = ("bfloat16", "float16")
DIMS = (64, 128)
BLOCK_SIZES = (64, 128, 256)
RASTER_AXES = ("batch", "t", "h", "w", "head")

# The device code lies inside the package in a wheel, and beside it in a checkout.
_PACKAGE = Path(__file__).parents[1]
SOURCES = (_PACKAGE if (_PACKAGE / "kernels_src").is_dir() else _PACKAGE.parent) / "kernels_src"
HOPPER_HEADERS = SOURCES / "hopper"
BACKWARD_HELPERS = SOURCES / "backward"


def ceil_div(n: int, divisor: int) -> int:
    return (n + divisor - 1) // divisor
