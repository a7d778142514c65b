"""Declarations of the built-in kernels, apart from `jitkern.ops` so that warming needs no torch."""

from jitkern._builtin import block_sparse, ltx2, neighborhood, varlen, wan

__all__ = ["block_sparse", "ltx2", "neighborhood", "varlen", "wan"]
