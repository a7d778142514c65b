"""The calls that PyTorch runs, with their results in the form that our kernels give."""

import torch
from torch import Tensor

# Bound now, so that a program may put `ops.attention` in its place.
_sdpa = torch._C._nn.scaled_dot_product_attention

_CHUNK_SCORES = 1 << 26


def attend_in_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    has_lse: bool,
    is_bshd: bool,
) -> list[Tensor]:
    if isinstance(mask, Tensor) and mask.dim() == 1:  # which only some of its kernels take
        mask = mask[None]
    out = _sdpa(q, k, v, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)
    out = (out.transpose(1, 2) if is_bshd else out).contiguous()
    return [out, log_sum_exp(q, k, mask, is_causal, scale)] if has_lse else [out]


def log_sum_exp(
    q: Tensor, k: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """PyTorch's function keeps its own to itself, so the scores are made again, in chunks."""
    (queries, dim), keys = q.shape[-2:], k.shape[-2]
    wide = torch.promote_types(q.dtype, torch.float32)
    if min(q.dim(), k.dim()) > 2 and 1 < k.shape[-3] < q.shape[-3]:
        k = k.repeat_interleave(q.shape[-3] // k.shape[-3], -3)
    q, k = q.to(wide) * (dim**-0.5 if scale is None else scale), k.to(wide).mT
    rows, parts = max(_CHUNK_SCORES // max(q.shape[:-2].numel() * keys, 1), 1), []
    for first in range(0, max(queries, 1), rows):
        with torch.autocast(q.device.type if q.is_cuda else "cpu", enabled=False):
            scores = q[..., first : first + rows, :] @ k
        if mask is not None:
            part = mask.expand(*mask.shape[:-2], queries, keys)[..., first : first + rows, :]
            scores = scores.where(part, -torch.inf) if part.dtype == torch.bool else scores + part
        if is_causal:
            seen = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(first)
            scores = scores.where(seen, -torch.inf)
        parts.append(scores.logsumexp(-1))
    return torch.cat(parts, -1).float()
