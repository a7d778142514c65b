"""3D neighbourhood attention, on raster tensors and on the tiled layout of LTX-2's decoder."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from jitkern.ops._neighborhood.axis import Axis
from jitkern.ops._neighborhood.columns import QUERY_TILE, total_tiles
from jitkern.ops._neighborhood.launch import Call, attend
from jitkern.ops._neighborhood.natten import with_options
from jitkern.ops._shared import checks
from jitkern.ops._shared.checks import HALF_DTYPES, MAX_COUNT, RASTER, Triple
from jitkern.ops._shared.plan import Plan
from jitkern.ops._shared.registration import allocate_like_first, register

KEY_TILE = (4, 4, 8)

_TILED = ("batch", "rows", "heads", "dim")


def neighborhood_attention_3d(
    q: Tensor, k: Tensor, v: Tensor, window: Sequence[int], *, scale: float | None = None
) -> Tensor:
    """Attention of each token over the `window` around it, on `[B, T, H, W, heads, D]` tensors.

    At a border the window slides inward and keeps its size. `scale` defaults to 1/sqrt(D).
    """
    return _raster(
        q, k, v, checks.triple("window", window), None if scale is None else float(scale)
    )


def fna3d(
    query: Tensor, key: Tensor, value: Tensor, *, shape: Sequence[int], window: Sequence[int]
) -> Tensor:
    """`neighborhood_attention_3d` with scale 1, on tiled `[B, rows, heads, D]` tensors.

    Query and output tiles are (4, 4, 4), and key and value tiles (4, 4, 8). Padded output rows are
    zero. docs/neighborhood-attention.md gives the order of the rows.
    """
    for x in (query, key, value):
        if not (isinstance(x, Tensor) and checks.on_gpu(x) and x.dtype in HALF_DTYPES):
            found = f"{x.dtype} on {x.device}" if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(f"fna3d takes CUDA BF16 or FP16 tensors, not {found}")
    return _tiled(query, key, value, checks.triple("shape", shape), checks.triple("window", window))


def _check_problem(op: str, q: Tensor, grid: Sequence[int], window: Sequence[int]) -> None:
    checks.check_head_size(op, q)
    for axis, length, size in zip(
        "THW", checks.triple("the grid", grid), checks.triple("window", window), strict=True
    ):
        if size % 2 == 0:
            raise ValueError(f"{op}: each side of the window must be odd, not {tuple(window)}")
        if length < size:
            raise ValueError(
                f"{op}: axis {axis} of the grid {tuple(grid)} is shorter than its window of {size}"
            )
    tiles = q.shape[0] * q.shape[-2] * total_tiles(grid, QUERY_TILE)
    if tiles > MAX_COUNT or 128 * total_tiles(grid, KEY_TILE) > MAX_COUNT:
        raise ValueError(f"{op} takes at most {MAX_COUNT} padded tokens, and as many tiles in all")


class _Raster(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    window: Triple
    scale: float | None


class _Tiled(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    shape: Triple
    window: Triple


def _check_raster(args: _Raster) -> None:
    op, (q, k, v, window, scale) = "neighborhood_attention_3d", args
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        checks.check_tensor(op, name, tensor, RASTER, HALF_DTYPES)
    checks.check_gpu_inputs(op, q, k, v)
    checks.check_alike(op, "q, k and v", q, k, v)
    _check_problem(op, q, q.shape[1:4], window)
    checks.check_scale(op, scale)


def _check_tiled(args: _Tiled) -> None:
    op, (q, k, v, grid, window) = "fna3d", args
    checks.check_tensor(op, "query", q, _TILED, HALF_DTYPES)
    checks.check_gpu_inputs(op, q, k, v)
    _check_problem(op, q, grid, window)
    for name, x, tile in (("query", q, QUERY_TILE), ("key", k, KEY_TILE), ("value", v, KEY_TILE)):
        shape = [q.shape[0], total_tiles(grid, tile) * math.prod(tile), *q.shape[2:]]
        if list(x.shape) != shape or x.dtype != q.dtype:
            raise ValueError(
                f"{op}: for the grid {tuple(grid)} in tiles of {tile}, {name} must be {shape} "
                f"{q.dtype}, not {list(x.shape)} {x.dtype}"
            )


def _plan(plan: Plan, args: _Raster | _Tiled) -> Tensor:
    q, k, v = args[:3]
    grid, scale = (args.shape, 1.0) if isinstance(args, _Tiled) else (q.shape[1:4], args.scale)
    t, h, w = map(Axis, grid, args.window)
    return attend(plan, Call(q, k, v, (t, h, w), plan.empty(q.shape, q.dtype), scale))


def _train_raster(args: _Raster) -> Tensor:
    (q, k, v, window, scale), ones, causal = args, (1, 1, 1), (False, False, False)
    return with_options(q, k, v, window, ones, ones, causal, scale, None, None, False)[0]


def _train_tiled(args: _Tiled) -> Tensor:
    """On copies in raster order."""
    q, k, v, grid, window = args

    def untiled(x: Tensor, tile: Triple) -> Tensor:
        (t, h, w), (a, b, c) = checks.tile_counts(grid, tile), tile
        x = x.unflatten(1, (w, h, t, c, b, a)).permute(0, 3, 6, 2, 5, 1, 4, 7, 8)
        return x.flatten(5, 6).flatten(3, 4).flatten(1, 2)[:, : grid[0], : grid[1], : grid[2]]

    copies = untiled(q, QUERY_TILE), untiled(k, KEY_TILE), untiled(v, KEY_TILE)
    out = _train_raster(_Raster(*copies, window, 1.0))
    (t, h, w), (a, b, c) = checks.tile_counts(grid, QUERY_TILE), QUERY_TILE
    out = F.pad(out, (0, 0, 0, 0, 0, w * c - grid[2], 0, h * b - grid[1], 0, t * a - grid[0]))
    out = out.reshape(q.shape[0], t, a, h, b, w, c, *q.shape[2:])
    return out.permute(0, 5, 3, 1, 6, 4, 2, 7, 8).reshape(q.shape).contiguous()


_raster = register(
    "neighborhood_attention_3d",
    _Raster,
    _check_raster,
    allocate_like_first,
    _plan,
    _train_raster,
    autocasts=True,
)
_tiled = register("fna3d", _Tiled, _check_tiled, allocate_like_first, _plan, _train_tiled)
