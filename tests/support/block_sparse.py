"""Block-sparse and video sparse attention in plain fp32 PyTorch."""

import math
import random
from collections import namedtuple

import torch
import torch.nn.functional as F

from jitkern.ops import block_sparse_attn
from tests.support.devices import half

# Relative L2 errors of the whole output and of its worst row, and the absolute error of `lse`.
Bounds = namedtuple("Bounds", "whole row lse")
BOUNDS = {"16bit": Bounds(0.005, 0.02, 1e-3), "8bit": Bounds(0.04, 0.1, 0.06)}


def real_rows(sizes, block):
    return (torch.arange(block, device=sizes.device) < sizes[:, None]).flatten()


def inputs(device, dtype, batch, heads, rows, dim, sizes, block, key_heads=None):
    """BHSD, with NaN in the padding of K and V, which must never reach a result."""
    q = torch.randn(batch, heads, rows * block, dim, dtype=dtype, device=device)
    k, v = torch.randn(
        2, batch, key_heads or heads, len(sizes) * block, dim, dtype=dtype, device=device
    ).masked_fill_(~real_rows(sizes, block)[:, None], torch.nan)
    return q, k, v


def masked_attention(q, k, v, block_map, sizes, scale=None):
    block = k.shape[2] // len(sizes)
    real = real_rows(sizes, block)
    mask = block_map.repeat_interleave(block, -2).repeat_interleave(block, -1) & real
    k, v = (
        x.float().where(real[:, None], 0).repeat_interleave(q.shape[1] // x.shape[1], 1)
        for x in (k, v)
    )
    scores = q.float() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1).nan_to_num(0) @ v, scores.logsumexp(-1)


def rounded(x, dtype):
    """As the kernels keep the means. The gradient passes through unrounded."""
    return x + (x.to(dtype).to(x.dtype) - x).detach()


def block_means(x, sizes, dtype=None):
    block = x.shape[2] // len(sizes)
    rows = x.where(real_rows(sizes, block)[:, None], 0).unflatten(2, (-1, block))
    means = rows.sum(3, dtype=torch.float32) / sizes.clamp(min=1)[:, None]
    return rounded(means, dtype or x.dtype).to(x.dtype)


def top_map(scores, topk):
    best = scores.argsort(dim=-1, descending=True, stable=True)[..., :topk]
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)


def coarse_stage(q, k, v, sizes, q_sizes, dtype=None):
    """The scores and the output of attention between block means."""
    k, v = (
        block_means(x, sizes, dtype).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)
    )
    scores = block_means(q, q_sizes, dtype).double() @ k.double().mT / q.shape[-1] ** 0.5
    return scores, (scores.softmax(-1) @ v.double()).float()


def video_attention(q, k, v, sizes, q_sizes, topk, gate=None, dtype=None):
    scores, coarse = coarse_stage(q, k, v, sizes, q_sizes, dtype)
    coarse = coarse.repeat_interleave(q.shape[2] // len(q_sizes), 2)
    fine, _ = masked_attention(q, k, v, top_map(scores, topk), sizes)
    return fine + coarse * (1 if gate is None else gate.float())


def joint_attention(q, k, v, grid, before, after, topk, tile=(4, 4, 4), gate=None, dtype=None):
    """On BSHD tensors, with a mask over all pairs. Blocks are numbered in sequence order."""
    block, owners, count = math.prod(tile), [], 0
    for length in [*before, None, *after]:
        if length is None:
            t, h, w = (
                x // side
                for x, side in zip(
                    torch.unravel_index(torch.arange(math.prod(grid)), tuple(grid)),
                    tile,
                    strict=True,
                )
            )
            own = (t * (h.max() + 1) + h) * (w.max() + 1) + w
            tiles = slice(count, count + int(own.max()) + 1)
        else:
            own = torch.arange(length) // block
        owners.append(own + count)
        count += len(own.unique())
    owner = torch.cat(owners).to(q.device)
    members = F.one_hot(owner).T.double()
    q, k, v = (x.transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    means = [
        rounded(members @ x.double() / members.sum(1, True), dtype or x.dtype) for x in (q, k, v)
    ]
    scores = means[0] @ means[1].mT / q.shape[-1] ** 0.5
    seen = torch.ones_like(scores, dtype=torch.bool)
    seen[..., tiles, tiles] = top_map(scores[..., tiles, tiles], topk)
    mask = seen[:, :, owner][..., owner]
    out = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask).transpose(1, 2)
    coarse = (scores.softmax(-1) @ means[2])[:, :, owner].float().transpose(1, 2)
    return out if gate is None else out + coarse * gate


def sample(out, q, k, v, block_map, sizes):
    """The results and references of the first and last query blocks of a head at either end."""
    block, results, references = k.shape[2] // len(sizes), [], []
    for at in (0, -1):
        rows = slice(-block, None) if at else slice(block)
        queries, keys, values = (x[at, at][None, None] for x in (q[:, :, rows], k, v))
        chosen = block_map[at, at, at][None]
        references.append(masked_attention(queries, keys, values, chosen, sizes)[0][0, 0])
        results.append(out[at, at, rows])
    return torch.stack(results), torch.stack(references)


def make(device, sizes, rows=2, batch=1, heads=1, dim=128, block=64, density=0.6, **options):
    """The arguments of `block_sparse_attn`."""
    sizes = torch.tensor(sizes, device=device)
    dtype = half(device, options.pop("dtype", torch.bfloat16))
    tensors = inputs(device, dtype, batch, heads, rows, dim, sizes, block, **options)
    return *tensors, torch.rand(batch, heads, rows, len(sizes), device=device) < density, sizes


def random_problems(device, cases, batched):
    rng, most_blocks = random.Random(0), 6 if device == "cpu" else 70
    for _ in range(cases):
        block, key_heads = rng.choice([64, 64, 64, 128, 256]), rng.randint(1, 2)
        choices = [block, block, 0, 16, rng.randint(1, block), rng.randint(1, block)]
        yield make(
            device,
            rng.choices(choices, k=rng.randint(1, most_blocks)),
            rows=rng.randint(1, most_blocks // 3),
            batch=rng.randint(1, 2) if batched else 1,
            heads=key_heads * rng.randint(1, 1 if device == "cpu" else 4),
            key_heads=key_heads,
            dim=rng.choice([64, 128]),
            block=block,
            density=rng.random(),
            dtype=rng.choice([torch.bfloat16, torch.float16]),
        )


def check(*problem, scale=None, precision="16bit"):
    out, lse = block_sparse_attn(*problem, scale=scale, precision=precision)
    reference, reference_lse = masked_attention(*problem, scale)
    assert (out.dtype, out.is_contiguous()) == (problem[0].dtype, True)
    assert_accurate(out, reference, precision)
    torch.testing.assert_close(lse, reference_lse, atol=BOUNDS[precision].lse, rtol=1e-4)
    return out, lse


def assert_accurate(out, reference, precision="16bit"):
    assert out.isfinite().all()
    errors, bounds = (out.float() - reference).norm(dim=-1), BOUNDS[precision]
    assert errors.norm() <= bounds.whole * reference.norm()
    assert (errors <= bounds.row * reference.norm(dim=-1)).all(), "no single row may be far off"
