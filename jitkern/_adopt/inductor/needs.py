"""What a kernel's binary takes from its machine and its compiler's settings, beside its source.

A kernel's id holds these. A graph is served only where those of its kernels hold, since its code
assumes them: a loop steps by the width of the CPU's vectors.
"""

import functools
import os
import re
from importlib import import_module
from pathlib import Path
from typing import Any

from jitkern._adopt.inductor.foreign import fingerprint
from jitkern._compilers.builds import file_sha256
from jitkern._compilers.toolchain import installed_version
from jitkern._model.key import digest

Needs = dict[str, str]

OF_THE_MACHINE = "cpu", "threads", "ptxas", "libdevice"  # the rest are settings

_EXTENSIONS = r"\b(?:adx|amx|asimd|avx|bf16|bmi|f16c|fma|gfni|i8mm|sme|ss?se|sve|vaes|vpclmul)\w*"
# What a worker with no compiler has no reason to set as the recording did.
UNKEYED_CPP_SETTINGS = "cpp.cxx", "cpp_cache_precompile_headers"
_KNOB_GROUPS = "compilation", "language", "nvidia", "runtime"
# They only log, watch or locate. Programs and libraries count by their bytes, not by their paths.
UNKEYED_KNOBS = re.compile(
    r"dump|always_compile|store_binary_only|front_end_debugging|listener|^(launch|kernel|jit)_.*hook"
    r"|^(cuobjdump|nvdisasm|ptxas|ptxas_blackwell|libcuda_path|libdevice_path)$"
)


def of_graph(source: str) -> Needs:
    triton = of_triton_kernel() if "async_compile.triton(" in source else {}
    return triton | (of_cpp_kernel() if "async_compile.cpp_pybinding(" in source else {})


def of_cpp_kernel() -> Needs:
    """torch's own key is the command line, which it cannot write without running the compiler."""
    import torch
    from torch._inductor import config

    names, variables = _read_by_cpp_builder()
    flags = {name: repr(functools.reduce(getattr, name.split("."), config)) for name in names}
    given = {name: os.environ[name] for name in variables if name in os.environ}
    threads = config.cpp.threads if config.cpp.threads > 0 else torch.get_num_threads()
    fixed = {} if config.cpp.dynamic_threads else {"threads": str(threads)}
    return {"cpu": _cpu(), "C++ flags": digest(flags)[:12]} | fixed | given


@functools.cache
def _cpu() -> str:
    """torch builds for the CPU at hand, with `-march=native`."""
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    found = sorted(re.findall(_EXTENSIONS, listed[1] if listed else ""))
    widest = next((name for name in ("avx512f", "avx2", "sve") if name in found), "other")
    return f"{widest}-{digest({'extensions': found})[:8]}"


@functools.cache
def _read_by_cpp_builder() -> tuple[list[str], list[str]]:
    """The settings and the variables that the files which write the command line name."""
    from torch._inductor import config

    folder = Path(config.__file__).parent
    text = "".join((folder / name).read_text() for name in ("cpp_builder.py", "cpu_vec_isa.py"))
    names = set(re.findall(r"\bconfig\.([\w.]+)", text)) & vars(config)["_config"].keys()
    variables = set(re.findall(r'"((?:TORCHINDUCTOR|ATEN)_\w+)"', text))
    return sorted(names.difference(UNKEYED_CPP_SETTINGS)), sorted(variables)


def cpp_variables() -> list[str]:
    return _read_by_cpp_builder()[1]


def of_triton_kernel() -> Needs:
    from triton import knobs
    from triton._C.libtriton import get_cache_invalidating_env_vars
    from triton.backends.nvidia.compiler import CUDAOptions

    # torch points Triton at the toolkit's libdevice, if at all, just before it compiles a kernel.
    tasks = import_module("torch._inductor.runtime.compile_tasks")
    if switch_libdevice := getattr(tasks, "_set_triton_libdevice_path", None):
        switch_libdevice()
    found = {name: os.environ.get(name) for name in triton_variables()}
    for group in (getattr(knobs, name) for name in _KNOB_GROUPS):
        for name, value in (vars(type(group)) | vars(group)).items():
            if not (name.startswith("_") or UNKEYED_KNOBS.search(name)):
                found[name] = _knob(value)
    found |= get_cache_invalidating_env_vars() | {"ptx_options": CUDAOptions.ptx_options}
    library = knobs.nvidia.libdevice_path
    found["libdevice"] = _file_digest(library, os.stat(library).st_mtime_ns) if library else "own"
    found["ptxas"] = installed_version("triton")
    return {name: value for name, value in found.items() if value}


def _knob(value: Any) -> str | None:
    """A value that was assigned or read at import. A variable's own is read from there."""
    if isinstance(value, str | int):
        return str(value) if value else None
    return fingerprint(value)


@functools.cache
def _file_digest(path: str, modified: int) -> str:
    return file_sha256(path)[:12]


@functools.cache
def triton_variables() -> list[str]:
    from triton import knobs

    groups = (getattr(knobs, name).knob_descriptors for name in _KNOB_GROUPS)
    return [
        k.key for group in groups for name, k in group.items() if not UNKEYED_KNOBS.search(name)
    ]
