"""Stands where CuPy calls NVRTC, and asks the cache instead."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from jitkern._adopt._shared import uncached
from jitkern._adopt.cupy import headers
from jitkern._adopt.cupy.keys import SOURCE, cupy_key
from jitkern._base.errors import CacheMiss, CompileError
from jitkern._base.events import recording_to
from jitkern._cache.lookup import get
from jitkern._compilers.toolchain import installed_version
from jitkern._manifest.ecosystems import Row
from jitkern._manifest.format import Source
from jitkern._manifest.recording import record
from jitkern._model.arch import OLDEST, arch_name
from jitkern._model.key import Snapshot
from jitkern._sources.cuda_directives import first_kernel

_FOLDER_FLAG = re.compile(r"\s*(?:-I|--include-path)[=\s]*(.*)", re.DOTALL)
_LINE_INFO = "-lineinfo", "--generate-line-info"  # dropped, since it puts paths into a binary
# Flags that read, link or name files which no key would hold.
_OUTSIDE_FLAG = re.compile(
    r"\s*--?(pre-include|include(?!-)|[\w-]*pch|dlto|G$|device-debug|DCUPY_USE_JITIFY)"
)
_NOWHERE = Path("/jitkern/absent")  # CuPy puts a source in an empty folder
# From 14.3 on, CuPy adds its `-I` flags later, with these functions and in this order.
_ADDERS = {
    "use_toolkit_headers": "add_runtime_include_dirs",
    "use_bundled_headers": "add_cupy_include_dirs",
}
# Any other argument, which a later CuPy may add, could change the binary.
_KNOWN = {"source", "options", "arch", "backend", "name_expressions", "log_stream", *_ADDERS}
_KNOWN |= {"extra_source", "enable_cooperative_groups", "cache_in_memory", "jitify", "to_ltoir"}


def compile_cached(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    call = inspect.signature(original).bind(*args, **options)
    call.apply_defaults()
    given, compiler = call.arguments, sys.modules[original.__module__]
    op = first_kernel(given["source"]) or "cupy_module"
    arch = str(given["arch"] or compiler._get_arch())
    if reason := _obstacle(given, arch, compiler):
        uncached.forbid_if_strict(op, f"CuPy's {op}", reason)
    else:
        try:
            return _module(op, given, int(arch), compiler)
        except CompileError as error:
            reason = f"it does not compile apart from CuPy: {str(error).strip()[-300:]}"
            uncached.forbid_if_strict(op, f"CuPy's {op}", reason)
    module = original(*args, **options)  # if the source is at fault, this raises CuPy's own error
    uncached.note(op, f"CuPy's {op}", reason)
    return module


def _obstacle(given: Mapping[str, Any], arch: str, compiler: Any) -> str | None:
    flag = next(filter(_OUTSIDE_FLAG.match, given["options"]), None)
    unknown = min(given.keys() - _KNOWN, default=None)
    loaded, ours = "{}.{}".format(*compiler._get_nvrtc_version()), installed_version("cupy")
    obstacles = {
        f"jitkern does not know this CuPy's argument {unknown}": unknown,
        f"it is compiled by {given['backend']}": given["backend"] != "nvrtc",
        "it is compiled through Jitify": given["jitify"],
        "it is compiled for linking": given["to_ltoir"]
        or compiler._is_cudadevrt_needed(given["options"]),
        f"it is compiled with {flag}": flag,
        "CUPY_COMPILE_WITH_PTX is set": compiler._use_ptx,
        "CUPY_CUDA_COMPILE_WITH_DEBUG is set": compiler._get_bool_env_variable(
            "CUPY_CUDA_COMPILE_WITH_DEBUG", False
        ),
        f"CuPy has loaded NVRTC {loaded}, and not the one that jitkern finds": bool(
            ours and not ours.startswith(f"{loaded}.")
        ),
        f"it is for sm_{arch}": not arch.isdecimal() or int(arch) < OLDEST,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _module(op: str, given: Mapping[str, Any], arch: int, compiler: Any) -> Any:
    options = given["options"]
    for asked in filter(given.get, _ADDERS):
        options = getattr(compiler._core, _ADDERS[asked])(options)
    flags, folders = _without_folders([*options, "-ftz=true"])  # as CuPy adds
    beside = Path.cwd() if given["cache_in_memory"] else _NOWHERE
    files = headers.snapshot(beside / SOURCE, given["source"], folders)
    names = sorted(given["name_expressions"] or ())
    row: Row = {"op": op, "cupy": sys.modules["cupy"].__version__, "flags": flags}
    row |= {"names": names} if names else {}
    row |= {"edited_headers": edits} if (edits := headers.edits()) else {}
    try:
        entry = get(cupy_key(row, files, arch))
    except CacheMiss:
        _record(row, files, arch)
        raise
    _record(row, files, arch)
    if (log_stream := given["log_stream"]) is not None:
        log_stream.write(entry.metadata.get("log", ""))
    module = compiler.function.Module()
    module.load(entry.cubin)
    if names:
        module._set_mapping(dict(zip(names, entry.metadata["symbols"], strict=True)))
    return module


def _without_folders(options: Iterable[str]) -> tuple[list[str], list[Path]]:
    """The flags that hold no path, and the folders of headers."""
    flags, folders, rest = [], [], iter(options)
    for flag in rest:
        if named := _FOLDER_FLAG.fullmatch(flag):
            folders.append(Path(os.path.abspath(named[1].strip() or next(rest, ""))))
        elif flag not in _LINE_INFO:
            flags.append(flag)
    return flags, folders


def _record(row: Row, files: Snapshot, arch: int) -> None:
    if recording_to(row["op"]):
        sources = [Source(f"{row['op']}.cu", text, None) for text in files.values()]
        included = {"headers": [*files][1:]} if len(files) > 1 else {}
        names = [source.name for source in sources]
        record("cupy", row | {"arch": arch_name(arch), **included, "sources": names}, sources)
