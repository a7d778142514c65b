"""Generates a launch function that is unrolled for one signature.

A loop over the arguments would cost more than the driver's own launch. The function takes only
the usual case, and hands all else to a slow path, which words the errors. Packing checks the range
of scalars. The generated source holds indices and numbers, and never a user's text.
"""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from jitkern._base.generated import define, renamed
from jitkern._cuda import driver
from jitkern._cuda.arguments import MAX_GRID
from jitkern._cuda.launcher import Launcher
from jitkern._model.entry import Launch

_TEMPLATE = """
def launch({parameters}):
    {begin}
    try:
        {prepare}
        pack, buffer, block, attributes, call, context, current, current_out = launcher.thread.frame
        pack(buffer, 0, {x}, y, z, block, stream, attributes, {values})
    except MISTAKES:
        call = None
    if call is None:
        {otherwise}
    elif {is_elsewhere}:
        launcher.submit(call)
    elif status := launch_kernel(*call):
        launcher.recover(call, status)
    {end}
"""
_MISTAKES = (AttributeError, LookupError, OverflowError, TypeError, ValueError, struct.error)


def generate(
    launch: Launch,
    scope: dict[str, Any],
    *,
    parameters: str,
    prepare: Sequence[str],
    values: Sequence[str],
    allocate: str,
    otherwise: str,
    begin: str = "",
    end: str = "",
) -> Any:
    """Build the function from pieces of source, which may use the names in `scope`.

    The lines of `prepare` set `x`, `y`, `z`, `stream` and `launcher`, or raise to run `otherwise`.
    `values` has an expression for each argument. `allocate` gives a tensor of `size` bytes.
    """
    x = "x" if launch.blocks_per_program == 1 else f"x * {launch.blocks_per_program}"
    if launch.scratch_bytes:
        prepare = [
            *prepare,
            f"size = {launch.scratch_bytes} * {x} * y * z",
            f"scratch = {allocate}",
        ]
        values = [*values, "scratch.data_ptr()"]
    pieces = {"parameters": parameters, "begin": begin, "otherwise": otherwise, "end": end}
    # A lone device has no other's context to be in, and the driver refuses a wrong one of its own.
    is_alone = driver.query("cuDeviceGetCount") == 1
    asked = "get_context(current_out) or current.value != context"
    pieces["is_elsewhere"] = "False" if is_alone else asked
    source = _TEMPLATE.format(
        prepare="\n        ".join(prepare), x=x, values=", ".join(values), **pieces
    )
    scope = scope | {
        # It returns at once, so releasing the GIL around it would be most of its cost.
        "get_context": ctypes.PyDLL(driver.LIBRARY).cuCtxGetCurrent,
        "launch_kernel": driver.library().cuLaunchKernelEx,
        "MISTAKES": _MISTAKES,
    }
    return define("launch", source, scope)


def for_torch(
    op: str,
    launchers: Mapping[int, Launcher],
    torch: ModuleType,
    otherwise: Callable[[Any, Sequence[Any]], None],
) -> Callable[..., None]:
    """`Variant.launch` for torch tensors. It accepts nothing that `check_arguments` refuses.

    `launchers` has one for each device, and all of them have the same `geometry`.
    """
    args, launch = (one := next(iter(launchers.values()))).args, one.launch
    scope: dict[str, Any] = {
        "launchers": launchers,
        "otherwise": otherwise,
        "torch": torch,
        "current_stream": torch._C._cuda_getCurrentRawStream,
        "TENSORS": {torch.Tensor, torch.nn.Parameter},
        "NUMBERS": {float, int},
        "PADDING": (None, (1, 1), (1,), ()),
        # Unbound, which saves looking each up on every tensor.
        **{name: getattr(torch.Tensor, name) for name in ("data_ptr", "get_device", "is_neg")},
    }
    first, *others = arrays = [i for i, arg in enumerate(args) if arg.kind != "scalar"]
    # The others need only the same index: that of a CPU tensor is -1.
    checks = [f"a{first}.is_cuda", *(f"get_device(a{i}) == device" for i in others)]
    types, values = [], []
    for i, arg in enumerate(args):
        if i in arrays:
            scope[f"dtype{i}"] = getattr(torch, arg.dtype)
            types.append(f"type(a{i}) in TENSORS and a{i}.dtype is dtype{i}")
            checks.append(f"not is_neg(a{i})")
        elif "float" in arg.dtype:
            types.append(f"type(a{i}) in NUMBERS")
        else:
            types.append(f"type(a{i}) is {'bool' if arg.dtype == 'bool' else 'int'}")
        value = f"p{i}" if i in arrays else f"a{i}"
        if arg.multiple > 1:
            checks.append(f"not {value} % {arg.multiple}")
        mapped = f"launcher.maps[{i}](p{i}, a{i}.shape, a{i}.stride())"
        values.append(mapped if arg.kind == "tensor_map" else value)
    blocks = f"x * {launch.blocks_per_program}", "y", "z"
    checks += (
        f"not {n} % {side}" for n, side in zip(blocks, launch.cluster, strict=True) if side > 1
    )
    names = "".join(f"a{i}, " for i in range(len(args)))
    function = generate(
        launch,
        scope,
        parameters=f"grid, /, {names}",
        prepare=[
            "if type(grid) is int: x, y, z = grid, 1, 1",
            "else:",
            "    if type(grid) is not tuple: raise TypeError",
            "    x, y, z = grid + PADDING[len(grid)]",
            "    if not (type(x) is type(y) is type(z) is int): raise TypeError",
            f"    if not (0 < y <= {MAX_GRID[1]} and 0 < z <= {MAX_GRID[2]}): raise ValueError",
            f"if not ({' and '.join(types)}): raise TypeError",
            f"device = get_device(a{first})",
            *(f"p{i} = data_ptr(a{i})" for i in arrays),
            f"if not (0 < x <= {MAX_GRID[0] // launch.blocks_per_program}",
            f"    and {' and '.join(checks)}): raise ValueError",
            "launcher, stream = launchers[device], current_stream(device)",
        ],
        values=values,
        allocate="torch.empty(size, dtype=torch.uint8, device=device)",
        otherwise=f"otherwise(grid, ({names}))",
    )
    return renamed(function, op, 0, ["grid", *(arg.name for arg in args)])


def geometry(launcher: Launcher) -> object:
    """All that a generated function takes for granted of a binary, beside its arguments."""
    launch = launcher.launch
    return launch.blocks_per_program, launch.cluster, launch.scratch_bytes
