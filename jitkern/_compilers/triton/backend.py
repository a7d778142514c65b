"""Triton and Gluon, compiled with no GPU. All that depends on Triton's version is here."""

import ast
import importlib
import os
import re
import subprocess
import tempfile
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource
from triton.compiler.errors import CompilationError
from triton.runtime.jit import JITFunction

from jitkern._base.errors import CompileError
from jitkern._compilers.child import Binary, parameter_sizes
from jitkern._compilers.modules import imported
from jitkern._compilers.toolchain import Tools
from jitkern._compilers.triton import PTXAS_VARIABLES
from jitkern._model.arch import KNOWN, OLDEST, limits_of
from jitkern._model.dtypes import DTYPES
from jitkern._model.entry import Launch
from jitkern._model.key import Key, Snapshot
from jitkern._model.signature import Arg
from jitkern._sources.python_inputs import Slice

SURE_ARCHS = KNOWN  # asking ptxas would cost each compile two subprocesses

_SWIZZLE_BYTES = (0, 32, 64, 128)


def prepare(tools: Tools, arch: int | None) -> None:
    for module in ("triton.compiler.code_generator", "triton.language.extra.cuda.libdevice"):
        importlib.import_module(module)
    for variable in PTXAS_VARIABLES.values():
        os.environ.pop(variable, None)
    os.environ.update(tools["ptxas"])
    if arch:
        with suppress(RuntimeError):  # the compile will say that there is no ptxas
            get_ptxas(arch)  # Triton keeps the version that it asks for


def supported_archs() -> list[int]:
    archs = set()
    for ptxas in {get_ptxas(arch).path for arch in KNOWN}:
        usage = subprocess.run([ptxas, "--help"], capture_output=True, text=True, check=True).stdout
        archs |= {
            n for n in map(int, re.findall(r"'sm_(\d+)", usage)) if get_ptxas(n).path == ptxas
        }
    return sorted(arch for arch in archs if arch >= OLDEST)


def build(key: Key, tools: Tools) -> Binary:
    # Triton's default is to change in 3.10, which would alter a kernel's speed and rounding.
    options = {"enable_fp_fusion": True, **key.options}
    options.pop("environment", None)
    kernel = compile_source(
        key, lambda module: _source(getattr(module, key.function, None), key), options, _trees(key)
    )
    # The driver checks every other limit as it loads the binary.
    columns = getattr(kernel.metadata, "tmem_size", None) or 0
    if columns > (most := limits_of(key.arch).tensor_columns) and key.arch in KNOWN:
        raise CompileError(f"it needs {columns} columns of tensor memory, and there are {most}")
    return with_ptxas(binary(kernel, key), key.arch, tools)


def _trees(key: Key) -> dict[str, ast.Module]:
    """Only what the kernel needs, if the rest reads a variable that this process lacks."""
    if not any(word in text for text in key.files.values() for word in ("environ", "getenv")):
        return {}
    part = Slice(key.files, {}, key.function)
    return part.trees() if part.withholds_a_variable() else {}


def compile_source(
    key: Key,
    source: Callable[[ModuleType], Any],
    options: dict[str, Any],
    trees: Mapping[str, ast.Module] = {},
) -> Any:
    target = GPUTarget("cuda", key.arch, 32)
    # `tl.target_info` asks the driver, and would otherwise hear that there is no GPU.
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    # Line info would put paths into the cubin.
    triton.knobs.compilation.disable_line_info = True
    # Triton's cache is thrown away below, so its key need not hash all of Triton first.
    triton.compiler.compiler.get_cache_key = lambda *args, **kwargs: "unused"
    try:
        with tempfile.TemporaryDirectory() as scratch, imported(key.files, trees) as module:
            triton.knobs.cache.dir = scratch
            return triton.compile(source(module), target, options)
    except CompileError:
        raise
    except Exception as error:
        raise CompileError(_explain(error, key)) from None


def binary(kernel: Any, key: Key, visible: int | None = None) -> Binary:
    """Read Triton's output. `visible` counts the parameters if the key declares none."""
    ptx, launch = kernel.asm["ptx"], _launch(kernel.metadata)
    if visible is None:
        visible = len(launch.parameter_codes(key.args))
    hidden = max(len(parameter_sizes(ptx, launch.symbol)) - visible, 0)
    launch = launch._replace(hidden_pointers=hidden)
    return Binary(kernel.asm["cubin"], ptx, get_ptxas(key.arch).version, launch)


