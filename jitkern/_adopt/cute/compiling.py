"""Stands where CuTe DSL runs its passes, from a traced module to one with a cubin and host code."""

import copy
import hashlib
import inspect
import io
import os
import re
import sys
from typing import Any

from jitkern._adopt._shared import uncached
from jitkern._adopt._shared.patching import Original
from jitkern._adopt._shared.slots import Slot
from jitkern._adopt._shared.targets import key_of, targets_in
from jitkern._adopt.cute.keys import CuteModule
from jitkern._compilers.builds import file_sha256
from jitkern._model.key import digest

_OLDEST = 4, 6
_LINKED = re.compile(r"link-libraries='([^']*)'")
_DUMP = re.compile(r"-path=")
_HOLDS_LINES = re.compile(r"(preserve-line-info|enable-assertions)=true")
_FUNCTION = re.compile(r'sym_name = "cutlass__*(\w{1,48})', re.ASCII)


def compile_cached(original: Original, *args: Any, **options: Any) -> Any:
    call = inspect.signature(original).bind(*args, **options)
    call.apply_defaults()
    given = dict(call.arguments)
    compiler, module, pipeline = (given.pop(name) for name in ("self", "module", "pipeline"))
    linked = [path for paths in _LINKED.findall(pipeline) for path in paths.split(",") if path]
    if not all(map(os.path.isfile, linked)):
        return original(*args, **options)  # which will say so
    # Locations name the checkout's folder, and count only where they reach the binary.
    with_lines = bool(given.get("enable_debug_info") or _HOLDS_LINES.search(pipeline))
    text = module.operation.get_asm(print_generic_op_form=True, enable_debug_info=with_lines)
    op = found[1] if (found := _FUNCTION.search(text)) else "cute_kernel"
    if reason := _obstacle(pipeline, given):
        uncached.forbid_if_strict(op, f"CuTe DSL's {op}", reason)
        uncached.note(op, f"CuTe DSL's {op}", reason)
        return original(*args, **options)
    for path in sorted(linked, key=len, reverse=True):
        text, pipeline = (one.replace(path, file_sha256(path)) for one in (text, pipeline))
    flags = [*pipeline.replace("{", " ").replace("}", " ").split()]
    flags += (f"{name}={value}" for name, value in given.items())
    identity = {"flags": flags, "trace": hashlib.sha256(text.encode()).hexdigest()}
    row = {"op": op, "id": digest(identity | (needs := {"needs": _installation()})), **needs}
    row |= targets_in(flags)
    compiled = []

    def make() -> bytes:
        # The hook adds a wrapper from what the key does not hold, so it runs after every hit too.
        plain, bytecode = copy.copy(compiler), io.BytesIO()
        plain._post_compile_hook = None
        compiled.append(original(plain, *args[1:], **options))  # in place
        module.operation.write_bytecode(bytecode)
        return bytecode.getvalue()

    content = Slot(key_of(CuteModule.name, row), CuteModule.name, row, identity | needs).get(make)
    if not compiled:
        _become(module, type(module).parse(content, module.context))
    if compiler._post_compile_hook:
        compiler._post_compile_hook(module)
    return module


def _obstacle(pipeline: str, given: dict[str, Any]) -> str | None:
    version = getattr(sys.modules["cutlass"], "__version__", "0")
    if [*map(int, re.findall(r"\d+", version))] < [*_OLDEST]:
        return "this DSL is older than {}.{}".format(*_OLDEST)
    if _DUMP.search(pipeline) or given.get("remark_output"):
        return "its compiler is asked to keep a file"
    return None


def _installation() -> dict[str, str]:
    """The compiler's file is named for its CUDA, Python and CPU."""
    file = str(sys.modules["cutlass._mlir._mlir_libs._cutlass_ir"].__file__)
    binary = f"{os.path.basename(file)} of {os.path.getsize(file)} bytes"
    return {"CuTe DSL": sys.modules["cutlass"].__version__, "compiler's file": binary}


def _become(module: Any, other: Any) -> None:
    """In place, as the passes work, since callers go on with the module that they gave."""
    for operation in reversed(list(module.body.operations)):
        operation.erase()
    for operation in list(other.body.operations):
        module.body.append(operation)
    ours, theirs = module.operation.attributes, other.operation.attributes
    while len(ours):
        del ours[ours[0].name]
    for named in map(theirs.__getitem__, range(len(theirs))):  # versions iterate differently
        ours[named.name] = named.attr
