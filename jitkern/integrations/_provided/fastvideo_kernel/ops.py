"""Video sparse attention. An integer `block_size` is the side of a cube."""

from collections.abc import Callable, Sequence

from torch import Tensor

from jitkern.integrations._provided import naming_jitkern
from jitkern.ops._block_sparse.video import as_fastvideo
from jitkern.ops._shared.checks import triple, whole_number


def _for_layout(is_bshd: bool) -> Callable[..., Tensor]:
    def video_sparse_attn(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        variable_block_sizes: Tensor,
        q_variable_block_sizes: Tensor,
        topk: int,
        block_size: int | Sequence[int] = 64,
        compress_attn_weight: Tensor | None = None,
    ) -> Tensor:
        sizes, gate = (variable_block_sizes, q_variable_block_sizes), compress_attn_weight
        t, h, w = triple("block_size", [block_size] * 3 if type(block_size) is int else block_size)
        topk = whole_number("topk", topk, 0, 2**63 - 1)
        return as_fastvideo(q, k, v, *sizes, topk, t * h * w, gate, is_bshd)

    return naming_jitkern(video_sparse_attn)


video_sparse_attn, video_sparse_attn_bshd = _for_layout(False), _for_layout(True)
