"""The launch path for torch tensors, unrolled for one signature.

A loop over the arguments would cost more than the driver's own launch. The generated function
accepts only what `check_arguments` accepts, and declines all else, so that every error is worded
there. Its source holds indices and numbers alone, never a user's text.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from jitkern._arguments import MAX_GRID
from jitkern._launcher import Launcher
from jitkern._signature import Arg

FastLaunch = Callable[[Any, Sequence[Any]], bool]

_TEMPLATE = """
def fast_launch(grid, args):
    try:
        {names}, = args
        if type(grid) is int:
            x, y, z = grid, 1, 1
        elif type(grid) is tuple and grid:
            x, y, z = grid + PADDING[len(grid)]
        else:
            return False
        if not ({kinds}):
            return False
        device = a{first}.get_device()
        {addresses}
        if not (0 < x <= {most[0]} and 0 < y <= {most[1]} and 0 < z <= {most[2]} and {checks}):
            return False
        launcher = launchers[device]
        if not launcher.is_plain:
            return False
        launcher.submit(x, y, z, current_stream(device), ({values},))
    except MISTAKES:
        return False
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
        "TENSORS": {torch.Tensor, torch.nn.Parameter},
        "NUMBERS": {float, int},
        "PADDING": (None, (1, 1), (1,), ()),
        "MISTAKES": (ValueError, TypeError, LookupError, OverflowError, struct.error),
    }
    pointers = [i for i, arg in enumerate(args) if arg.kind == "pointer"]
    kinds, checks, values = [], ["True"], []
    for i, arg in enumerate(args):
        if i in pointers:
            scope[f"dtype{i}"] = getattr(torch, arg.dtype)
            kinds.append(f"type(a{i}) in TENSORS and a{i}.dtype is dtype{i} and a{i}.is_cuda")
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
