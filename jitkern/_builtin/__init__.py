"""Declarations of the built-in kernels, apart from `jitkern.ops` so that warming needs no torch."""

from jitkern._builtin import neighborhood, varlen

__all__ = ["neighborhood", "varlen"]
