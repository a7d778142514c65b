"""An entry loaded on one device, and the call that launches it."""

import ctypes
import math
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_void_p
from typing import Any

from jitkern._base.errors import DriverError, TooLarge
from jitkern._base.locking import importing
from jitkern._cuda import driver
from jitkern._cuda.arguments import MAX_GRID, Array
from jitkern._model.dtypes import DTYPES
from jitkern._model.entry import Entry, Launch
from jitkern._model.kinds import KINDS
from jitkern._model.signature import Arg

_MAP_BYTES = 128
_MAX_PORTABLE_CLUSTER = 8
_MAX_PORTABLE_SHARED_BYTES = 48 << 10
_MAX_USUAL_SHARED_BYTES = 228 << 10  # past this, it is oversized

# CUlaunchConfig: grid, block and shared bytes, stream, attributes and their count.
_CONFIG = "=III20sQ16s"
_BLOCK = struct.Struct("=4I4x")
_ATTRIBUTES = struct.Struct("=QI4x")
_ATTRIBUTE = struct.Struct("=I4x3I52x")

Grid = tuple[int, int, int]
Loaded = tuple[c_void_p, c_void_p]  # a module and its function
Bound = Callable[[Sequence[int]], None]  # launches, given the base addresses of the arrays


class _PerThread(threading.local):
    def __init__(self, make_frame: Callable[[], tuple[Any, ...]]) -> None:
        self.frame = make_frame()


class Launcher:
    """A kernel loaded on a device. `flags` are launch attributes, such as `driver.LAUNCH_PDL`.

    Its module is never unloaded, since a captured graph may still hold the kernel.
    """

    def __init__(
        self,
        label: str,
        entry: Entry,
        args: Sequence[Arg],
        ordinal: int,
        flags: Sequence[int] = (),
        loaded: Loaded | None = None,
    ) -> None:
        self._label, self.ordinal = label, ordinal
        self.args, self.launch = args, entry.launch
        self._context = driver.primary_context(ordinal)
        self.module, self.function = loaded or load(label, entry, ordinal)
        attributes = [_ATTRIBUTE.pack(flag, 1, 0, 0) for flag in flags]
        attributes += (_ATTRIBUTE.pack(*one) for one in _attributes(self.launch))
        self._attributes = ctypes.create_string_buffer(b"".join(attributes))
        self.maps: dict[int, Callable[..., bytes]] = {}  # the encoders, by argument position
        mapped = (i for i, arg in enumerate(args) if arg.kind == "tensor_map")
        for i, (box, swizzle) in zip(mapped, self.launch.tensor_maps, strict=True):
            with importing:
                from jitkern._cuda.tensor_map import encoder

            self.maps[i] = encoder(args[i], box, swizzle, self.launch.tensor_map_extents, ordinal)
        self.thread = _PerThread(self._make_frame)

    def _make_frame(self) -> tuple[Any, ...]:
        """What one thread needs to launch. `send` shows how the first five are used."""
        launch, layout, offsets = self.launch, _CONFIG, []
        for arg in self.args:  # each parameter starts on 8 bytes
            offsets.append(start := struct.calcsize(layout))
            if arg.kind == "tensor_map":
                size = _MAP_BYTES + 16 * len(arg.box) * launch.tensor_map_extents
                offsets += range(start + _MAP_BYTES, start + size, 8)
                layout += f"{size}s"
            elif arg.kind == "pointer":
                layout += "Q"
            else:
                layout += f"{DTYPES[arg.dtype].pack}{8 - DTYPES[arg.dtype].size}x"
        for hidden in range(launch.hidden_pointers):
            offsets.append(struct.calcsize(layout))
            layout += "Q" if launch.scratch_bytes and hidden == 0 else "8x"
        buffer, current = ctypes.create_string_buffer(struct.calcsize(layout)), c_void_p()
        parameters = (c_void_p * len(offsets))(*(ctypes.addressof(buffer) + n for n in offsets))
        attribute_count = len(self._attributes) // _ATTRIBUTE.size
        return (
            struct.Struct(layout).pack_into,
            memoryview(buffer),
            _BLOCK.pack(*launch.threads, launch.shared_bytes),
            _ATTRIBUTES.pack(ctypes.addressof(self._attributes), attribute_count),
            (byref(buffer), c_void_p.from_param(self.function.value), byref(parameters), None),
            *(self._context, current, byref(current)),
        )

    def bind(self, grid: Grid, first: Array, args: Sequence[Any]) -> Bound:
        """Work out a launch with checked arguments, all but the arrays' base addresses."""
        launch = self.launch
        x, y, z = blocks = grid[0] * launch.blocks_per_program, grid[1], grid[2]
        if x > MAX_GRID[0] or any(n % c for n, c in zip(blocks, launch.cluster, strict=True)):
            raise ValueError(
                f"{self._label}: the grid {grid} is not whole clusters of {tuple(launch.cluster)}, "
                f"or has more than {MAX_GRID[0]} blocks"
            )
        arrays = [(i, a.base, a.address) for i, a in enumerate(args) if isinstance(a, Array)]
        maps = [
            (i, self._encoder(i, args[i].box), args[i].shape, args[i].steps()) for i in self.maps
        ]
        fixed = [None if isinstance(value, Array) else value for value in args]
        scratch_bytes = launch.scratch_bytes * x * y * z

        def bound(bases: Sequence[int]) -> None:
            values = fixed.copy()
            for i, base, offset in arrays:
                values[i] = bases[base] + offset
            for i, encode, shape, strides in maps:
                values[i] = encode(values[i], shape, strides)
            if scratch_bytes:
                _owner, scratch = first.allocate(scratch_bytes)
                values.append(scratch)
            self.send(x, y, z, first.current_stream(), values)

        return bound

    def _encoder(self, position: int, box: tuple[int, ...]) -> Callable[..., bytes]:
        """For an argument's declared box, or for another, whose rows are as wide as its swizzle."""
        if not box:
            return self.maps[position]
        from jitkern._cuda.tensor_map import encoder  # which `maps` has imported

        arg = self.args[position]
        swizzle = box[-1] * DTYPES[arg.dtype].size
        return encoder(arg, box, swizzle, self.launch.tensor_map_extents, self.ordinal)

    def send(self, x: int, y: int, z: int, stream: int, values: Sequence[Any]) -> None:
        """Launch with these counts of blocks, and a raw value for each argument."""
        pack, buffer, block, attributes, call, _, _, _ = self.thread.frame
        pack(buffer, 0, x, y, z, block, stream, attributes, *values)
        self.submit(call)

    def submit(self, call: tuple[Any, ...]) -> None:
        """Launch a packed frame, whichever context is current.

        A context of this device stays current, since a green one has its own stream and SMs.
        """
        if driver.current_ordinal() != self.ordinal:
            self.recover(call)
        elif status := driver.library().cuLaunchKernelEx(*call):
            self.recover(call, status)

    def recover(self, call: tuple[Any, ...], status: int | None = None) -> None:
        """Launch in the primary context, unless `status` is a failure for another reason."""
        if status is None or status in driver.WRONG_CONTEXT:
            with driver.entered(self._context):
                status = driver.library().cuLaunchKernelEx(*call)
        if status:
            raise driver.failure(status, f"cannot launch {self._label}")


