"""Brings the `@triton.jit` kernels of any library under the cache. docs/triton.md is the manual.

Triton's own hooks cannot do it all. `jit_cache_hook` can cancel a launch but not supply its binary,
and merely setting it breaks kernels whose constants are not JSON; a cache manager sees only hashes;
and before 3.8 nothing reports what the autotuner chose. So attributes of its classes are replaced.
"""

import gc
import sys
from collections.abc import Iterable
from typing import Any

from jitkern._adopt._shared.patching import begin
from jitkern._base.locking import importing
from jitkern._base.memo import on_forget, on_preload
from jitkern._base.origins import declaring_module

# Their modules stay loaded, since a captured graph may hold them.
_compiled_before: list[object] = []


def adopt_triton() -> None:
    """From now on, this process's `@triton.jit` launches and autotuning go through the cache.

    They are then recorded, warmed, counted and bound by strict mode like declared kernels, here and
    in the processes that this one starts. Call it before importing the libraries that hold them. It
    does not initialise CUDA, and may be repeated.
    """
    adopt(declaring_module(sys._getframe(1)))


def adopt(owner: str | None) -> None:
    """`owner` is the module that asks. The pytest fixture undoes an adoption that has none."""
    import triton
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    def forget() -> None:
        _start_again(list(compiling.functions.values()), list(tuning.tuners.values()))

    with importing:
        from jitkern._adopt.triton import (
            compiling,
            dispatch,
            driver,
            loading,
            monitors,
            torch_bmm,
            tuning,
        )
        from jitkern._adopt.triton.patches import watch

        if (patches := begin("triton", owner)) is None:
            return
        watch()
        keeps_choices = not triton.knobs.runtime.interpret
        patches.set(JITFunction, "compile", _fixed("compile", compiling.compile_cached))
        patches.set(Autotuner, "cache_results", _fixed("cache_results", keeps_choices))
        patches.set(Autotuner, "check_disk_cache", tuning.choose)
        patches.set(triton.knobs.compilation, "listener", compiling.listener())
        patches.wrap(monitors.PLACE, monitors.call_hook, optional=True)
        dispatch.install(patches)
        driver.install(patches)
        patches.wrap(torch_bmm.PLACE, torch_bmm.outer_product, optional=True)
        on_forget.append(forget)
        patches.callback(on_forget.remove, forget)
        patches.callback(forget)
        on_preload.append(loading.preload)
        patches.callback(on_preload.remove, loading.preload)
        if triton.runtime.driver._active is not None:
            # What has already run would otherwise be missing from the manifest, with no word said.
            everything = gc.get_objects()
            _start_again(
                [thing for thing in everything if issubclass(type(thing), JITFunction)],
                [thing for thing in everything if issubclass(type(thing), Autotuner)],
            )


def _fixed(name: str, value: object) -> property:
    """A property that always gives `value`, whatever Triton assigns on an instance."""
    return property(lambda self: value, lambda self, own: vars(self).update({name: own}))


def _start_again(functions: Iterable[Any], tuners: Iterable[Any]) -> None:
    for function in functions:
        for kernels, *_ in getattr(function, "device_caches", {}).values():
            _compiled_before.extend(kernels.values())
            kernels.clear()
    for tuner in tuners:
        getattr(tuner, "cache", {}).clear()
