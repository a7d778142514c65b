"""What the built-in ops' autotuners share: buckets of sizes, and data to measure on."""

import torch
from torch import Tensor

from jitkern._declare.variant import Variant


def bucket(count: int, most: int) -> int:
    """The largest power of four that is at most both."""
    return 1 << (max(min(count, most), 1).bit_length() - 1) // 2 * 2


def example_generator() -> torch.Generator:
    """One of our own, so that tuning in a request leaves the program's random numbers alone."""
    return torch.Generator("cuda").manual_seed(0)


def normal(variant: Variant, generator: torch.Generator, *shape: int) -> Tensor:
    """Standard normal rows, of the variant's dtype and head size."""
    dtype, dim = getattr(torch, variant.dtype), int(variant.constants["DIM"])
    return torch.randn(*shape, dim, dtype=dtype, device=generator.device, generator=generator)