def _attributes(launch: Launch) -> Iterator[tuple[int, ...]]:
    """Those that Triton's launcher gives a kernel. Oversized shared memory too needs spreading."""
    if is_oversized := launch.shared_bytes > _MAX_USUAL_SHARED_BYTES:
        yield driver.LAUNCH_SHARED_MODE, driver.SHARED_ALLOW_OVERSIZED, 0, 0
    if launch.cluster != [1, 1, 1]:
        yield driver.LAUNCH_CLUSTER, *launch.cluster
        if launch.blocks_per_program > 1 or is_oversized:
            yield driver.LAUNCH_CLUSTER_POLICY, driver.CLUSTER_SPREAD, 0, 0


def load(label: str, entry: Entry, ordinal: int) -> Loaded:
    with driver.entered(driver.primary_context(ordinal)), driver.capture_relaxed():
        return _load(label, entry, ordinal)


def _load(label: str, entry: Entry, ordinal: int) -> Loaded:
    launch = entry.launch
    module, function = c_void_p(), c_void_p()
    try:
        driver.call("cuModuleLoadData", byref(module), entry.cubin)
        driver.call("cuModuleGetFunction", byref(function), module, launch.symbol.encode())
    except DriverError as error:
        raise type(error)(f"cannot load {label}: {error}. {_versions(entry)}") from None

    device = driver.device_facts(ordinal)
    static = driver.query("cuFuncGetAttribute", driver.FUNC_STATIC_SHARED_BYTES, function)
    most_threads = driver.query("cuFuncGetAttribute", driver.FUNC_MAX_THREADS, function)
    for needed, most, unit in (
        (launch.shared_bytes + static, device.max_shared_bytes, "bytes of shared memory"),
        (math.prod(launch.threads), most_threads, "threads"),
    ):
        if needed > most:
            refusal = TooLarge(
                f"{label} needs {needed} {unit} a block; {device.name} allows {most}"
            )
            refusal.excess = needed, most, unit
            raise refusal
    shared = driver.FUNC_MAX_DYNAMIC_SHARED_BYTES, launch.shared_bytes
    if device.arch in driver.OVERSIZED_ARCHS and launch.shared_bytes > _MAX_PORTABLE_SHARED_BYTES:
        shared = driver.FUNC_SHARED_MODE, driver.SHARED_ALLOW_OVERSIZED
    for attribute, value in (
        shared,
        (driver.FUNC_LARGE_CLUSTERS, int(math.prod(launch.cluster) > _MAX_PORTABLE_CLUSTER)),
    ):
        if value:
            driver.call("cuFuncSetAttribute", function, attribute, value)
    return module, function


def _versions(entry: Entry) -> str:
    major, minor = driver.driver_version()
    facts = (
        f"It was built by {entry.built_by} for CUDA {entry.cuda_version}, "
        f"and the driver supports CUDA {major}.{minor}."
    )
    if tuple(map(int, entry.cuda_version.split(".")[:2])) <= (major, minor):
        return facts
    return f"{facts} {KINDS[entry.recipe['compiler']].driver_advice(major)}"
