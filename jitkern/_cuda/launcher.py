"""An entry loaded on one device, and the call that launches it."""

import ctypes
import math
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_void_p
from typing import Any, NamedTuple

from jitkern._base.errors import DriverError
from jitkern._base.locking import importing
from jitkern._cuda import driver
from jitkern._cuda.arguments import MAX_GRID, Array
from jitkern._model.dtypes import DTYPES
from jitkern._model.entry import Entry
from jitkern._model.kinds import KINDS
from jitkern._model.parameters import parameter_codes
from jitkern._model.signature import Arg

_FUNC_MAX_THREADS_PER_BLOCK = 0
_FUNC_STATIC_SHARED_BYTES = 1
_FUNC_MAX_DYNAMIC_SHARED_BYTES = 8
_LAUNCH_CLUSTER_DIMENSION = 4

# CUlaunchConfig: grid, block and shared bytes, stream, attributes and their count.
_CONFIG = "=III20sQ16s"
_BLOCK = struct.Struct("=4I4x")
_ATTRIBUTES = struct.Struct("=QI4x")
_CLUSTER_ATTRIBUTE = struct.Struct("=I4x3I52x")


class Frame(NamedTuple):
    """Everything for one thread's launches. One call packs the config and the parameters."""

    pack: Callable[..., None]  # (buffer, 0, x, y, z, block, stream, attributes, *parameters)
    buffer: memoryview
    block: bytes
    attributes: bytes
    call: tuple[Any, ...]  # the arguments of cuLaunchKernelEx
    context: int
    current: c_void_p  # receives the thread's context
    current_out: Any


class _PerThread(threading.local):
    def __init__(self, make: Callable[[], Frame]) -> None:
        self.frame: tuple[Any, ...] = tuple(make())  # a plain tuple unpacks faster


