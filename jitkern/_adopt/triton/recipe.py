"""What Triton is about to compile, as a row of a manifest."""

import os
import sys
from collections import namedtuple
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import triton
from triton.compiler import make_backend

from jitkern._adopt.triton.extraction import Extraction, Unreplayable, surprises_as_unreplayable
from jitkern._adopt.triton.forms import map_type
from jitkern._adopt.triton.inputs import variables_of
from jitkern._adopt.triton.knobs import (
    keyed_variables,
    libdevice_digest,
    other_variables,
    refuse_unkeyed,
)
from jitkern._adopt.triton.patches import foreign_home, patch_in_reach
from jitkern._base.errors import CompileError
from jitkern._compilers.triton import LIBDEVICE_VARIABLE
from jitkern._manifest.ecosystems import Row
from jitkern._model.arch import OLDEST, arch_name

# Their defaults vary with Triton's version or its environment, or people look for them.
_ALWAYS_STATED = ("num_warps", "num_stages", "enable_fp_fusion", "ptx_options")
ALIGNED = [["tt.divisibility", 16]]

_Specialization = namedtuple("_Specialization", ["constants", "signature"])


def target_arch(target: Any) -> int:
    if target.backend != "cuda" or target.arch < OLDEST:
        raise Unreplayable(f"it runs on {target.backend} {target.arch}, not sm_{OLDEST} or newer")
    return int(target.arch)


class Spelling(NamedTuple):
    row: Row
    extraction: Extraction


def spellings_of(function: Any, make_row: Callable[[Extraction], Row]) -> list[Spelling]:
    """The row to record, and then the one that release 0.1.0 stored, if that is another."""
    extraction = Extraction(function)
    found = [Spelling(make_row(extraction), extraction)]
    if extraction.drops_a_name:
        found.append(Spelling(make_row(literal := Extraction(function, literal=True)), literal))
    return found


@surprises_as_unreplayable()
def describe(source: Any, target: Any, options: dict[str, Any]) -> list[Spelling]:
    return spellings_of(source.fn, partial(_row, source, target, options))


def _row(source: Any, target: Any, options: dict[str, Any], extraction: Extraction) -> Row:
    arch, function, constants = target_arch(target), source.fn, {}
    for path, value in source.constants.items():
        if isinstance(value, int) and value == 1 and not function.params[path[0]].is_constexpr:
            value = 1  # an enum too, which for any other value would be a plain integer
        place = ".".join([function.arg_names[path[0]], *map(str, path[1:])])
        constants[place] = extraction.constant(value)
    args = {}
    for index, name in enumerate(function.arg_names):
        kind = map_type(source.signature[name], (index,), partial(_marked, source.attrs))
        if kind != "constexpr":
            args[name] = kind if isinstance(kind, str) else extraction.expression(kind)
    if patch := patch_in_reach([*extraction.texts(), *map(str, constants.values())]):
        raise Unreplayable(f"the program has replaced {patch}")
    if home := foreign_home(source.make_ir):
        raise Unreplayable(f"{home} makes its IR")
    stated = _options(target, options) | _symbol(source, extraction.op) | _environment(extraction)
    return {
        "op": extraction.op,
        "arch": arch_name(arch),
        "constants": constants,
        "options": stated,
        "args": args,
        **({"variables": others} if (others := other_variables()) else {}),
    }


def _marked(attributes: dict[tuple[int, ...], Any], kind: Any, path: tuple[int, ...]) -> Any:
    """A type, with `:16` where Triton assumes a multiple of 16."""
    if kind == "constexpr" or not attributes.get(path):
        return kind
    if attributes[path] != ALIGNED:
        raise Unreplayable(f"an argument has the attributes {attributes[path]}")
    return f"{kind}:16"


def _options(target: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The compile options, without the defaults, many of which hold only for one arch."""
    knobs = triton.knobs
    defaults = vars(make_backend(target).parse_options({"enable_fp_fusion": True}))
    libraries = dict(given["extern_libs"])
    libdevice = libdevice_digest(path := libraries.pop("libdevice"))
    callbacks = getattr(sys.modules.get("triton._instrumentation"), "_callbacks", None)
    for what, used in {
        "links a library of its own": libraries
        or (libdevice and path != os.environ.get(LIBDEVICE_VARIABLE)),
        "has its IR overridden": given["ir_override"] or knobs.compilation.override,
        "is instrumented": given["instrumentation_mode"] or callbacks,
        "is compiled for another arch than the GPU's": given["arch"] != f"sm{target.arch}",
        "is compiled through add_stages_inspection_hook": knobs.runtime.add_stages_inspection_hook,
    }.items():
        if used:
            raise Unreplayable(f"it {what}")
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in given.items()
        if value is not None and (name in _ALWAYS_STATED or value != defaults[name])
        if name != "extern_libs"
    } | ({"libdevice": libdevice} if libdevice else {})


def refuse_other_options(built: Row, given: dict[str, Any], stated: Row) -> None:
    """Raise if a default is not the same here as it was in the compiler's process."""
    for name, value in given.items():
        is_same = built.get(name) == (list(value) if isinstance(value, tuple) else value)
        if not (is_same or name in stated or name == "extern_libs"):
            raise Unreplayable(f"the program has changed the default of the option {name}")


def _symbol(source: Any, op: str) -> dict[str, str]:
    """The name from `@triton.jit(repr=...)`, which only this process can work out."""
    names = source.fn.arg_names
    constants = {names[path[0]]: v for path, v in source.constants.items() if len(path) == 1}
    symbol = source.fn.repr(_Specialization(constants, source.signature)).rpartition(".")[2]
    return {} if symbol == op else {"symbol": symbol}


def _environment(extraction: Extraction) -> dict[str, dict[str, str]]:
    """The variables that steer Triton, and those that the kernel's own Python reads."""
    refuse_unkeyed(variables := keyed_variables())
    try:
        names = variables_of(extraction.files)
    except CompileError as error:
        raise Unreplayable(str(error).partition(", which")[0]) from None
    variables |= {name: os.environ[name] for name in names if name in os.environ}
    return {"environment": dict(sorted(variables.items()))} if variables else {}
