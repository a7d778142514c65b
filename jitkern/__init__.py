"""An in-process JIT cache for GPU kernels. The public API is the names in `__all__`.

PYTEST_DONT_REWRITE, or pytest would warn that `jitkern.pth` has imported this before it could.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from jitkern._base import environment as _environment

__version__ = "0.3.0"

if TYPE_CHECKING:
    from jitkern._adopt.cupy.adoption import adopt_cupy as adopt_cupy
    from jitkern._adopt.cute.adoption import adopt_cute as adopt_cute
    from jitkern._adopt.inductor.adoption import adopt_inductor as adopt_inductor
    from jitkern._adopt.native.adoption import adopt_native as adopt_native
    from jitkern._adopt.others.adoption import watch_others as watch_others
    from jitkern._adopt.triton.adoption import adopt_triton as adopt_triton
    from jitkern._base.errors import CacheMiss as CacheMiss
    from jitkern._base.errors import CompileError as CompileError
    from jitkern._base.errors import CompilerMissing as CompilerMissing
    from jitkern._base.errors import DriverError as DriverError
    from jitkern._base.errors import JitkernError as JitkernError
    from jitkern._base.metrics import Event as Event
    from jitkern._base.metrics import prometheus as prometheus
    from jitkern._base.metrics import stats as stats
    from jitkern._base.metrics import subscribe as subscribe
    from jitkern._base.settings import configure as configure
    from jitkern._cuda.device_cache import device_cache as device_cache
    from jitkern._cuda.devices import canonicalize_device as canonicalize_device
    from jitkern._cuda.devices import device_info as device_info
    from jitkern._declare.kernel import Kernel as Kernel
    from jitkern._declare.preload import preload as preload
    from jitkern._declare.variant import Variant as Variant
    from jitkern._model.signature import TensorMap as TensorMap
    from jitkern._warm.warming import WarmResult as WarmResult
    from jitkern._warm.warming import warm as warm

# Imported on first use, because pytest imports this package in every suite for the plugin.
_MODULES = {
    "_adopt.cupy.adoption": "adopt_cupy",
    "_adopt.cute.adoption": "adopt_cute",
    "_adopt.inductor.adoption": "adopt_inductor",
    "_adopt.native.adoption": "adopt_native",
    "_adopt.others.adoption": "watch_others",
    "_adopt.triton.adoption": "adopt_triton",
    "_cuda.device_cache": "device_cache",
    "_cuda.devices": "canonicalize_device device_info",
    "_base.errors": "CacheMiss CompileError CompilerMissing DriverError JitkernError",
    "_declare.kernel": "Kernel",
    "_base.metrics": "Event prometheus stats subscribe",
    "_declare.preload": "preload",
    "_base.settings": "configure",
    "_model.signature": "TensorMap",
    "_declare.variant": "Variant",
    "_warm.warming": "WarmResult warm",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'jitkern' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"jitkern.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# `jitkern.pth` imports this package at start-up for what follows.
for _variable in _environment.PATH_VARIABLES:
    _environment.anchor(_variable)
if os.environ.get("JITKERN_ADOPT"):
    import_module("jitkern._adopt._shared.startup").watch()
if os.environ.get(_environment.PROVIDE):
    import_module("jitkern.integrations._provided.finder").install()
if os.environ.get(_environment.BACKENDS):
    import_module("jitkern.integrations._comfy_kitchen").watch()
