"""RMS norm of Q and K, the query's scale and 3D RoPE, in one pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkern._builtin.common import RASTER_AXES, ceil_div
from jitkern._builtin.ltx2 import HEAD_SIZE, QK_NORM_ROPE, QK_ROWS
from jitkern._cuda.device_cache import device_cache
from jitkern.ops._shared.implementations import require
from jitkern.ops._shared.plan import Plan, planned, strides
from jitkern.ops.ltx2._guards import fusion, is_float32, require_known_norm, require_usable
from jitkern.ops.ltx2._self_check import Comparisons, Samples, require_exact

SAMPLE_SHAPE = (2, 9, 23, 53, 3, HEAD_SIZE)

_SHORTEST_TABLE = 256


class _Settings(NamedTuple):
    eps: float
    query_scale: float
    dim_split: tuple[int, ...]
    base: float


@fusion
def try_qk_rms_norm_scale_rope_3d_exact(
    query: Tensor,
    key: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    eps: float,
    query_scale: float,
    dim_split: Sequence[int],
    base: float,
) -> tuple[Tensor, Tensor]:
    """`rope(rms_norm(query) * query_scale)` and `rope(rms_norm(key))`, or None to run eager.

    The inputs are `[B, T, H, W, heads, 64]`. `dim_split` gives the channels that t, h and w rotate.
    """
    tensors = query, key, query_weight, key_weight
    require_usable(QK_NORM_ROPE, *tensors)
    require(
        query.dim() == 6 and query.shape[-1] == HEAD_SIZE and key.shape == query.shape,
        "query and key are not one shape [B, T, H, W, heads, 64]",
    )
    require(query_weight.shape == key_weight.shape == (HEAD_SIZE,), "a weight is not [64]")
    require_known_norm(eps, *tensors)
    require(is_float32(query_scale), "query_scale is not a finite float32")
    require(is_float32(base) and base > 0, "base is not a positive float32")
    require(
        isinstance(dim_split, Sequence)
        and len(dim_split) == 3
        and all(isinstance(n, int) and n > 0 and n % 2 == 0 for n in dim_split)
        and sum(dim_split) == HEAD_SIZE,
        "dim_split is not three even widths that add up to 64",
    )
    settings = _Settings(eps, query_scale, tuple(dim_split), base)
    require_exact(query.device, _compare, settings)
    return _fused(tensors, settings)


def _angles(device: torch.device, positions: int, channels: int, base: float) -> Tensor:
    fractions = torch.arange(0, channels, 2, dtype=torch.float64, device=device) / channels
    frequencies = (1.0 / base**fractions).float()
    return torch.arange(positions, dtype=torch.float32, device=device).outer(frequencies)


@device_cache(maxsize=8)
def _cos_sin(device: torch.device, positions: int, dim_split: Sequence[int], base: float) -> Tensor:
    """`[positions, 32, 2]`: the cosine and sine of each pair of channels."""
    angles = torch.cat([_angles(device, positions, n, base) for n in dim_split], dim=1)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def _fused(tensors: Sequence[Tensor], settings: _Settings) -> tuple[Tensor, Tensor]:
    q = tensors[0]
    # A power of two, so that one table serves every stage of a decoder.
    positions = 1 << (max(*q.shape[1:4], _SHORTEST_TABLE) - 1).bit_length()
    cos_sin = _cos_sin(q.device, positions, settings.dim_split, settings.base)
    return _launch(*settings[:3], cos_sin, *tensors)


@planned
def _launch(
    plan: Plan, eps: float, scale: float, split: Sequence[int], cos_sin: Tensor, *tensors: Tensor
) -> tuple[Tensor, Tensor]:
    q, k, q_weight, k_weight = map(plan.aligned, tensors)
    q_out, k_out = plan.empty(q.shape, q.dtype), plan.empty(q.shape, q.dtype)
    batch, frames, height, width, heads, _ = q.shape
    plan.launch(
        QK_NORM_ROPE.variant(),
        batch * frames * height * ceil_div(width * heads, QK_ROWS),
        q=q,
        k=k,
        q_weight=q_weight,
        k_weight=k_weight,
        cos_sin=cos_sin,
        q_out=q_out,
        k_out=k_out,
        eps=eps,
        query_scale=scale,
        frames=frames,
        height=height,
        width=width,
        heads=heads,
        h_channel=split[0],
        w_channel=sum(split[:2]),
        **strides(RASTER_AXES, q=q, k=k),
    )
    return q_out, k_out


def _eager_rope(x: Tensor, settings: _Settings) -> Tensor:
    out = torch.empty_like(x)
    segments = zip(x.split(settings.dim_split, -1), out.split(settings.dim_split, -1), strict=True)
    for axis, (source, target) in enumerate(segments, start=1):
        angles = _angles(x.device, x.shape[axis], source.shape[-1], settings.base)
        angles = angles.view(x.shape[axis], *[1] * (4 - axis), -1)
        even, odd = source[..., 0::2].float(), source[..., 1::2].float()
        target[..., 0::2] = even * angles.cos() - odd * angles.sin()
        target[..., 1::2] = even * angles.sin() + odd * angles.cos()
    return out


def _compare(samples: Samples, settings: _Settings) -> Comparisons:
    q, k = samples.activations(*SAMPLE_SHAPE), samples.activations(*SAMPLE_SHAPE)
    q_weight, k_weight = samples.normal(2, HEAD_SIZE)
    fused_q, fused_k = _fused((q, k, q_weight, k_weight), settings)
    q = F.rms_norm(q, (HEAD_SIZE,), q_weight, settings.eps) * settings.query_scale
    k = F.rms_norm(k, (HEAD_SIZE,), k_weight, settings.eps)
    described = f"norm and RoPE with {settings._asdict()}"
    yield f"the key's {described}", fused_k, _eager_rope(k, settings)
    yield f"the query's {described}", fused_q, _eager_rope(q, settings)
