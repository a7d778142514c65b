"""Launches an adopted kernel as Triton's launcher would, which a C compiler must build first."""

import ctypes
import struct
from collections.abc import Mapping
from typing import Any

from triton.runtime import _allocation

from jitkern._adopt.triton import descriptors
from jitkern._base.errors import DriverError
from jitkern._cuda import driver
from jitkern._cuda.devices import cuda_ordinal
from jitkern._cuda.launcher import Launcher
from jitkern._cuda.unrolled import generate
from jitkern._model.dtypes import DTYPES
from jitkern._model.entry import Entry
from jitkern._model.signature import Arg

_SCALARS = {d.triton: name for name, d in DTYPES.items() if d.pack} | {"u1": "bool"}


_SCRATCH_POINTERS = 2  # the kernel's own, and the profiler's
_HALVES = {"fp16": "float16_bits", "bf16": "bfloat16_bits"}
_WRAPPING: dict[str, Any] = {  # like C, these wrap or give infinity where `struct` would raise
    "float32": ctypes.c_float,
    **{name: getattr(ctypes, f"c_{name}") for name in DTYPES if "int" in name and "64" not in name},
}

Leaves = list[tuple[str, Arg]]  # each run-time value, after the expression that finds it in a call


class Unsupported(Exception):
    """This launcher cannot run the kernel. The message says why."""


def parameters(signature: Mapping[str, Any], metadata: Any, entry: Entry) -> tuple[Leaves, Entry]:
    """The values that a launch passes, and the entry with the right count of hidden ones."""
    if metadata.profile_scratch_size:
        raise Unsupported("is profiled")
    leaves: Leaves = []

    def add(place: str, name: str, kind: Any) -> None:
        if isinstance(kind, tuple):
            for index, item in enumerate(kind):
                add(f"{place}[{index}]", name, item)
        elif kind.startswith("*"):
            leaves.append((place, Arg(name, "pointer", "uint8")))
        elif kind in _SCALARS:
            leaves.append((place, Arg(name, "scalar", _SCALARS[kind])))
        elif kind in _HALVES:
            leaves.append((f"{_HALVES[kind]}({place})", Arg(name, "scalar", "uint16")))
        elif kind.startswith("tensordesc") and entry.launch.tensor_maps:
            number = sum(arg.kind == "tensor_map" for _, arg in leaves)
            arg = Arg(name, "tensor_map", "uint8", box=(1,) * descriptors.rank_of(kind))
            leaves.append((f"encoders[{number}]({place})", arg))
        elif kind.startswith("tensordesc"):
            leaves.extend(descriptors.without_tma(place, name, kind))
        elif kind != "constexpr":
            raise Unsupported(f"takes {name} as {kind}")

    for index, (name, kind) in enumerate(signature.items()):
        add(f"a{index}", name, kind)
    # An entry counts a descriptor as one parameter, and the rest of it among the hidden ones.
    launch = entry.launch._replace(hidden_pointers=_SCRATCH_POINTERS)
    codes = launch.parameter_codes([arg for _, arg in leaves])
    if [struct.calcsize(f"={code}") for code in codes] != entry.metadata["parameter_bytes"]:
        raise Unsupported("lays its parameters out in an unknown way")
    return leaves, entry._replace(launch=launch)


def launch_flags(metadata: Any) -> list[int]:
    pdl, cooperative = metadata.launch_pdl, metadata.launch_cooperative_grid
    return [driver.LAUNCH_PDL] * bool(pdl) + [driver.LAUNCH_COOPERATIVE] * bool(cooperative)


def for_triton(count: int, leaves: Leaves, metadata: Any, launcher: Launcher) -> Any:
    """The function that Triton's runtime calls, with its hooks and then `count` arguments."""
    launch = launcher.launch

    def allocate(size: int, stream: int) -> Any:
        return _allocation._allocator.get()(size, metadata.global_scratch_align, stream)

    def carefully(x: int, y: int, z: int, stream: int, *given: Any) -> None:
        if x > 0 and y > 0 and z > 0:
            x *= launch.blocks_per_program
            values = list(map(_raw_value, launcher.args, given))
            if launch.scratch_bytes:
                scratch = allocate(launch.scratch_bytes * x * y * z, stream)
                values.append(_address(scratch, "scratch memory"))
            launcher.send(x, y, z, stream, values)

    names = ", ".join(f"a{index}" for index in range(count))
    maps = zip(getattr(metadata, "tensordesc_meta", None) or (), launch.tensor_maps, strict=True)
    encoders = [descriptors.encoder(one, swizzle, launcher.ordinal) for one, (_, swizzle) in maps]
    scope = {"launcher": launcher, "allocate": allocate, "carefully": carefully}
    halves = {"float16_bits": _float16_bits, "bfloat16_bits": _bfloat16_bits}
    return generate(
        launch,
        {**scope, **halves, "encoders": encoders},
        parameters=f"x, y, z, stream, function, packed_metadata, about, enter, leave, {names}",
        begin="if enter is not None: enter(about)",
        prepare=["stream = stream or 0", "if not (x > 0 and y > 0 and z > 0): raise ValueError"],
        values=[
            f"{place}.data_ptr() if {place}.is_cuda else None" if arg.kind == "pointer" else place
            for place, arg in leaves
        ],
        allocate="allocate(size, stream)",
        otherwise=f"carefully(x, y, z, stream, {', '.join(place for place, _ in leaves)})",
        end="if leave is not None: leave(about)",
    )


def _float16_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<e", value), "little")


def _bfloat16_bits(value: float) -> int:
    """Truncated, as Triton's launcher does it."""
    return int.from_bytes(bytes(ctypes.c_float(value))[2:], "little")


def _raw_value(arg: Arg, value: Any) -> Any:
    if arg.kind == "pointer":
        return _address(value, arg.name)
    return (
        _WRAPPING[arg.dtype](value).value
        if arg.kind == "scalar" and arg.dtype in _WRAPPING
        else value
    )


def _address(array: Any, name: str) -> int:
    """The device address of a CUDA tensor, pinned memory, a wrapper, a number or None."""
    if array is None or isinstance(array, int):
        return array or 0
    address: int = array.data_ptr()
    if not address or getattr(array, "is_cuda", False):
        return address
    mapped = ctypes.c_uint64()
    try:
        with driver.entered(driver.primary_context(cuda_ordinal("cuda"))):
            wanted = driver.POINTER_DEVICE_ADDRESS, ctypes.c_uint64(address)
            driver.call("cuPointerGetAttribute", ctypes.byref(mapped), *wanted)
    except DriverError:
        raise ValueError(f"the GPU cannot reach argument {name}; is it a CPU tensor?") from None
    return mapped.value
