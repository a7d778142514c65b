"""Loading kernels ahead of the first request, or of a graph capture."""

from jitkern._base.errors import CompileError, DriverError
from jitkern._base.events import warn_once
from jitkern._base.memo import on_preload
from jitkern._base.settings import current_settings, log
from jitkern._cache.lookup import look_up
from jitkern._cuda.devices import cuda_ordinal, device_info
from jitkern._declare.kernel import Kernel
from jitkern._declare.registry import choose, known_kernels
from jitkern._declare.tuning.problem import stored_problems
from jitkern._declare.variant import Variant
from jitkern._model.arch import arch_name


def preload(*kernels: Kernel | str, device: object = "cuda") -> int:
    """Load onto `device` each variant that some tier of the cache holds, and return how many.

    `kernels` are `Kernel`s or names of ops or functions; by default, all that are declared, and
    the adopted Triton kernels. Nothing is compiled. What cannot be loaded is left to its first use.
    """
    known = known_kernels()
    chosen = [kernel for wanted in kernels for kernel in _matching(wanted, known)] or known
    ordinal = cuda_ordinal(device)
    arch = device_info(ordinal).arch
    loaded = sum(_load_cached(kernel, arch, ordinal) for kernel in dict.fromkeys(chosen))
    loaded += 0 if kernels else sum(load(ordinal) for load in on_preload)
    if loaded:
        log.info("preloaded %d variants on cuda:%d", loaded, ordinal)
    else:
        log.warning("preloaded nothing; is the cache warmed for %s?", arch_name(arch))
    return loaded


def _matching(wanted: Kernel | str, known: list[Kernel]) -> list[Kernel]:
    if isinstance(wanted, Kernel):
        return [wanted]
    if not isinstance(wanted, str):
        raise TypeError(f"preload takes Kernels, op names and device=, not {wanted!r:.80}")
    ops = choose("op", [wanted], (kernel.op for kernel in known))
    return [kernel for kernel in known if kernel.op in ops]


def _chosen_candidates(kernel: Kernel, ordinal: int) -> list[Variant]:
    """What autotuning chose on this model of GPU, in place of the declared variants."""
    device = device_info(ordinal)
    problems = stored_problems(kernel.variants(device.arch), device.arch, current_settings())
    winners = (one.winner(look_up(one.entry_key)) for one in problems if one.gpu == device.name)
    return list(dict.fromkeys(winner for winner in winners if winner and winner.config))


def _load_cached(kernel: Kernel, arch: int, ordinal: int) -> int:
    loaded = 0
    for variant in [*kernel.variants(arch), *_chosen_candidates(kernel, ordinal)]:
        try:
            if look_up(variant.key(arch)):
                variant.load(ordinal)
                loaded += 1
        except (CompileError, DriverError, OSError) as error:
            # The op may never use this variant, or may have a portable one to fall back on.
            warn_once((kernel, "preload"), f"cannot preload {kernel.op}: {error}")
    return loaded
