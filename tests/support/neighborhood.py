"""Neighbourhood attention in plain fp32 PyTorch, its inputs, and the tiled layout."""

import functools

import torch
import torch.nn.functional as F

from jitkern.ops import na1d, na2d, na3d

QUERY_TILE, KEY_TILE = (4, 4, 4), (4, 4, 8)
BY_RANK = {1: na1d, 2: na2d, 3: na3d}


def axis_mask(length, window, stride=1, dilation=1, causal=False, queries=None):
    """Which keys each query sees on one axis, by NATTEN's rule."""
    i = (torch.arange(length) if queries is None else queries)[:, None]
    line, j = i % dilation, i // dilation
    n = (length - line + dilation - 1) // dilation
    lead = torch.minimum(j // stride * stride + (stride - 1 if causal else stride // 2), n - 1)
    if causal:
        first, last = (lead - window + 1).clamp(min=0), j
    else:
        first = torch.minimum(lead - window // 2, n - window).clamp(min=0)
        last = first + window - 1
    key = torch.arange(length)
    return (key % dilation == line) & (first <= key // dilation) & (key // dilation <= last)


def random_axis(rng, most):
    length = rng.randint(1, most)
    dilation = rng.choice([1, 1, rng.randint(1, min(length, 3)), rng.randint(1, length)])
    widest = length // dilation
    window = rng.choice([widest, rng.randint(1, widest), rng.randint(1, min(widest, 5))])
    stride = rng.choice([1, 1, window, rng.randint(1, window)])
    return length, window, stride, dilation, rng.random() < 0.3


def settings(grid, *options):
    """The length and each option, for each axis."""
    each = (x if isinstance(x, list | tuple) else [x] * len(grid) for x in options)
    return list(zip(grid, *each, strict=True))


def full_mask(axes, device):
    return functools.reduce(torch.kron, (axis_mask(*axis).to(device) for axis in axes))


def softmax_attention(q, k, v, scale, mask=None):
    """The output and the log-sum-exp, for `[..., tokens, heads, D]`. A short mask is extended."""
    repeats = q.shape[-2] // k.shape[-2]
    keys, values = (x.float().repeat_interleave(repeats, -2).transpose(-2, -3) for x in (k, v))
    scores = q.float().transpose(-2, -3) @ keys.mT * scale
    if mask is not None:
        scores[..., : mask.shape[1]].masked_fill_(~mask, -torch.inf)
    return (scores.softmax(-1) @ values).transpose(-2, -3), scores.logsumexp(-1).mT


def reference(
    q, k, v, kernel_size, stride=1, dilation=1, is_causal=False, scale=None,
    additional_keys=None, additional_values=None,
):  # fmt: skip
    """The output and the log-sum-exp, with an explicit mask over all pairs, for small grids."""
    mask = full_mask(settings(q.shape[1:-2], kernel_size, stride, dilation, is_causal), q.device)
    queries, keys, values = (x.flatten(1, -3) for x in (q, k, v))
    if additional_keys is not None:
        keys, values = (
            torch.cat([keys, additional_keys], 1),
            torch.cat([values, additional_values], 1),
        )
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    out, lse = softmax_attention(queries, keys, values, scale, mask)
    return out.reshape(*q.shape[:-1], -1), lse.reshape(q.shape[:-1])


def masked_attention(q, k, v, window, scale):
    return reference(q, k, v, window, scale=scale)[0]


def attention_by_frame(q, k, v, window):
    """With scale 1, a frame of queries at a time, for grids too large for one mask."""
    frames, *others = settings(q.shape[1:4], window)
    mask, results = full_mask(others, q.device).repeat(1, window[0]), []
    for frame, seen in enumerate(axis_mask(*frames)):
        parts = (x.flatten(1, 3) for x in (q[:, [frame]], k[:, seen], v[:, seen]))
        results.append(softmax_attention(*parts, 1, mask)[0])
    return torch.stack(results, 1).reshape(q.shape)


def sample(out, q, k, v, window, scale, stride=1, dilation=1, is_causal=False, count=64):
    """The results and references of the first, the last and some random queries of a large grid."""
    shape, axes = q.shape[:-2], settings(q.shape[1:-2], window, stride, dilation, is_causal)
    generator = torch.Generator().manual_seed(0)
    chosen = torch.randint(shape.numel(), (count,), generator=generator).tolist()
    results, references = [], []
    for flat in [*range(4), *chosen, *range(shape.numel() - 8, shape.numel())]:
        batch, *at = query = tuple(map(int, torch.unravel_index(torch.tensor(flat), shape)))
        near = [batch]
        for axis, i in zip(axes, at, strict=True):
            seen = axis_mask(*axis, queries=torch.tensor([i]))[0].nonzero()
            near.append(slice(int(seen[0]), int(seen[-1]) + 1, axis[3]))
        keys, values = (x[tuple(near)].flatten(0, -3) for x in (k, v))
        results.append(out[query])
        references.append(softmax_attention(q[query][None], keys, values, scale)[0][0])
    return torch.stack(results), torch.stack(references)


def assert_accurate(out, reference):
    assert out.isfinite().all()
    assert (out.float() - reference).norm() / reference.norm() < 0.005
    torch.testing.assert_close(out.float(), reference, atol=0.008, rtol=0.025)


def to_tiles(x, tile, padding=0.0):
    a, b, c = tile
    batch, t, h, w, heads, dim = x.shape
    x = F.pad(x, (0, 0, 0, 0, 0, -w % c, 0, -h % b, 0, -t % a), value=padding)
    x = x.reshape(batch, -(-t // a), a, -(-h // b), b, -(-w // c), c, heads, dim)
    return x.permute(0, 5, 3, 1, 6, 4, 2, 7, 8).reshape(batch, -1, heads, dim)


def from_tiles(x, grid, tile=QUERY_TILE):
    (t, h, w), (a, b, c) = (-(-n // side) for n, side in zip(grid, tile, strict=True)), tile
    x = x.reshape(x.shape[0], w, h, t, c, b, a, *x.shape[2:]).permute(0, 3, 6, 2, 5, 1, 4, 7, 8)
    x = x.reshape(x.shape[0], a * t, b * h, c * w, *x.shape[7:])
    return x[:, : grid[0], : grid[1], : grid[2]]


def tile_inputs(q, k, v):
    """With NaN in the padding, which must never be read."""
    return [
        to_tiles(x, tile, torch.nan) for x, tile in ((q, QUERY_TILE), (k, KEY_TILE), (v, KEY_TILE))
    ]


def inputs(batch, grid, heads, dim, dtype, device):
    q, k, v = (torch.randn(batch, *grid, heads, dim, dtype=dtype, device=device) for _ in range(3))
    return q.mul_(0.125), k, v