def with_ptxas(binary: Binary, arch: int, tools: Tools) -> Binary:
    """Note which of its own programs Triton ran, since a variable for the other changes nothing."""
    if (path := get_ptxas(arch).path) in tools["ptxas"].values():
        return binary
    return binary._replace(metadata={**binary.metadata, "ptxas": os.path.basename(path)})


def compile_time_values(key: Key) -> dict[str, Any]:
    types = {name: tl.str_to_ty(DTYPES[dtype].triton, None) for name, dtype in key.types.items()}
    return {**key.constants, **types}


def _source(function: Any, key: Key) -> Any:
    main = next(iter(key.files))
    if not isinstance(function, JITFunction):
        raise CompileError(
            f"{main} has no function {key.function!r} "
            "decorated with @triton.jit or @gluon.jit alone"
        )
    names = [arg.name for arg in key.args]
    if (run_time := [p.name for p in function.params if not p.is_constexpr]) != names:
        raise CompileError(f"{key.function} in {main} takes {run_time}, but {names} are declared")
    parameters = [p for p in function.params if p.is_constexpr]
    values = {p.name: p.default for p in parameters if p.has_default} | compile_time_values(key)
    if missing := [p.name for p in parameters if p.name not in values]:
        raise CompileError(f"{key.function} in {main} needs the undeclared constants {missing}")
    # A misspelt name would otherwise leave the parameter at its default.
    if unused := [name for name in key.constants if name not in function.arg_names]:
        raise CompileError(f"{key.function} in {main} has no constexpr parameters {unused}")

    signature = dict.fromkeys(function.arg_names, "constexpr")
    signature |= {arg.name: _triton_type(arg, function.is_gluon()) for arg in key.args}
    attributes = {
        (function.arg_names.index(arg.name),): [["tt.divisibility", arg.multiple]]
        for arg in key.args
        if arg.kind != "tensor_map" and arg.multiple > 1
    }
    constants = {p.name: values[p.name] for p in parameters}
    return source_type(function)(function, signature, constants, attributes)


def source_type(function: Any) -> Any:
    if not function.is_gluon():
        return ASTSource
    return importlib.import_module("triton.experimental.gluon._runtime").GluonASTSource


def _triton_type(arg: Arg, gluon: bool) -> str:
    element = DTYPES[arg.dtype].triton
    if arg.kind != "tensor_map":
        return f"*{element}" if arg.kind == "pointer" else element
    if not gluon:
        return f"tensordesc<{element}{list(arg.box)}>"
    from triton.experimental.gluon.language import NVMMASharedLayout

    layout = NVMMASharedLayout.get_default_for(list(arg.box), tl.str_to_ty(element, None))
    return f"tensordesc<{element}{list(arg.box)},{layout!r}>"


def _launch(metadata: Any) -> Launch:
    return Launch(
        symbol=metadata.name,
        threads=[32 * metadata.num_warps, 1, 1],
        shared_bytes=metadata.shared,
        cluster=[metadata.num_ctas, 1, 1],
        blocks_per_program=metadata.num_ctas,
        tensor_maps=[
            (list(tensor_map["block_size"]), _SWIZZLE_BYTES[tensor_map["swizzle"]])
            for tensor_map in getattr(metadata, "tensordesc_meta", None) or ()
        ],
        tensor_map_extents=True,
        scratch_bytes=metadata.global_scratch_size,
    )


def _explain(error: Exception, key: Key) -> str:
    """The error with its file and line, which Triton gives only relative to a function."""
    place = next(iter(key.files))
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename in key.files:
            place = f"{frame.filename}:{frame.lineno}"
    messages = []
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, CompilationError):
            place = _locate(cause, key.files) or place
        messages.append(f"{type(cause).__name__}: {cause}")
        cause = cause.__cause__
    return f"{place}: " + "\n".join(messages)


def _locate(error: Any, files: Snapshot) -> str | None:
    function = (error.src or "").strip()
    for name, text in files.items():
        if function and (start := text.find(function)) >= 0:
            lines_before = text.count("\n", 0, start)
            return f"{name}:{lines_before + getattr(error.node, 'lineno', 1)}"
    return None
