"""Launches an adopted kernel as Triton's launcher would, which a C compiler must build first."""

import ctypes
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from triton.runtime import _allocation

from jitkern._base.errors import DriverError
from jitkern._cuda import driver
from jitkern._cuda.devices import cuda_ordinal
from jitkern._cuda.launcher import Launcher
from jitkern._model.dtypes import DTYPES
from jitkern._model.entry import Entry
from jitkern._model.parameters import parameter_codes
from jitkern._model.signature import Arg

_SCALARS = {d.triton: name for name, d in DTYPES.items() if d.pack} | {"u1": "bool"}
_POINTER_DEVICE_ADDRESS = 3
_MAX_PORTABLE_CLUSTER = 8

_TEMPLATE = """
def launch(x, y, z, stream, function, packed_metadata, description, enter, leave, {names}):
    if enter is not None:
        enter(description)
    if x > 0 and y > 0 and z > 0:
        pack, buffer, block, attributes, call, context, current, current_out = thread.frame
        {allocate}
        try:
            pack(buffer, 0, x * {blocks}, y, z, block, stream or 0, attributes, {quick})
        except MISTAKES:
            pack(buffer, 0, x * {blocks}, y, z, block, stream or 0, attributes, {careful})
        get_context(current_out)
        if current.value != context:
            launcher.submit(call)
        elif status := launch_kernel(*call):
            raise launcher.failure(status)
    if leave is not None:
        leave(description)
"""


class Unsupported(Exception):
    """The message says what the kernel does that this launcher does not."""


def parameters(signature: Mapping[str, Any], metadata: Any, entry: Entry) -> dict[str, Arg]:
    """Each run-time argument, under the expression that finds it among a launch's arguments."""
    for what, used in {
        "is launched with launch_pdl": metadata.launch_pdl,
        "is launched as a cooperative grid": metadata.launch_cooperative_grid,
        "has a large cluster": metadata.num_ctas > _MAX_PORTABLE_CLUSTER,
        "is profiled": metadata.profile_scratch_size,
    }.items():
        if used:
            raise Unsupported(what)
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


def specialise(
    count: int, leaves: Mapping[str, Arg], metadata: Any, launcher: Launcher
) -> Callable[..., None]:
    quick, careful = [], []
    for place, arg in leaves.items():
        if arg.kind == "pointer":
            quick.append(f"{place}.data_ptr() if {place}.is_cuda else None")
            careful.append(f"address({place}, {arg.name!r})")
        else:
            quick.append(place)
            careful.append(f"narrow({place}).value" if arg.dtype == "float32" else place)
    allocate = ""
    if size := metadata.global_scratch_size * metadata.num_ctas:
        alignment = metadata.global_scratch_align
        allocate = f"scratch = allocator.get()({size} * x * y * z, {alignment}, stream)"
        for values in (quick, careful):
            values.append("address(scratch, 'scratch memory')")
    scope: dict[str, Any] = {
        "launcher": launcher,
        "thread": launcher.thread,
        # It returns at once, so releasing the GIL around it would be most of its cost.
        "get_context": ctypes.PyDLL(driver.LIBRARY).cuCtxGetCurrent,
        "launch_kernel": driver.library().cuLaunchKernelEx,
        "allocator": _allocation._allocator,
        "address": _address,
        "narrow": ctypes.c_float,  # gives infinity, as C does, where `struct` overflows
        "MISTAKES": (AttributeError, OverflowError, struct.error),
    }
    source = _TEMPLATE.format(
        names=", ".join(f"a{index}" for index in range(count)),
        allocate=allocate,
        blocks=metadata.num_ctas,
        quick=", ".join(quick),
        careful=", ".join(careful),
    )
    exec(compile(source, "<jitkern launch>", "exec"), scope)
    function: Callable[..., None] = scope["launch"]
    return function


def _address(array: Any, name: str) -> int:
    """For all that Triton takes beside CUDA tensors: pinned memory, wrappers, numbers and None."""
    if array is None or isinstance(array, int):
        return array or 0
    address: int = array.data_ptr()
    if not address or getattr(array, "is_cuda", False):
        return address
    mapped = ctypes.c_uint64()
    try:
        with driver.entered(driver.primary_context(cuda_ordinal("cuda"))):
            driver.call(
                "cuPointerGetAttribute",
                ctypes.byref(mapped),
                _POINTER_DEVICE_ADDRESS,
                ctypes.c_uint64(address),
            )
    except DriverError:
        raise ValueError(f"the GPU cannot reach argument {name}; is it a CPU tensor?") from None
    return mapped.value
