"""Compares a fusion with eager code on generated data, once for each device and configuration."""

from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from jitkern._base.settings import log
from jitkern._cuda import torch_state
from jitkern._cuda.device_cache import device_cache
from jitkern.ops._shared.implementations import explaining, require

# What was compared, the fusion's result, and eager's.
Comparisons = Iterator[tuple[str, Tensor, Tensor]]


class Samples:
    """Seeded bf16 data that leaves the caller's random state alone.

    Another order of summation changes only a few bf16 results in a million, so a check takes
    several million.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(
            shape, generator=self._generator, dtype=torch.bfloat16, device=self.device
        )

    def activations(self, *shape: int) -> Tensor:
        """Rows of many magnitudes, some small enough for eps to count, and a few non-finite."""
        values = self.normal(*shape)
        values *= (3 * self.normal(*shape[:-1], 1) - 2).exp2()
        rows = values.view(-1, shape[-1])
        for row, special in enumerate((torch.inf, -torch.inf, torch.nan)):
            rows[row, row] = special
        return values


def difference(actual: Tensor, expected: Tensor) -> str | None:
    """How two bf16 tensors differ, if they do. NaN matches NaN."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return f"{list(actual.shape)} {actual.dtype}, not {list(expected.shape)} {expected.dtype}"
    wrong = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not wrong.any():
        return None
    ulps = (_rank(actual) - _rank(expected)).abs_().mul_(wrong)
    first = torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ ({int((ulps == 1).sum())} by one "
        f"ulp, the worst by {int(ulps.max())}), in {int(wrong.any(-1).sum())} rows of "
        f"{list(wrong.shape)}; the first, at {[int(i) for i in first]}, is "
        f"{float(actual[first])!r}, not {float(expected[first])!r}"
    )


def _rank(x: Tensor) -> Tensor:
    """Integers that differ by one for neighbouring values."""
    bits = x.view(torch.int16).int()
    return torch.where(bits < 0, -(bits & 0x7FFF), bits)


@device_cache(maxsize=256)
def _is_exact(
    device: torch.device, compare: Callable[..., Comparisons], *configuration: Hashable
) -> bool:
    """Whether all of `compare(samples, *configuration)` agree."""
    # A capture cannot wait for the device. The cache keeps no answer that was given during one.
    if torch_state.is_capturing(device):
        return False
    with torch.no_grad():
        for what, actual, expected in compare(Samples(device), *configuration):
            if problem := difference(actual, expected):
                message = "%s differs from eager PyTorch on %s, and is turned off there: %s"
                log.warning(message, what, device, problem)
                return False
    return True


def require_exact(
    device: torch.device, compare: Callable[..., Comparisons], *configuration: Hashable
) -> None:
    if explanation := explaining.get():
        if explanation.device is None:  # only a GPU can tell
            return
        device = explanation.device
    require(
        _is_exact(device, compare, *configuration),
        "its self-check failed, or has to wait for the end of a graph capture",
    )
