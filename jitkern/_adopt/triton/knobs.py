"""Triton's settings, as the variables that give the compiler's process the same ones.

Every knob and every variable that Triton keys is taken, less those that are named here. So a knob
of a new release is keyed with no edit.
"""

import hashlib
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars

from jitkern._adopt.triton.extraction import Unreplayable
from jitkern._compilers.builds import file_sha256
from jitkern._compilers.triton import LIBDEVICE_VARIABLE, PTXAS_VARIABLES, Triton

# For the launcher, Triton's own cache, its autotuner, its profiler and other GPUs.
_OTHER_GROUPS = ("build", "cache", "redis", "autotuning", "proton", "amd")
_SHAPE_NO_BINARY = {
    *("TRITON_ALWAYS_COMPILE", "TRITON_STORE_BINARY_ONLY", "TRITON_FRONT_END_DEBUGGING"),
    *("TRITON_CUOBJDUMP_PATH", "TRITON_NVDISASM_PATH", "TRITON_LIBCUDA_PATH"),
    *("TRITON_DUMP_PTXAS_LOG", "TRITON_DUMP_MIR", "MLIR_DUMP_PATH", "TRITON_INTERPRET"),
    "TRITON_DISABLE_LINE_INFO",  # no binary of ours has any
}
# These act through a kernel's options, or the compiler's version, which are keyed in their place.
_STATED_ELSEWHERE = {
    *("TRITON_DEFAULT_FP_FUSION", "TRITON_FPSAN_HOMOMORPHIC_CASTS", "PTXAS_OPTIONS"),
    *(LIBDEVICE_VARIABLE, *PTXAS_VARIABLES.values()),
}
_BUNDLED = Path(triton.__file__).parent / "backends/nvidia/lib/libdevice.10.bc"

_file_sha256 = cache(file_sha256)  # as in Triton, a process reads each file once


@cache
def _knobs() -> list[tuple[Any, str, Any]]:
    groups = vars(triton.knobs).items()
    return [
        (group, name, knob)
        for title, group in groups
        if isinstance(group, triton.knobs.base_knobs) and title not in _OTHER_GROUPS
        for name, knob in group.knob_descriptors.items()
        if knob.key not in _SHAPE_NO_BINARY
    ]


def _changed() -> Iterator[tuple[str, str | None]]:
    """Each knob that is set, and its value unless that is the default."""
    for group, name, knob in _knobs():
        if name in vars(group) or knob.key in os.environ:
            is_program = knob.key in PTXAS_VARIABLES.values()  # reading that knob would run it
            value = vars(group).get(name) if is_program else getattr(group, name)
            text = str(value).lower() if isinstance(value, bool) else str(value)
            yield knob.key, None if value in (None, getattr(knob, "default", None)) else text


def keyed_variables() -> dict[str, str]:
    variables = get_cache_invalidating_env_vars()
    for name, value in _changed():
        if value is None:
            if name not in variables or variables[name] in ("false", "true"):
                continue  # Triton keys a switch that is set to its default, and so did 0.2.0
            del variables[name]
        elif variables.get(name) not in ("false", "true") or value in ("false", "true"):
            variables[name] = value
    left_out = _SHAPE_NO_BINARY | _STATED_ELSEWHERE
    return {name: value for name, value in sorted(variables.items()) if name not in left_out}


def other_variables() -> dict[str, str]:
    """A hash of each setting that shapes a binary in another way, for a check to compare."""
    values = {name: value for name, value in _changed() if value and name in _STATED_ELSEWHERE}
    values["TRITON_DEBUG"] = "true" * bool(triton.knobs.runtime.debug)
    values["TRITON_INSTRUMENTATION_MODE"] = triton.knobs.compilation.instrumentation_mode
    if path := values.get(LIBDEVICE_VARIABLE):
        values[LIBDEVICE_VARIABLE] = libdevice_digest(path) if os.path.isfile(path) else path
    values |= dict.fromkeys(PTXAS_VARIABLES.values(), "")
    if found := Triton.installed():
        values |= dict.fromkeys(found.ptxas, "named")
    return {n: hashlib.sha256(v.encode()).hexdigest()[:12] for n, v in sorted(values.items()) if v}


def libdevice_digest(path: str) -> str:
    """Empty for Triton's own libdevice, wherever it lies."""
    if path == str(_BUNDLED) or _file_sha256(path) == _file_sha256(str(_BUNDLED)):
        return ""
    return _file_sha256(path)[:16]


def refuse_unkeyed(variables: dict[str, str]) -> None:
    """Raise for a setting that the compiler's process cannot be given."""
    for name in variables:
        if name.endswith(("_PATH", "_PATHS")):
            raise Unreplayable(f"it is compiled with the files that {name} names")
    for name, value in _changed():
        if value and name in PTXAS_VARIABLES.values() and value != os.environ.get(name):
            raise Unreplayable(f"its ptxas is set by a knob alone; set {name}")
    if "TRITON_KERNEL_DUMP" in variables:
        raise Unreplayable("TRITON_KERNEL_DUMP asks for Triton's own compile")
