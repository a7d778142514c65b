"""The launch path for torch tensors, unrolled for one signature.

A loop over the arguments would cost more than the driver's own launch. The generated function
accepts only what `check_arguments` accepts, and declines all else, so that every error is worded
there. Packing checks the scalars' range. Its source
holds indices and numbers alone, never a user's text.
"""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from jitkern._cuda import driver
from jitkern._cuda.arguments import MAX_GRID
from jitkern._cuda.launcher import Launcher
from jitkern._model.signature import Arg

FastLaunch = Callable[[Any, Sequence[Any]], bool]

_TEMPLATE = """
def fast_launch(grid, args):
    try:
        {names}, = args
        if type(grid) is int:
            x, y, z = grid, 1, 1
        elif type(grid) is tuple and grid:
            x, y, z = grid + PADDING[len(grid)]
            if not (0 < y <= {most[1]} and 0 < z <= {most[2]}):
                return False
        else:
            return False
        if not ({kinds}):
            return False
        device = a{first}.get_device()
        {addresses}
        if not (0 < x <= {most[0]} and {checks}):
            return False
        launcher = launchers[device]
        if not launcher.is_plain:
            return False
        pack, buffer, block, attributes, call, context, current, current_out = launcher.thread.frame
        pack(buffer, 0, x, y, z, block, current_stream(device), attributes, {values})
    except MISTAKES:
        return False
    get_context(current_out)
    if current.value != context:
        launcher.submit(call)
    elif status := launch_kernel(*call):
        raise launcher.failure(status)
    return True
"""


def decline(grid: Any, args: Sequence[Any]) -> bool:
    return False


def specialise(
    args: Sequence[Arg], launchers: Mapping[int, Launcher], torch: ModuleType
) -> FastLaunch:
    scope: dict[str, Any] = {
        "launchers": launchers,
        "current_stream": torch._C._cuda_getCurrentRawStream,
        # It returns at once, so releasing the GIL around it would be most of its cost.
        "get_context": ctypes.PyDLL(driver.LIBRARY).cuCtxGetCurrent,
        "launch_kernel": driver.library().cuLaunchKernelEx,
        "TENSORS": {torch.Tensor, torch.nn.Parameter},
        "NUMBERS": {float, int},
        "PADDING": (None, (1, 1), (1,), ()),
        "MISTAKES": (ValueError, TypeError, LookupError, OverflowError, struct.error),
    }
    pointers = [i for i, arg in enumerate(args) if arg.kind == "pointer"]
    # The others need only the same index: that of a CPU tensor is -1.
    kinds, checks, values = [], [f"a{pointers[0]}.is_cuda"], []
    for i, arg in enumerate(args):
        if i in pointers:
            scope[f"dtype{i}"] = getattr(torch, arg.dtype)
            kinds.append(f"type(a{i}) in TENSORS and a{i}.dtype is dtype{i}")
            if i != pointers[0]:
                checks.append(f"a{i}.get_device() == device")
        elif "float" in arg.dtype:
            kinds.append(f"type(a{i}) in NUMBERS")
        else:
            kinds.append(f"type(a{i}) is {'bool' if arg.dtype == 'bool' else 'int'}")
        values.append(f"p{i}" if i in pointers else f"a{i}")
        if arg.multiple > 1:
            checks.append(f"not {values[-1]} % {arg.multiple}")
    source = _TEMPLATE.format(
        names=", ".join(f"a{i}" for i in range(len(args))),
        kinds=" and ".join(kinds),
        first=pointers[0],
        addresses="; ".join(f"p{i} = a{i}.data_ptr()" for i in pointers),
        most=MAX_GRID,
        checks=" and ".join(checks),
        values=", ".join(values),
    )
    exec(compile(source, "<jitkern launch>", "exec"), scope)
    function: FastLaunch = scope["fast_launch"]
    return function
