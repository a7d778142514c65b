"""Strided views, as kernels that move 16 bytes at a time can read them."""

import torch
from torch import Tensor


def outer_strides(tensor: Tensor) -> list[int]:
    """Every stride but the last. That of an axis of one element means nothing, and becomes 0."""
    return [s if n > 1 else 0 for n, s in zip(tensor.shape[:-1], tensor.stride(), strict=False)]


def dense_copy(tensor: Tensor) -> Tensor:
    # `contiguous` would return a dense tensor at a misaligned address as it is.
    return tensor.clone(memory_format=torch.contiguous_format)


def aligned(tensor: Tensor) -> Tensor:
    """`tensor` itself if its rows are dense and start on 16 bytes, and otherwise a copy."""
    size = tensor.element_size()
    starts = (tensor.data_ptr(), *(stride * size for stride in outer_strides(tensor)))
    in_place = tensor.stride(-1) == 1 and not any(start % 16 for start in starts)
    return tensor if in_place else dense_copy(tensor)
