"""Declarations of the built-in kernels, apart from `jitkern.ops` so that warming needs no torch."""

from jitkern._builtin import (
    block_sparse,
    block_sparse_backward,
    ltx2,
    neighborhood,
    neighborhood_backward,
    varlen,
    wan,
)

__all__ = [
    "block_sparse",
    "block_sparse_backward",
    "ltx2",
    "neighborhood",
    "neighborhood_backward",
    "varlen",
    "wan",
]
