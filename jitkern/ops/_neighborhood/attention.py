"""3D neighbourhood attention, on raster tensors and on the tiled layout of LTX-2's decoder."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from jitkern._builtin import neighborhood as kernels
from jitkern._cuda.devices import device_info
from jitkern._declare.kernel import Kernel
from jitkern._declare.variant import Variant
from jitkern.ops._neighborhood.schedule import (
    QUERY_TILE,
    HopperPlan,
    count_tiles,
    hopper_plan,
    portable_box,
)
from jitkern.ops._shared import checks
from jitkern.ops._shared.checks import (
    HALF_DTYPES,
    MAX_COUNT,
    MAX_SCALE,
    RASTER,
    Triple,
    check_alike,
    check_gpu_inputs,
    check_head_size,
    check_scale,
    check_tensor,
    triple,
)
from jitkern.ops._shared.registration import like_first, register
from jitkern.ops._shared.strides import aligned, dense_copy, outer_strides

KEY_TILE = (4, 4, 8)

_TILED = ("batch", "rows", "heads", "dim")


def neighborhood_attention_3d(
    q: Tensor, k: Tensor, v: Tensor, window: Sequence[int], *, scale: float | None = None
) -> Tensor:
    """Attention of each token over the `window` around it, on `[B, T, H, W, heads, D]` tensors.

    At a border the window slides inward and keeps its size. `scale` defaults to 1/sqrt(D).
    """
    return _raster(q, k, v, triple("window", window), None if scale is None else float(scale))


def fna3d(
    query: Tensor, key: Tensor, value: Tensor, *, shape: Sequence[int], window: Sequence[int]
) -> Tensor:
    """`neighborhood_attention_3d` with scale 1, on tiled `[B, rows, heads, D]` tensors.

    Query and output tiles are (4, 4, 4), and key and value tiles (4, 4, 8). Padded output rows are
    zero. docs/ops.md gives the order of the rows.
    """
    for x in (query, key, value):
        if not (isinstance(x, Tensor) and checks.on_gpu(x) and x.dtype in HALF_DTYPES):
            found = f"{x.dtype} on {x.device}" if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(f"fna3d takes CUDA BF16 or FP16 tensors, not {found}")
    return _tiled(query, key, value, triple("shape", shape), triple("window", window))


def _check_problem(op: str, q: Tensor, grid: Sequence[int], window: Sequence[int]) -> None:
    check_head_size(op, q)
    for axis, length, size in zip(
        "THW", triple("the grid", grid), triple("window", window), strict=True
    ):
        if size % 2 == 0:
            raise ValueError(f"{op}: each side of the window must be odd, not {tuple(window)}")
        if length < size:
            raise ValueError(
                f"{op}: axis {axis} of the grid {tuple(grid)} is shorter than its window of {size}"
            )
    tiles = q.shape[0] * q.shape[-2] * count_tiles(grid, QUERY_TILE)
    if tiles > MAX_COUNT or 128 * count_tiles(grid, KEY_TILE) > MAX_COUNT:
        raise ValueError(f"{op} takes at most {MAX_COUNT} padded tokens, and as many tiles in all")


def _check_raster(q: Tensor, k: Tensor, v: Tensor, window: Triple, scale: float | None) -> None:
    op = "neighborhood_attention_3d"
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(op, name, tensor, RASTER, HALF_DTYPES)
    check_gpu_inputs(op, q, k, v)
    check_alike(op, "q, k and v", q, k, v)
    _check_problem(op, q, q.shape[1:4], window)
    check_scale(op, scale)


def _check_tiled(q: Tensor, k: Tensor, v: Tensor, grid: Triple, window: Triple) -> None:
    op = "fna3d"
    check_tensor(op, "query", q, _TILED, HALF_DTYPES)
    check_gpu_inputs(op, q, k, v)
    _check_problem(op, q, grid, window)
    for name, x, tile in (("query", q, QUERY_TILE), ("key", k, KEY_TILE), ("value", v, KEY_TILE)):
        shape = [q.shape[0], count_tiles(grid, tile) * math.prod(tile), *q.shape[2:]]
        if list(x.shape) != shape or x.dtype != q.dtype:
            raise ValueError(
                f"{op}: for the grid {tuple(grid)} in tiles of {tile}, {name} must be {shape} "
                f"{q.dtype}, not {list(x.shape)} {x.dtype}"
            )


class _Problem(NamedTuple):
    out: Tensor
    grid: Triple
    window: Triple
    scale: float

    def scalars(self) -> tuple[float, ...]:
        return *self.grid, *self.window, self.out.shape[-2], self.scale * math.log2(math.e)


class _Hopper(NamedTuple):
    variant: Variant
    blocks: int
    plan: HopperPlan

    def launch(self, problem: _Problem, inputs: Sequence[Tensor], strides: Sequence[int]) -> None:
        schedule = self.plan.runs, self.plan.tiles_per_run
        self.variant.launch(
            self.blocks, *inputs, problem.out, *problem.scalars(), *schedule, *strides
        )


def _find_hopper(kernel: Kernel, problem: _Problem) -> _Hopper | None:
    out, grid, window, scale = problem
    # That kernel scales after masking with -inf, which only a positive scale preserves.
    if not (out.numel() and scale > 1 / MAX_SCALE):
        return None
    batch, *_, heads, dim = out.shape
    multiprocessors = device_info(out.device).multiprocessors
    plan = hopper_plan(batch, grid, heads, dim, window, multiprocessors)
    variant = kernel.variant(out.dtype, plan.slab[:2], DIM=dim, SQUARE_PATCH=plan.slab.square)
    if not variant.try_load(out.device):
        return None
    return _Hopper(variant, min(plan.runs, multiprocessors), plan)


def _launch_portable(kernel: Kernel, problem: _Problem, inputs: Sequence[Tensor]) -> None:
    out, grid, window, _ = problem
    batch, *_, heads, dim = out.shape
    # A tiled tensor passes as a raster one whose rows all lie along W.
    views = [x if x.dim() == len(RASTER) else x[:, None, None] for x in (*inputs, out)]
    kernel.variant(out.dtype, portable_box(grid, window), DIM=dim).launch(
        batch * heads * count_tiles(grid, QUERY_TILE),
        *views,
        *problem.scalars(),
        *(stride for x in views for stride in outer_strides(x)),
    )


def _heads_as_channels(x: Tensor) -> tuple[Tensor, int]:
    """A view with heads and channels on one axis, as TMA takes five, and a head's step along it."""
    *outer, heads, dim = x.shape
    head_stride = outer_strides(x)[-1]
    span = (heads - 1) * head_stride + dim
    if span > MAX_COUNT:
        return _heads_as_channels(dense_copy(x))
    return x.as_strided((*outer, span), (*x.stride()[:4], 1)), head_stride


