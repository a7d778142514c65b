"""Brings the `@triton.jit` kernels of any library under the cache. docs/triton.md is the manual.

Triton's own hooks cannot do it all. `jit_cache_hook` can cancel a launch but not supply its binary,
and merely setting it breaks kernels whose constants are not JSON; a cache manager sees only hashes;
and before 3.9 nothing reports what the autotuner chose. So three attributes are replaced, none of
which a launch of a loaded kernel calls.
"""

import gc
from typing import Any

from jitkern._locking import importing

# Their modules stay loaded, since a captured graph may hold them.
_compiled_before: list[object] = []


def adopt_triton() -> None:
    """From now on, this process's `@triton.jit` launches and autotuning go through the cache.

    They are then recorded, warmed, counted and bound by strict mode like declared kernels. Call it
    before importing the libraries that hold them. It does not initialise CUDA, and may be repeated.
    """
    with importing:
        import triton
        from triton.runtime.autotuner import Autotuner
        from triton.runtime.jit import JITFunction

        from jitkern._adopt import compiling, driver, tuning

        if isinstance(vars(JITFunction).get("compile"), property):
            return
        JITFunction.compile = _fixed(compiling.compile_cached)
        Autotuner.cache_results = _fixed(not triton.knobs.runtime.interpret)
        Autotuner.check_disk_cache = tuning.choose
        compiling.listen()
        driver.register()
        if triton.runtime.driver._active is not None:
            _start_again(JITFunction, Autotuner)


def _fixed(value: object) -> property:
    """Triton sets these on each instance, and a property outranks what it has set or will set."""
    return property(lambda self: value, lambda self, ignored: None)


def _start_again(function_type: Any, autotuner_type: Any) -> None:
    """What has already run would otherwise be missing from the manifest, with no word said."""
    for thing in gc.get_objects():
        if issubclass(type(thing), function_type):
            for kernels, *_ in getattr(thing, "device_caches", {}).values():
                _compiled_before.extend(kernels.values())
                kernels.clear()
        elif issubclass(type(thing), autotuner_type):
            getattr(thing, "cache", {}).clear()
