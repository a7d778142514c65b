"""Adopted kernels: Triton's own specialisations, compiled from the functions that were recorded."""

import json
import os
import pkgutil
from types import ModuleType
from typing import Any

import triton.language as tl

from jitkern._adopt.triton import keys  # noqa: F401 (messages need its kinds)
from jitkern._adopt.triton.forms import map_type
from jitkern._base.errors import CompileError
from jitkern._compilers.builds import file_sha256
from jitkern._compilers.child import Binary, parameter_sizes
from jitkern._compilers.toolchain import Tools
from jitkern._compilers.triton import LIBDEVICE_VARIABLE
from jitkern._compilers.triton.backend import binary, compile_source, source_type, with_ptxas
from jitkern._model.key import Key


def build(key: Key, tools: Tools) -> Binary:
    options = {n: tuple(v) if isinstance(v, list) else v for n, v in key.options.items()}
    del options["triton"]
    options.pop("environment", None)
    symbol = options.pop("symbol", None)
    if wanted := options.pop("libdevice", None):
        path = tools["libdevice"]
        if not (path and os.path.isfile(path) and file_sha256(path).startswith(wanted)):
            advice = f"set {LIBDEVICE_VARIABLE} to the same file"
            raise CompileError(f"it was recorded with another libdevice; {advice}")
        options["extern_libs"] = {"libdevice": path}

    def source(module: ModuleType) -> Any:
        function = getattr(module, key.function)
        if symbol:
            function._repr = lambda specialization: symbol
        signature, constants, attributes = _specialization(function.arg_names, key)
        return source_type(function)(function, signature, constants, attributes)

    kernel = compile_source(key, source, options)
    if unknown := sorted(options.keys() - kernel.metadata._asdict().keys()):
        raise CompileError(f"this version of Triton has no option {unknown[0]}")
    return with_ptxas(for_runtime(kernel, key), key.arch, tools)


def for_runtime(kernel: Any, key: Key) -> Binary:
    """Triton's output, with all that `CachedKernel` needs to stand for it."""
    fields = json.loads(json.dumps(kernel.metadata._asdict(), default=vars))
    fields.update(hash=None, extern_libs=None)  # they hold this machine's paths
    sizes = parameter_sizes(kernel.asm["ptx"], kernel.metadata.name)
    kinds: list[str] = []
    map_type(tuple(kernel.src.signature.values()), (), lambda kind, _: kinds.append(kind))
    metadata = {"triton": fields, "parameter_bytes": sizes}
    return binary(kernel, key, len(kinds) - kinds.count("constexpr"))._replace(metadata=metadata)


def _specialization(names: list[str], key: Key) -> tuple[dict[str, Any], Any, Any]:
    given = {name.partition(".")[0] for name in (*key.types, *key.constants)}
    if given != set(names):
        odd = ", ".join(sorted(given ^ set(names)))
        raise CompileError(f"the recorded arguments and the function disagree about {odd}")
    attributes = {}

    def unmarked(kind: Any, path: tuple[int, ...]) -> Any:
        if kind.endswith(":16"):
            attributes[path] = [["tt.divisibility", 16]]
        try:
            tl.str_to_ty(kind.removesuffix(":16"), None)
        except LookupError:
            raise CompileError(f"{names[path[0]]} has the unknown type {kind!r:.80}") from None
        return kind.removesuffix(":16")

    signature = {}
    for index, name in enumerate(names):
        text = key.types.get(name, "constexpr")
        kind = _evaluate(text) if text.startswith(("(", "_named(")) else text
        signature[name] = map_type(kind, (index,), unmarked)
    constants = {}
    for place, value in key.constants.items():
        name, *indices = place.split(".")
        path = (names.index(name), *map(int, indices))
        constants[path] = _evaluate(value) if isinstance(value, str) else value
    return signature, dict(sorted(constants.items())), attributes


def _evaluate(expression: str) -> Any:
    return eval(expression, {"_named": pkgutil.resolve_name})
