"""Triton's CUDA driver, without the C compiler that it runs as soon as it is made."""

import dataclasses
import sys
from typing import Any

from triton.backends import backends
from triton.backends.driver import GPUDriver
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, CudaUtils

from jitkern._adopt._shared.patching import Patches
from jitkern._cuda import driver

# By Triton's names for them.
_PROPERTIES = {
    "max_shared_mem": driver.MAX_SHARED_BYTES,
    "max_num_regs": driver.MAX_REGISTERS,
    "multiprocessor_count": driver.MULTIPROCESSOR_COUNT,
    "warpSize": driver.WARP_SIZE,
    "sm_clock_rate": driver.CLOCK_RATE,
    "mem_clock_rate": driver.MEMORY_CLOCK_RATE,
    "mem_bus_width": driver.MEMORY_BUS_WIDTH,
}


class _Utilities:
    """Builds Triton's C module only for what needs it. Libraries often ask for properties alone."""

    _built: Any = None

    def get_device_properties(self, ordinal: int) -> dict[str, int]:
        device = driver.query("cuDeviceGet", ordinal)
        return {
            name: driver.query("cuDeviceGetAttribute", number, device)
            for name, number in _PROPERTIES.items()
        }

    def build(self) -> Any:
        self._built = self._built or CudaUtils()
        return self._built

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.build(), name)


_utilities = _Utilities()


class _Launcher(CudaLauncher):  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        _utilities.build()  # Triton's launcher uses types that the C module defines
        super().__init__(*args, **options)


class LazyCudaDriver(CudaDriver):  # type: ignore[misc]
    def __init__(self) -> None:
        if sys.modules.get("torch") is None:  # then the C module is how Triton finds the device
            super().__init__()
        else:
            GPUDriver.__init__(self)
            self.utils, self.launcher_cls = _utilities, _Launcher


def install(patches: Patches) -> None:
    """Swap the class from which Triton makes its CUDA driver at first use."""
    for name, backend in backends.items():
        if backend.driver is CudaDriver:
            patches.callback(backends.update, {name: backend})
            backends[name] = dataclasses.replace(backend, driver=LazyCudaDriver)
