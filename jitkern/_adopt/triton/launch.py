"""Launches an adopted kernel as Triton's launcher would, which a C compiler must build first."""

import ctypes
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from triton.runtime import _allocation

from jitkern._base.errors import DriverError
from jitkern._cuda import driver
from jitkern._cuda.devices import cuda_ordinal
from jitkern._cuda.launcher import Launcher
from jitkern._cuda.unrolled import generate
from jitkern._model.dtypes import DTYPES
from jitkern._model.entry import Entry
from jitkern._model.parameters import parameter_codes
from jitkern._model.signature import Arg

_SCALARS = {d.triton: name for name, d in DTYPES.items() if d.pack} | {"u1": "bool"}


class Unsupported(Exception):
    """This launcher cannot run the kernel. The message says why."""


def parameters(signature: Mapping[str, Any], metadata: Any, entry: Entry) -> dict[str, Arg]:
    """Each run-time argument, under the expression that finds it among a launch's arguments."""
    if metadata.profile_scratch_size:
        raise Unsupported("is profiled")
    leaves: dict[str, Arg] = {}
    for index, (name, kind) in enumerate(signature.items()):
        leaves.update(_leaves(f"a{index}", name, kind))
    sizes = [struct.calcsize(f"={c}") for c in parameter_codes(list(leaves.values()), entry.launch)]
    if sizes != entry.metadata["parameter_bytes"]:
        raise Unsupported("lays its parameters out in an unknown way")
    return leaves


def _leaves(place: str, name: str, kind: Any) -> Iterator[tuple[str, Arg]]:
    if isinstance(kind, tuple):
        for index, item in enumerate(kind):
            yield from _leaves(f"{place}[{index}]", name, item)
    elif kind.startswith("*"):
        yield place, Arg(name, "pointer", "uint8")
    elif kind in _SCALARS:
        yield place, Arg(name, "scalar", _SCALARS[kind])
    elif kind != "constexpr":
        raise Unsupported(f"takes {name} as {kind}")


def launch_flags(metadata: Any) -> list[int]:
    pdl, cooperative = metadata.launch_pdl, metadata.launch_cooperative_grid
    return [driver.LAUNCH_PDL] * bool(pdl) + [driver.LAUNCH_COOPERATIVE] * bool(cooperative)


def for_triton(count: int, places: Sequence[str], metadata: Any, launcher: Launcher) -> Any:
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
    return generate(
        launch,
        {"launcher": launcher, "allocate": allocate, "carefully": carefully},
        parameters=f"x, y, z, stream, function, packed_metadata, about, enter, leave, {names}",
        begin="if enter is not None: enter(about)",
        prepare=["stream = stream or 0", "if not (x > 0 and y > 0 and z > 0): raise ValueError"],
        values=[
            f"{place}.data_ptr() if {place}.is_cuda else None" if arg.kind == "pointer" else place
            for place, arg in zip(places, launcher.args, strict=True)
        ],
        allocate="allocate(size, stream)",
        otherwise=f"carefully(x, y, z, stream, {', '.join(places)})",
        end="if leave is not None: leave(about)",
    )


def _raw_value(arg: Arg, value: Any) -> Any:
    if arg.kind == "pointer":
        return _address(value, arg.name)
    # Like C, this gives infinity where `struct` would overflow.
    return ctypes.c_float(value).value if arg.dtype == "float32" else value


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