class Launcher:
    """Modules are never unloaded, since a captured graph may still hold their kernels."""

    def __init__(self, label: str, entry: Entry, args: Sequence[Arg], ordinal: int) -> None:
        self._label = label
        self._args = args
        self._launch = launch = entry.launch
        self._ordinal = ordinal
        self._context = driver.primary_context(ordinal)
        with driver.entered(self._context), driver.capture_relaxed():
            self._function = _load(label, entry, ordinal)
        self._clustered = launch.cluster != [1, 1, 1]
        self._cluster = ctypes.create_string_buffer(
            _CLUSTER_ATTRIBUTE.pack(_LAUNCH_CLUSTER_DIMENSION, *launch.cluster)
        )
        if launch.tensor_maps:
            with importing:
                from jitkern._cuda.tensor_map import encode

            self._encode = encode
        self.is_plain = not (self._clustered or launch.tensor_maps or launch.scratch_bytes)
        self.thread = _PerThread(self._make_frame)

    def _make_frame(self) -> Frame:
        launch = self._launch
        codes = parameter_codes(self._args, launch)
        null_pointers = launch.hidden_pointers - bool(launch.scratch_bytes)
        layout, offsets = _CONFIG, []
        for code in codes[: len(codes) - null_pointers] + ["8x"] * null_pointers:
            layout += f"{-struct.calcsize(layout) % 8}x"
            offsets.append(struct.calcsize(layout))
            layout += code
        buffer = ctypes.create_string_buffer(struct.calcsize(layout))
        parameters = (c_void_p * len(offsets))(*(ctypes.addressof(buffer) + n for n in offsets))
        current = c_void_p()
        return Frame(
            pack=struct.Struct(layout).pack_into,
            buffer=memoryview(buffer),
            block=_BLOCK.pack(*launch.threads, launch.shared_bytes),
            attributes=_ATTRIBUTES.pack(ctypes.addressof(self._cluster), self._clustered),
            call=(
                byref(buffer),
                c_void_p.from_param(self._function.value),
                byref(parameters),
                None,
            ),
            context=self._context,
            current=current,
            current_out=byref(current),
        )

    def launch(self, grid: tuple[int, int, int], first: Array, args: Sequence[Any]) -> None:
        """Launch with checked arguments."""
        launch = self._launch
        x, y, z = grid[0] * launch.blocks_per_program, grid[1], grid[2]
        if x > MAX_GRID[0] or any(n % c for n, c in zip((x, y, z), launch.cluster, strict=True)):
            raise ValueError(
                f"{self._label}: the grid {grid} is not whole clusters of {tuple(launch.cluster)}, "
                f"or has more than {MAX_GRID[0]} blocks"
            )
        values = self._parameters(args)
        if launch.scratch_bytes:
            _owner, scratch = first.allocate(launch.scratch_bytes * x * y * z)
            values.append(scratch)
        pack, buffer, block, attributes, call, *_ = self.thread.frame
        pack(buffer, 0, x, y, z, block, first.current_stream(), attributes, *values)
        self.submit(call)

    def submit(self, call: tuple[Any, ...]) -> None:
        """Launch a packed frame, whichever context is current.

        One of this device is kept: a green context has a default stream and SMs of its own.
        """
        launch_kernel, status = driver.library().cuLaunchKernelEx, None
        if driver.current_ordinal() == self._ordinal:
            status = launch_kernel(*call)
        if status is None or status in driver.WRONG_CONTEXT:
            with driver.entered(self._context):
                status = launch_kernel(*call)
        if status:
            raise self.failure(status)

    def failure(self, status: int) -> RuntimeError:
        return driver.failure(status, f"cannot launch {self._label}")

    def _parameters(self, args: Sequence[Any]) -> list[Any]:
        values: list[Any] = []
        maps = iter(self._launch.tensor_maps)
        for arg, value in zip(self._args, args, strict=True):
            if arg.kind != "tensor_map":
                values.append(value.address if arg.kind == "pointer" else value)
                continue
            box, swizzle = next(maps)
            with driver.entered(self._context):
                values.append(self._encode(value, tuple(box), swizzle))
            if self._launch.tensor_map_extents:
                size = DTYPES[arg.dtype].size
                values += [*value.shape, *(stride // size for stride in value.strides)]
        return values


def _load(label: str, entry: Entry, ordinal: int) -> c_void_p:
    launch = entry.launch
    module, function = c_void_p(), c_void_p()
    try:
        driver.call("cuModuleLoadData", byref(module), entry.cubin)
        driver.call("cuModuleGetFunction", byref(function), module, launch.symbol.encode())
    except DriverError as error:
        raise type(error)(f"cannot load {label}: {error}. {_versions(entry)}") from None

    device = driver.device_facts(ordinal)
    static = driver.query("cuFuncGetAttribute", _FUNC_STATIC_SHARED_BYTES, function)
    most_threads = driver.query("cuFuncGetAttribute", _FUNC_MAX_THREADS_PER_BLOCK, function)
    for needed, most, unit in (
        (launch.shared_bytes + static, device.max_shared_bytes, "bytes of shared memory"),
        (math.prod(launch.threads), most_threads, "threads"),
    ):
        if needed > most:
            raise DriverError(f"{label} needs {needed} {unit} a block; {device.name} allows {most}")
    if launch.shared_bytes:
        driver.call(
            "cuFuncSetAttribute", function, _FUNC_MAX_DYNAMIC_SHARED_BYTES, launch.shared_bytes
        )
    return function


def _versions(entry: Entry) -> str:
    major, minor = driver.driver_version()
    facts = (
        f"It was built by {entry.built_by} for CUDA {entry.cuda_version}, "
        f"and the driver supports CUDA {major}.{minor}."
    )
    if tuple(map(int, entry.cuda_version.split(".")[:2])) <= (major, minor):
        return facts
    return f"{facts} {KINDS[entry.recipe['compiler']].driver_advice(major)}"
