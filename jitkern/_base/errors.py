"""The exceptions that jitkern raises, beside `TypeError` and `ValueError` for bad arguments."""


class JitkernError(Exception):
    """Base of jitkern's own errors."""


class CacheMiss(JitkernError, LookupError):
    """Strict mode is on and the kernel is not in the cache.

    Not a `RuntimeError`, so that nobody's fallback hides it.
    """


class CompileError(JitkernError, RuntimeError):
    """A kernel could not be compiled. The message holds the compiler's log."""


class CompilerMissing(CompileError, ImportError):
    """The kernel is not in the cache and its compiler is not installed."""


class DriverError(JitkernError, RuntimeError):
    """The CUDA driver is absent or refused a call. The device is still usable."""


class OutOfDeviceMemory(DriverError):
    """The driver had no memory for a call, which may work later."""


class TooLarge(DriverError):
    """A kernel needs more of something than a block may have on this device."""

    excess: tuple[int, int, str]  # what it needs, the limit, and of what


class Untunable(JitkernError):
    """A call's candidates cannot be compared."""


class DamagedEntry(JitkernError):
    """A file is not the cache entry that it should be."""


class RemoteError(JitkernError):
    """The shared tier failed or did not answer in time. A worker never sees it."""


class BadBundle(JitkernError):
    """A file is not a bundle that this release can import."""
