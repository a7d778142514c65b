"""Whether a variant can be had, answered without compiling it or importing a compiler."""

from jitkern import _cache, _settings
from jitkern._arch import parse_arch
from jitkern._compilers import installed_version
from jitkern._variant import Variant


def is_available(variant: Variant, arch: object) -> bool:
    """Whether `variant` runs on `arch`, and either may be compiled or is in the cache."""
    kernel, number = variant.kernel, parse_arch(arch)
    if number not in kernel._archs:
        return False
    if installed_version(kernel._compiler) and not _settings.current().strict:
        return True
    return _cache.look_up(kernel._key(variant, number)) is not None
