"""Declarations of the built-in kernels, apart from `jitkern.ops` so that warming needs no torch."""

from jitkern._builtin import ltx2, neighborhood, varlen

__all__ = ["ltx2", "neighborhood", "varlen"]
