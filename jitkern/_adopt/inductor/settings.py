"""torch's settings that shape a graph, and the variables of the environment that they read."""

import ast
import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from jitkern._adopt.inductor import needs
from jitkern._base.environment import AT_START
from jitkern._compilers.triton import triton_release

# `$CXX`, which a worker with no compiler has no reason to set as the recording did.
UNKEYED_SETTING = "cpp.cxx"

_KEYED = "torch._inductor.config", "torch._inductor.config_comms", "torch._functorch.config"
# These are in no key of torch's, but decide which graph is traced.
_TRACING = "torch._dynamo.config", "torch.compiler.config", "torch.fx.experimental._config"
# Those of theirs that only log, check or locate.
HARMLESS_SETTINGS = re.compile(
    r"verbose|(^|_)(log|logs|debug|repro|c?profiler?|pgo|gc|dir)(_|$)|job_id|compile_id_prefix"
    r"|replay_record|suppress_errors|translation_validation|fake_tensor_cache"
)
# They sound harmless too, but change torch's key.
_KEYED_ANYWAY = "enrich_profiler_metadata", "trace.provenance_tracking_level"
_READ_IN_CPP = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"


def _counts(module: Any, setting: str) -> bool:
    if setting in _KEYED_ANYWAY:
        return True
    if module.__name__ in _TRACING:
        return not HARMLESS_SETTINGS.search(setting)
    ignored = UNKEYED_SETTING, *getattr(module, "_cache_config_ignore_prefix", ())
    return not setting.startswith(ignored)


def _values(names: tuple[str, ...]) -> dict[str, str]:
    return {
        setting: repr(value)
        for module in map(import_module, names)
        for setting, entry in module._config.items()
        if entry.alias is None and not getattr(entry, "deprecated", False)
        if _counts(module, setting)
        if isinstance(value := getattr(module, setting, None), bool | int | float | str | None)
    }


def tracing_settings() -> dict[str, str]:
    return _values(_TRACING)


def all_settings() -> dict[str, str]:
    """Every setting that this process has, by now, of those that decide which artifact it needs."""
    import torch

    found = _values(_KEYED + _TRACING)
    for module in map(import_module, _KEYED):
        lists = module.save_config_portable(ignore_private_configs=False).items()
        found |= {name: repr(v) for name, v in lists if isinstance(v, list | tuple | dict)}
    found["fp32_precision"] = torch.backends.cuda.matmul.fp32_precision
    found |= needs.of_cpp_kernel() | (needs.of_triton_kernel() if triton_release() else {})
    for name in (UNKEYED_SETTING, *needs.OF_THE_MACHINE):
        found.pop(name, None)
    return {name: re.sub(r" at 0x\w+", "", value) for name, value in found.items()}


@cache
def variables() -> dict[str, str]:
    """Those that the settings read, as this process was started with them.

    One that the program sets for itself is left out, since a check does not run the program.
    """
    names = {_READ_IN_CPP, *needs.cpp_variables()}
    if triton_release():
        from triton._C.libtriton import get_cache_invalidating_env_vars

        names |= {*get_cache_invalidating_env_vars(), *needs.triton_variables()}
        # Those that are read at import have no descriptor.
        text = Path(import_module("triton.knobs").__file__ or "").read_text()
        names.update(re.findall(r'env_\w+\("(\w+)"[^()]*\)\.get\(\)', text))
    for module in map(import_module, _KEYED + _TRACING):
        text = Path(module.__file__ or "").read_text()
        if any(f'"{name}"' in text for name in AT_START):
            names.update(name for setting, name in _readers(text) if _counts(module, setting))
    return {name: value for name, value in sorted(AT_START.items()) if name in names}


def _readers(text: str) -> Iterator[tuple[str, str]]:
    """Each setting of a file of them, with each name in capitals that its value may rest on."""
    body = ast.parse(text).body
    helpers = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}

    def names(node: ast.AST, seen: frozenset[str]) -> Iterator[str]:
        for one in ast.walk(node):
            if isinstance(one, ast.Constant) and str(one.value).isupper():
                yield str(one.value)
            elif isinstance(one, ast.Name) and one.id in helpers.keys() - seen:
                yield from names(helpers[one.id], seen | {one.id})

    def read(statements: list[ast.stmt], prefix: str) -> Iterator[tuple[str, str]]:
        for node in statements:
            if isinstance(node, ast.ClassDef):
                yield from read(node.body, f"{prefix}{node.name}.")
            elif not isinstance(node, ast.FunctionDef):
                for one in ast.walk(node):
                    if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store):
                        yield from ((prefix + one.id, name) for name in names(node, frozenset()))

    return read(body, "")
