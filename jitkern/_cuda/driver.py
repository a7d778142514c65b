"""The few CUDA driver calls that jitkern makes, bound with ctypes, and the numbers they take.

docs/performance.md says why not through cuda-bindings. The tests check these numbers and layouts
against NVIDIA's `cuda.h`.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache
from typing import Any, NamedTuple

from jitkern._base.errors import DriverError, OutOfDeviceMemory
from jitkern._base.memo import Memo

LIBRARY = "libcuda.so.1"

# CUdevice_attribute
WARP_SIZE, MAX_REGISTERS, CLOCK_RATE, MULTIPROCESSOR_COUNT = 10, 12, 13, 16
MEMORY_CLOCK_RATE, MEMORY_BUS_WIDTH, MAX_SHARED_BYTES = 36, 37, 97
_MAX_OVERSIZED_SHARED_BYTES = 150
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
# CUfunction_attribute
FUNC_MAX_THREADS, FUNC_STATIC_SHARED_BYTES, FUNC_LOCAL_BYTES, FUNC_REGISTERS = 0, 1, 3, 4
FUNC_MAX_DYNAMIC_SHARED_BYTES, FUNC_LARGE_CLUSTERS, FUNC_SHARED_MODE = 8, 14, 17
# CUlaunchAttributeID
LAUNCH_COOPERATIVE, LAUNCH_CLUSTER, LAUNCH_PDL = 2, 4, 6
LAUNCH_CLUSTER_POLICY, LAUNCH_SHARED_MODE = 5, 18
CLUSTER_SPREAD, SHARED_ALLOW_OVERSIZED = 1, 3
OVERSIZED_ARCHS = (107,)  # where a block may take most of L1 as shared memory
# The settings of a tensor map. A swizzle is given by its bytes.
MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
MAP_NO_INTERLEAVE, MAP_L2_PROMOTION_128B = 0, 2
MAP_FILL_WITH_ZEROS, MAP_FILL_WITH_NANS, MAP_TF32 = 0, 1, 11
POINTER_DEVICE_ADDRESS = 3
_CAPTURE_MODE_RELAXED = 2

_OUT_OF_MEMORY = 2
WRONG_CONTEXT = frozenset({201, 400})  # an invalid context, or a handle from another

# Errors after which the context is unusable: bad accesses and instructions, asserts, ECC, NVLink,
# and the end of an MPS client.
_DEVICE_FAULTS = frozenset({214, 220, 226, 700, 702, 710, *range(714, 720), 721, 810, 911})

_libraries: Memo[str, ctypes.CDLL] = Memo()
_facts: Memo[int, "DeviceInfo"] = Memo()
_contexts: Memo[int, int] = Memo()


class DeviceInfo(NamedTuple):
    name: str
    arch: int
    multiprocessors: int
    max_shared_bytes: int


def library() -> ctypes.CDLL:
    return _libraries.once(LIBRARY, _open)


def _open() -> ctypes.CDLL:
    try:
        cuda = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise DriverError(f"there is no CUDA driver: {error}") from None
    if status := cuda.cuInit(0):
        raise DriverError(f"the CUDA driver cannot start: {_describe(cuda, status)}")
    return cuda


def _describe(cuda: ctypes.CDLL, status: int) -> str:
    name, text = c_char_p(), c_char_p()
    cuda.cuGetErrorName(status, byref(name))
    cuda.cuGetErrorString(status, byref(text))
    return (b"%s (%s)" % (text.value or b"unknown error", name.value or b"%d" % status)).decode()


def failure(status: int, action: str) -> RuntimeError:
    message = f"{action}: CUDA error: {_describe(library(), status)}"
    if status not in _DEVICE_FAULTS:
        return (OutOfDeviceMemory if status == _OUT_OF_MEMORY else DriverError)(message)
    import torch

    fault = torch.AcceleratorError(message)
    fault.error_code = status  # type: ignore[attr-defined]
    return fault


def is_device_fault(error: BaseException) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(error, torch.AcceleratorError)


def call(function: str, *args: Any) -> None:
    if status := getattr(library(), function)(*args):
        raise failure(status, function)


def query(function: str, *args: Any) -> int:
    """Call a function whose first argument receives an int."""
    result = c_int()
    call(function, byref(result), *args)
    return result.value


def driver_version() -> tuple[int, int]:
    """The newest CUDA version that the driver supports."""
    version = query("cuDriverGetVersion")
    return version // 1000, version % 1000 // 10


def can_load(cuda_version: str) -> bool:
    """False if there is a driver, and it is too old for a binary. It does not initialise CUDA."""
    version = c_int()
    if cuda_version and (cuda := _uninitialised(LIBRARY)):
        cuda.cuDriverGetVersion(byref(version))
    return not version.value or int(cuda_version.partition(".")[0] or 0) <= version.value // 1000


@cache
def _uninitialised(name: str) -> ctypes.CDLL | None:
    with suppress(OSError):
        return ctypes.CDLL(name)
    return None


def _gpus() -> list[DeviceInfo]:
    with suppress(DriverError):
        return list(map(device_facts, range(query("cuDeviceGetCount"))))
    return []


def gpu_names(arch: int | None = None) -> set[str]:
    """The models of this machine's GPUs, or of those of one arch."""
    return {device.name for device in _gpus() if arch in (None, device.arch)}


def gpu_archs() -> set[int]:
    return {device.arch for device in _gpus()}


def _device(ordinal: int) -> int:
    if not 0 <= ordinal < (count := query("cuDeviceGetCount")):
        raise ValueError(f"there is no device cuda:{ordinal}; {count} are visible")
    return query("cuDeviceGet", ordinal)


def device_facts(ordinal: int) -> DeviceInfo:
    def read() -> DeviceInfo:
        device = _device(ordinal)
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), device)
        asked = _CAPABILITY_MAJOR, _CAPABILITY_MINOR, MULTIPROCESSOR_COUNT
        major, minor, processors = (query("cuDeviceGetAttribute", n, device) for n in asked)
        arch = 10 * major + minor
        limit = _MAX_OVERSIZED_SHARED_BYTES if arch in OVERSIZED_ARCHS else MAX_SHARED_BYTES
        shared = query("cuDeviceGetAttribute", limit, device)
        return DeviceInfo(name.value.decode(), arch, processors, shared)

    return _facts.once(ordinal, read)


def current_ordinal() -> int | None:
    """The device of this thread's context, if it has one."""
    device = c_int()
    return None if library().cuCtxGetDevice(byref(device)) else device.value


def stream_id(stream: int) -> int | None:
    """A number that no other stream ever has. A handle is reused, and 0 depends on the context."""
    number = ctypes.c_uint64()
    return None if library().cuStreamGetId(c_void_p(stream), byref(number)) else number.value


def primary_context(ordinal: int) -> int:
    """The context that torch and CuPy use on this device."""

    def retain() -> int:
        context = c_void_p()
        call("cuDevicePrimaryCtxRetain", byref(context), _device(ordinal))
        return context.value or 0

    return _contexts.once(ordinal, retain)


@contextmanager
def entered(context: int) -> Iterator[None]:
    call("cuCtxPushCurrent_v2", c_void_p(context))
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))


@contextmanager
def capture_relaxed() -> Iterator[None]:
    """Let this thread load a module without invalidating a graph capture that is under way."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        library().cuThreadExchangeStreamCaptureMode(byref(mode))