def _run_raster(q: Tensor, k: Tensor, v: Tensor, window: Triple, scale: float | None) -> Tensor:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    problem = _Problem(like_first(q), triple("grid", q.shape[1:4]), triple("window", window), scale)
    q, k, v = aligned(q), aligned(k), aligned(v)
    if hopper := _find_hopper(kernels.HOPPER_RASTER, problem):
        (k, k_head), (v, v_head) = _heads_as_channels(k), _heads_as_channels(v)
        hopper.launch(problem, (q, k, v), (*outer_strides(q), k_head, v_head))
    else:
        _launch_portable(kernels.PORTABLE_RASTER, problem, (q, k, v))
    return problem.out


def _run_tiled(q: Tensor, k: Tensor, v: Tensor, grid: Triple, window: Triple) -> Tensor:
    problem = _Problem(like_first(q), triple("shape", grid), triple("window", window), 1.0)
    inputs = aligned(q), aligned(k), aligned(v)
    if hopper := _find_hopper(kernels.HOPPER_TILED, problem):
        hopper.launch(problem, inputs, [stride for x in inputs for stride in outer_strides(x)])
    else:
        _launch_portable(kernels.PORTABLE_TILED, problem, inputs)
    return problem.out


_raster = register(
    "neighborhood_attention_3d(Tensor q, Tensor k, Tensor v, SymInt[] window, float? scale) "
    "-> Tensor",
    check=_check_raster,
    allocate=like_first,
    run=_run_raster,
)
_tiled = register(
    "fna3d(Tensor query, Tensor key, Tensor value, SymInt[] shape, SymInt[] window) -> Tensor",
    check=_check_tiled,
    allocate=like_first,
    run=_run_tiled,
)
