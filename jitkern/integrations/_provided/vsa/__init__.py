"""jitkern's stand-in for vsa, the forerunner of fastvideo-kernel."""

from collections.abc import Sequence

from torch import Tensor

from jitkern._base.environment import PACKAGES
from jitkern.integrations._provided import refuse_attributes
from jitkern.integrations._provided.fastvideo_kernel import block_sparse_attn, ops

__all__ = ["block_sparse_attn", "video_sparse_attn"]
__version__ = PACKAGES["vsa"]
__getattr__ = refuse_attributes("vsa")


def video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int],
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    sizes = variable_block_sizes
    return ops.video_sparse_attn(q, k, v, sizes, sizes, topk, block_size, compress_attn_weight)
