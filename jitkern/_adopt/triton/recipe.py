"""What Triton is about to compile, as a row of a manifest."""

from collections import namedtuple
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler import make_backend

from jitkern._adopt.triton.extraction import Extraction, Unreplayable, surprises_as_unreplayable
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
        kind = _marked(source.signature[name], (index,), source.attrs)
        if kind != "constexpr":
            args[name] = kind if isinstance(kind, str) else extraction.expression(kind)
    return {
        "op": extraction.op,
        "arch": arch_name(arch),
        "constants": constants,
        "options": _options(target, options) | _symbol(source, extraction.op) | _environment(),
        "args": args,
    }


def _marked(kind: Any, path: tuple[int, ...], attributes: dict[tuple[int, ...], Any]) -> Any:
    """A type, or a tuple of them, with `:16` where Triton assumes a multiple of 16."""
    if isinstance(kind, tuple):
        items = [_marked(item, (*path, i), attributes) for i, item in enumerate(kind)]
        return type(kind)(*items) if hasattr(kind, "_fields") else tuple(items)
    if kind == "constexpr" or not attributes.get(path):
        return kind
    if attributes[path] != ALIGNED:
        raise Unreplayable(f"an argument has the attributes {attributes[path]}")
    return f"{kind}:16"


def _options(target: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The compile options, without the defaults, many of which hold only for one arch."""
    knobs = triton.knobs
    defaults = vars(make_backend(target).parse_options({"enable_fp_fusion": True}))
    bundled = Path(triton.backends.nvidia.__file__).with_name("lib")
    for what, used in {
        "links a library of its own": any(
            Path(path).parent != bundled for _, path in given["extern_libs"]
        ),
        "has its IR overridden": given["ir_override"] or knobs.compilation.override,
        "is instrumented": given["instrumentation_mode"],
        "is compiled for another arch than the GPU's": given["arch"] != f"sm{target.arch}",
        "is compiled through add_stages_inspection_hook": knobs.runtime.add_stages_inspection_hook,
    }.items():
        if used:
            raise Unreplayable(f"it {what}")
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in given.items()
        if value is not None and (name in _ALWAYS_STATED or value != defaults[name])
    }


def _symbol(source: Any, op: str) -> dict[str, str]:
    """The name from `@triton.jit(repr=...)`, which only this process can work out."""
    names = source.fn.arg_names
    constants = {names[path[0]]: v for path, v in source.constants.items() if len(path) == 1}
    symbol = source.fn.repr(_Specialization(constants, source.signature)).rpartition(".")[2]
    return {} if symbol == op else {"symbol": symbol}


def _environment() -> dict[str, dict[str, str]]:
    """The variables that Triton itself counts as changing a binary."""
    variables = dict(sorted(get_cache_invalidating_env_vars().items()))
    for stated_elsewhere in ("TRITON_DEFAULT_FP_FUSION", "TRITON_DISABLE_LINE_INFO"):
        variables.pop(stated_elsewhere, None)
    if triton.knobs.compilation.allow_non_constexpr_globals:
        variables["TRITON_ALLOW_NON_CONSTEXPR_GLOBALS"] = "true"
    return {"environment": variables} if variables else {}
