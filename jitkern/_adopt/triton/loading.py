"""Loads the cached binaries of adopted kernels ahead of their first launch."""

from contextlib import suppress

from jitkern._adopt.triton.keys import Specialization
from jitkern._base.errors import DamagedEntry, DriverError
from jitkern._base.memo import Memo
from jitkern._base.settings import current_settings
from jitkern._compilers.toolchain import installed_versions
from jitkern._cuda.driver import device_facts
from jitkern._cuda.launcher import Loaded, load
from jitkern._model.arch import arch_name
from jitkern._storage.store import local_stores

# By the binary itself, so that the look-up alone still decides which one runs.
preloaded: Memo[tuple[bytes, int], Loaded] = Memo()


def preload(ordinal: int) -> int:
    """Load every one that the layers and the cache hold for the device, and return how many."""
    arch, before = arch_name(device_facts(ordinal).arch), len(preloaded)
    names = {f"{Specialization.name}-{v}" for v in installed_versions(Specialization.name)}
    for store in local_stores(current_settings()):
        for path in store.paths():
            if path.stem in names and path.parts[-4] == arch:
                # An autotuner's candidate may be too large. Any other fault recurs at first use.
                with suppress(DamagedEntry, DriverError, OSError):
                    if (entry := store.read(path)) and (entry.cubin, ordinal) not in preloaded:
                        preloaded[entry.cubin, ordinal] = load(entry.launch.symbol, entry, ordinal)
    return len(preloaded) - before
