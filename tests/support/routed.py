"""Routed attention's rule in plain PyTorch, and data on which routing finds something."""

import torch
import torch.nn.functional as F

from tests.support.devices import half


def smooth(device, tokens, heads=1, dim=64, batch=1, key_heads=None, dtype=torch.bfloat16):
    """BSHD noise over regions of about 150 tokens, of which a few have strong keys."""

    def field(count, gain=0):
        knots = torch.randn(batch, count * dim, tokens // 150 + 2, device=device)
        knots *= 1 + gain * (torch.rand(batch, 1, knots.shape[2], device=device) < 0.05)
        slow = F.interpolate(knots, tokens, mode="linear").mT.unflatten(2, (count, dim))
        return (slow + 0.5 * torch.randn_like(slow)).to(half(device, dtype)).contiguous()

    return field(heads), field(key_heads or heads, gain=1), field(key_heads or heads)


def route(q, k, threshold=1.0, exact=(), scale=None):
    """On BHSD tensors: the exact pairs, the scores of the means, and the keys' centre."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    queries, keys = means(q), means(k)
    centre = keys.mean(2, keepdim=True)
    scores = scale * queries @ (keys - centre).mT
    sigma = abs(scale) * (queries**2 * (keys - centre).square().mean(2, True)).sum(3, True).sqrt()
    i, j = (torch.arange(n, device=q.device) for n in scores.shape[2:])
    chosen = (
        (scores > threshold * sigma) | ((i[:, None] - j).abs() <= 1) | (threshold == -torch.inf)
    )
    for start, end in exact:
        rows, columns = ((x * 64 < end) & (x * 64 + 64 > start) & (start < end) for x in (i, j))
        chosen |= rows[:, None] | columns
    return chosen, scores, centre


def means(x):
    sizes = (x.shape[2] - torch.arange(0, x.shape[2], 64, device=x.device)).clamp(max=64)
    blocks = F.pad(x, (0, 0, 0, -x.shape[2] % 64)).unflatten(2, (-1, 64))
    return blocks.sum(3, dtype=torch.float64) / sizes[:, None]


def reference(q, k, v, threshold=1.0, exact=(), scale=None, has_tail=True, chosen=None):
    """The output and the density."""
    q, k, v = (x.transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    routed, scores, centre = route(q, k, threshold, exact, scale)
    chosen = routed if chosen is None else chosen
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    i, j = (torch.arange(x.shape[2], device=q.device) // 64 for x in (q, k))
    # Centred, which changes no softmax, so that fp32 is enough under any offset.
    fine = scale * q.float() @ (k - centre).float().mT
    fine = fine.where(chosen[:, :, i][..., j], -torch.inf)
    tail = (scores + j.bincount().log()).where(~chosen & has_tail, -torch.inf)[:, :, i]
    weights = torch.cat([fine, tail.float()], 3).softmax(3)
    out = weights @ torch.cat([v.float(), means(v).float()], 2)
    return out.transpose(1, 2), chosen.float().mean()


def in_tile_order(q, k, v, grid, before, after, threshold):
    """Tiles of 4 x 4 x 4, the largest first, and then the other tokens, which are exact."""
    first, count = sum(before), torch.Size(grid).numel()
    video = torch.arange(first, first + count).view(grid)
    tiles = [z for x in video.split(4) for y in x.split(4, 1) for z in y.split(4, 2)]
    order = [tile.flatten() for tile in sorted(tiles, key=lambda tile: -tile.numel())]
    order = torch.cat([*order, torch.arange(first), torch.arange(first + count, q.shape[1])])
    out, _ = reference(*(x[:, order] for x in (q, k, v)), threshold, [(count, q.shape[1])])
    return out[:, order.argsort()].to(q.dtype)
