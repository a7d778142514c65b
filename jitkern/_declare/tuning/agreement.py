"""Whether a candidate's output is the default's, but for the order in which it was rounded."""

import torch
from torch import Tensor

# By the bytes of an element. Each is several roundings, and far less than a missing term.
TOLERANCES = {1: 0.25, 2: 0.004, 4: 1e-4, 8: 1e-9}
BFLOAT16_TOLERANCE = 0.03

_SAMPLES, _AT_ONCE = 1 << 16, 1 << 24


def sample(x: Tensor) -> Tensor:
    """Some elements of `x`, the same for each tensor of its shape, as fp64."""
    flat = _real(x).reshape(-1)
    return flat[:: len(flat) // _SAMPLES | 1].to(torch.float64, copy=True)


def typical_size(values: Tensor) -> float:
    """The median magnitude of those that are finite and not zero."""
    sizes = values[values.isfinite() & (values != 0)].abs()
    return float(sizes.median()) if len(sizes) else 0.0


def agrees(actual: Tensor, expected: Tensor, size: float, tolerance: float | None) -> bool:
    """Whether each element is within `tolerance` of its own magnitude plus the typical `size`.

    Integers must be equal.
    """
    actual, expected = _real(actual).reshape(-1), _real(expected).reshape(-1)
    if not actual.is_floating_point():
        return torch.equal(actual, expected)
    if tolerance is None:
        is_bfloat16 = actual.dtype == torch.bfloat16
        tolerance = BFLOAT16_TOLERANCE if is_bfloat16 else TOLERANCES[actual.itemsize]
    wide = torch.float64 if actual.itemsize == 8 else torch.float32
    return all(
        torch.allclose(a.to(wide), b.to(wide), tolerance, tolerance * size, equal_nan=True)
        for a, b in zip(actual.split(_AT_ONCE), expected.split(_AT_ONCE), strict=True)
    )


def _real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
