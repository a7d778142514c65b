"""Dense attention in plain fp32 PyTorch, and problems for it."""

import random

import torch

from jitkern import ops
from jitkern.ops._attention import launch
from tests.support.block_sparse import BOUNDS, assert_accurate
from tests.support.devices import half


def at_any_length(monkeypatch):
    """Small calls too take 8 bits, and none goes to PyTorch for speed."""
    for name in ("LEAST_8BIT_SCORES", "LEAST_HOPPER_QUERIES", "MOST_SHORT_TOKENS"):
        monkeypatch.setattr(launch, name, 0)
    for name in ("LEAST_8BIT_TOKENS", "LEAST_MMA_QUERIES"):
        monkeypatch.setattr(launch, name, (0, 0))


def make(device, queries, keys, dim=64, batch=1, heads=1, key_heads=None, dtype=torch.bfloat16):
    q = torch.randn(batch, heads, queries, dim, device=device)
    k, v = torch.randn(2, batch, key_heads or heads, keys, dim, device=device)
    return [x.to(half(device, dtype)) for x in (q, k, v)]


def reference(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    """Masked keys and values may hold anything."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.float() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    seen = torch.ones_like(scores, dtype=torch.bool)
    if is_causal:
        seen = seen.tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        seen, scores = seen & (attn_mask.float() > -1e37), scores + attn_mask
    scores, v = scores.where(seen, -torch.inf), v.where(seen.any(2)[..., None], 0)
    return scores.softmax(-1).where(seen, 0) @ v, scores.logsumexp(-1)


def check(*problem, precision="16bit", **options):
    out, lse = ops.attention(*problem, **options, precision=precision, return_lse=True)
    expected, expected_lse = reference(*problem, **options)
    assert (out.dtype, out.shape, out.is_contiguous()) == (problem[0].dtype, expected.shape, True)
    assert_accurate(out, expected, precision)
    torch.testing.assert_close(lse, expected_lse, atol=BOUNDS[precision].lse, rtol=1e-4)
    return out


def random_problems(device, cases, least_rows=1):
    """Shapes, strides and masks, as `(q, k, v)` and keywords."""
    rng, longest = random.Random(0), 300 if device == "cpu" else 1500

    def laid_out(x):
        order = rng.choice([(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
        before = rng.choice([0, 0, 8, 3])
        wider = torch.nn.functional.pad(x, (before, before), value=torch.nan)
        back = [order.index(axis) for axis in range(4)]
        return wider.permute(order).contiguous().permute(back)[..., before:][..., : x.shape[3]]

    for _ in range(cases):
        queries, keys = (rng.choice([1, 128, 256, *rng.sample(range(1, longest), 6)]) for _ in "qk")
        queries = max(queries, least_rows)
        batch, key_heads = rng.randint(1, 2), rng.randint(1, 2 if device == "cpu" else 9)
        heads, dtype = key_heads * rng.choice([1, 1, 2]), rng.choice([torch.bfloat16, torch.half])
        dim = rng.choice([64, 128, 8 * rng.randint(1, 16)])
        q, k, v = map(laid_out, make(device, queries, keys, dim, batch, heads, key_heads, dtype))
        options = {"enable_gqa": heads != key_heads, "scale": rng.choice([None, None, 0.05])}
        shape = (rng.choice([1, batch]), rng.choice([1, heads]), 1, keys)[
            rng.choice([0, 0, 1, 3]) :
        ]
        draws, place = torch.rand(shape, device=device), torch.arange(keys, device=device)
        kept = rng.choice(
            [draws < 0.7, place < keys * draws[..., :1], place > keys * draws[..., :1]]
        )
        kind = rng.choice(["none", "causal", "bool", "bool", "bias"])
        if kind == "bias":
            bias = (rng.choice([0, 3]) * draws).to(rng.choice([q.dtype, torch.float32]))
            kept = bias.where(kept, -torch.inf)
        if kind in ("bool", "bias"):
            options["attn_mask"] = rng.choice([kept, kept.expand(batch, heads, queries, keys)])
        yield (q, k, v), options | {"is_causal": kind == "causal"}
