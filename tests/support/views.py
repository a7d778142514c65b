"""Ways in which a `[batch, ..., heads, 64]` tensor may be strided."""

import torch

STRIDED = {
    "fused": lambda x: torch.stack([x, x, x], -3)[..., 1, :, :],
    "fused in each head": lambda x: torch.cat([x, x, x], -1)[..., 64:128],
    "heads first": lambda x: x.movedim(-2, 1).contiguous().movedim(1, -2),
    "one head for all": lambda x: x[..., :1, :].expand_as(x),
    "one batch for all": lambda x: x[:1].expand_as(x),
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
    "gapped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}
