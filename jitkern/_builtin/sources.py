"""Where the device code lies: inside the package in a wheel, and beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]

SOURCES = (_PACKAGE if (_PACKAGE / "kernels_src").is_dir() else _PACKAGE.parent) / "kernels_src"
HOPPER_HEADERS = SOURCES / "hopper"
