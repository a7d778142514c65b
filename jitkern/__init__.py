"""An in-process JIT cache for GPU kernels. The public API is the names in `__all__`."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from jitkern._adopt.triton.adoption import adopt_triton
    from jitkern._device_cache import device_cache
    from jitkern._devices import canonicalize_device, device_info
    from jitkern._errors import CacheMiss, CompileError, CompilerMissing, DriverError, JitkernError
    from jitkern._kernel import Kernel
    from jitkern._metrics import Event, stats, subscribe
    from jitkern._preload import preload
    from jitkern._settings import configure
    from jitkern._signature import TensorMap
    from jitkern._variant import Variant
    from jitkern._warm.warming import WarmResult, warm

__all__ = [
    "CacheMiss",
    "CompileError",
    "CompilerMissing",
    "DriverError",
    "Event",
    "JitkernError",
    "Kernel",
    "TensorMap",
    "Variant",
    "WarmResult",
    "adopt_triton",
    "canonicalize_device",
    "configure",
    "device_cache",
    "device_info",
    "preload",
    "stats",
    "subscribe",
    "warm",
]

# Imported on first use, because pytest imports this package in every suite for the plugin.
_MODULES = {
    "_adopt.triton.adoption": "adopt_triton",
    "_device_cache": "device_cache",
    "_devices": "canonicalize_device device_info",
    "_errors": "CacheMiss CompileError CompilerMissing DriverError JitkernError",
    "_kernel": "Kernel",
    "_metrics": "Event stats subscribe",
    "_preload": "preload",
    "_settings": "configure",
    "_signature": "TensorMap",
    "_variant": "Variant",
    "_warm.warming": "WarmResult warm",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'jitkern' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"jitkern.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
