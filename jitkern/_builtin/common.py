"""What the families share."""

from collections.abc import Sequence
from pathlib import Path

ATTENTION_DTYPES = ("bfloat16", "float16")
DIMS = (64, 128)
BLOCK_SIZES = (64, 128, 256)
RASTER_AXES = ("batch", "t", "h", "w", "head")

# The device code lies inside the package in a wheel, and beside it in a checkout.
_PACKAGE = Path(__file__).parents[1]
SOURCES = (_PACKAGE if (_PACKAGE / "kernels_src").is_dir() else _PACKAGE.parent) / "kernels_src"
WARP_HEADERS = SOURCES / "warp"
HOPPER_HEADERS = SOURCES / "hopper", WARP_HEADERS
BACKWARD_HELPERS = SOURCES / "backward"


def typed(text: str) -> dict[str, str]:
    """A kernel's `args`, from runs of a type and its names: `"*T:16 q k; f32 scale"`."""
    return {name: kind for kind, *names in map(str.split, text.split(";")) for name in names}


def per_axis(names: str, axes: Sequence[str], kind: str = "i64:8") -> dict[str, str]:
    """Arguments such as `q_batch` and `q_head`. By default they are strides of 16-bit tensors."""
    return {f"{name}_{axis}": kind for name in names.split() for axis in axes}


def ceil_div(n: int, divisor: int) -> int:
    return (n + divisor - 1) // divisor
