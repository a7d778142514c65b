"""Brings `torch.compile` under the cache. docs/torch-compile.md is the manual.

`torch.compiler.save_cache_artifacts` gives one blob for a whole process. It lacks the kernels that
tuning compiles at the first launch, and nothing in torch 2.11 forbids a compile. So the functions
by which Inductor finds, saves and builds graphs and kernels are wrapped instead.
"""

import sys
from types import ModuleType

from jitkern._adopt._shared.patching import Patches, begin
from jitkern._adopt.inductor import (
    cpu_kernels,
    details,
    graphs,
    kernels,
    padding,
    pickling,
    tracing,
)
from jitkern._adopt.inductor.installation import (
    GENERATED_MODULES,
    check_torch_version,
    prepare_import,
)
from jitkern._adopt.inductor.settings import UNKEYED_SETTING
from jitkern._base.origins import declaring_module


def adopt_inductor() -> None:
    """From now on, the graphs and kernels of `torch.compile` go through the cache.

    That holds here and in the processes that this one starts, and adopts Triton too. Call it
    before anything is compiled. It does not initialise CUDA, and may be repeated.
    """
    adopt(declaring_module(sys._getframe(1)))


def adopt(owner: str | None) -> None:
    import torch

    check_torch_version(torch.__version__)
    if patches := begin("inductor", owner):
        prepare_import()
        patches.when_imported("triton", lambda _: _adopt_triton(patches, owner))
        patches.when_imported("torch._inductor.config", lambda c: _leave_out_of_keys(patches, c))
        for module in (details, pickling, tracing, graphs, kernels, cpu_kernels, padding):
            for place, replacement in module.WRAPPED.items():
                patches.wrap(place, replacement)


def _adopt_triton(patches: Patches, owner: str | None) -> None:
    """Its driver needs no C compiler, and it covers the kernels that run outside any graph."""
    from jitkern._adopt.triton import adoption, compiling

    adoption.adopt(owner)
    compiling.covered_modules.append(GENERATED_MODULES)
    patches.callback(compiling.covered_modules.remove, GENERATED_MODULES)


def _leave_out_of_keys(patches: Patches, config: ModuleType) -> None:
    config._cache_config_ignore_prefix.append(UNKEYED_SETTING)
    patches.callback(config._cache_config_ignore_prefix.remove, UNKEYED_SETTING)
