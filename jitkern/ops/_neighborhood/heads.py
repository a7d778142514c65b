"""Fits heads of any size to the kernels, which take a few sizes, and one for Q, K and V alike."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkern._builtin.common import DIMS
from jitkern._builtin.neighborhood import HEAD_SIZES

# From Q, K, V, the scale, and the additional keys and values: the output and the lse.
Attend = Callable[..., tuple[Tensor, Tensor]]


def kernel_sizes(x: Tensor) -> Sequence[int]:
    return DIMS if x.dtype == torch.float32 else HEAD_SIZES


def fit_kernels(query: Any, value: Any) -> bool:
    """Also true of what is no tensor with a head, which the op's own check then names."""
    if not (isinstance(query, Tensor) and isinstance(value, Tensor) and query.ndim and value.ndim):
        return True
    return (size := query.shape[-1]) == value.shape[-1] and size in kernel_sizes(query)


def attend_padded(
    attend: Attend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    more_k: Tensor | None,
    more_v: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Zeros add nothing to a score. Values that are too wide for one call take several."""
    size, value_size, sizes = q.shape[-1], v.shape[-1], kernel_sizes(q)
    dim = next((n for n in sizes if n >= size and n >= value_size), sizes[-1])

    def padded(x: Tensor | None, first: int = 0) -> Tensor | None:
        if x is None:
            return None
        x = x.narrow(-1, first, min(dim, x.shape[-1] - first))
        return x if x.shape[-1] == dim else F.pad(x, (0, dim - x.shape[-1]))

    wide_q, wide_k, wide_more_k = padded(q), padded(k), padded(more_k)
    scale, parts = size**-0.5 if scale is None else scale, []
    for first in range(0, value_size, dim):
        out, lse = attend(
            wide_q, wide_k, padded(v, first), scale, wide_more_k, padded(more_v, first)
        )
        parts.append(out.narrow(-1, 0, min(dim, value_size - first)))
    return torch.cat(parts, -1).contiguous(), lse
