"""The two stages of video sparse attention and their gradients, whatever the tokens' layout."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitkern._builtin.block_sparse import TOKEN_AXES
from jitkern._builtin.block_sparse_backward import SPLIT_COARSE
from jitkern._builtin.common import ceil_div
from jitkern.ops._block_sparse.backward import Backward, Side, attend_all_backward, attend_backward
from jitkern.ops._block_sparse.choices import Bits
from jitkern.ops._block_sparse.coarse import attend_means, choose_blocks, most_chosen
from jitkern.ops._block_sparse.keys import pool_keys, prepare_keys
from jitkern.ops._block_sparse.launch import Call, as_int32, attend
from jitkern.ops._block_sparse.pooling import pool
from jitkern.ops._block_sparse.tiles import Layout, tile_volume, tiled_tokens
from jitkern.ops._shared.gradients import Kept, for_each_head, register_attention, sum_groups
from jitkern.ops._shared.plan import Plan, optional, strides
from jitkern.ops._shared.registration import A, P, allocate_like_first


class Video(NamedTuple):
    """A call. Its tensors are in padded blocks, or in a layout with their heads last but one.

    `as_fastvideo` follows that package where it differs. Padding counts towards a block's sum and
    shares its gradient, padded queries are like any others, and ranks are rounded to 16 bits.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor | None
    blocks: Layout | tuple[Tensor, Tensor]  # a layout of tokens, or the queries' and keys' sizes
    topk: Callable[[], int]  # lazy, so that tracing need not round a symbolic size
    precision: str
    has_coarse: bool = True
    prefix: int = 0  # blocks that see all, and that all see
    is_bshd: bool = False  # or else padded blocks are BHSD
    as_fastvideo: bool = False

    @property
    def heads_axis(self) -> int:
        return -2 if self.is_bshd or isinstance(self.blocks, Layout) else 1

    def counts(self) -> tuple[int, int, int]:
        """Blocks of queries and of keys, and the rows of one."""
        if isinstance(self.blocks, Layout):
            blocks = self.blocks.tiles + self.blocks.other_blocks
            return blocks, blocks, tile_volume(self.blocks.tile)
        query_blocks, key_blocks = self.blocks[0].shape[0], self.blocks[1].shape[0]
        return query_blocks, key_blocks, self.k.shape[1 if self.is_bshd else 2] // key_blocks

    def by_head(self, plan: Plan, x: Tensor) -> Tensor:
        """Aligned BHSD, and a view if `x` is new."""
        if self.heads_axis != 1:
            x = plan.reshape(x, len(x), -1, *x.shape[-2:]).transpose(1, 2)
        return plan.aligned(x)

    def tables(self, plan: Plan) -> tuple[Tensor, Tensor, Tensor | None]:
        """The sizes of the queries' and of the keys' blocks, and each row's token."""
        if not isinstance(self.blocks, Layout):
            return as_int32(plan, self.blocks[0]), as_int32(plan, self.blocks[1]), None
        blocks, _, block = self.counts()
        look_up = partial(tiled_tokens, plan.device, self.blocks)
        table = plan.made_by(look_up, [blocks * (block + 1)], torch.int32)
        return table[-blocks:], table[-blocks:], table[:-blocks]

    def pool(
        self,
        plan: Plan,
        x: Tensor,
        sizes: Tensor,
        tokens: Tensor | None,
        tiled: Tensor | None = None,
    ) -> Tensor:
        block = self.counts()[2]
        return pool(plan, x, sizes, block, x.dtype, tokens, tiled, sums_padding=self.as_fastvideo)


def register_video(
    name: str, arguments: Callable[P, A], check: Callable[[A], None], describe: Callable[[A], Video]
) -> Callable[P, Tensor]:
    """Among the op's arguments, Q, K, V and the gate must come in that order."""

    def forward(plan: Plan, args: A, kept: Sequence[Tensor] = ()) -> Tensor:
        return _forward(plan, describe(args), kept)

    def backward(plan: Plan, given: Sequence[Tensor], args: A) -> list[Tensor]:
        return _backward(plan, describe(args), *given)

    kept: Kept[A] = Kept(lambda args: _allocate_kept(describe(args)), forward, _saved)
    return register_attention(name, arguments, check, allocate_like_first, forward, backward, kept)


def _saved(out: Tensor, fine: Tensor, lse: Tensor, bits: Tensor) -> Sequence[Tensor]:
    return fine if fine.dim() > 1 else out, lse, bits


def _allocate_kept(video: Video) -> list[Tensor]:
    """The output without the coarse term, if it has one; the lse; and the chosen blocks' bits."""
    q, (query_blocks, key_blocks, block) = video.q, video.counts()
    heads = q.shape[0], q.shape[video.heads_axis]
    return [
        q.new_empty(q.shape if video.has_coarse else [0]),
        q.new_empty((*heads, query_blocks * block), dtype=torch.float32),
        q.new_empty((*heads, query_blocks, ceil_div(key_blocks, 32)), dtype=torch.int32),
    ]


def _forward(plan: Plan, video: Video, kept: Sequence[Tensor]) -> Tensor:
    if video.q.numel() == 0:
        return plan.empty(video.q.shape, video.q.dtype)
    q, k, v = (video.by_head(plan, x) for x in (video.q, video.k, video.v))
    query_sizes, key_sizes, tokens = video.tables(plan)
    if video.as_fastvideo:
        keys = prepare_keys(plan, k, v, key_sizes, video.precision)
        means = [video.pool(plan, x, key_sizes, tokens) for x in (k, v)]
    else:
        keys, *means = pool_keys(plan, k, v, key_sizes, video.precision, tokens, (q, query_sizes))
    query_means = video.pool(plan, q, query_sizes, tokens)
    coarse, _, ranks = attend_means(
        plan, query_means, means[0], means[1], has_ranks=True, rounds_ranks=video.as_fastvideo
    )
    choices = choose_blocks(plan, ranks, len(key_sizes), video.topk(), video.prefix)
    out = plan.empty(video.q.shape, q.dtype)  # only now, so that it can take the ranks' memory
    more: dict[str, Any] = {"tokens": tokens, "coarse": coarse if video.has_coarse else None}
    if video.gate is not None:
        more["gate"] = video.by_head(plan, video.gate)
    if kept:
        fine, more["lse"], bits = kept
        more["fine"] = video.by_head(plan, fine) if video.has_coarse else None
        choices.convert(plan, choices.to_bits, bits=plan.zero(bits))
    attend(plan, Call(q, keys, video.by_head(plan, out), choices, **more))
    return out


def _backward(
    plan: Plan, video: Video, d_out: Tensor, fine: Tensor, lse: Tensor, bits: Tensor
) -> list[Tensor]:
    """The means are found again, in the passes that put Q, K and V in the order of the rows."""
    axis, (query_sizes, key_sizes, tokens) = video.heads_axis, video.tables(plan)
    heads, block, dtype = video.q.shape[axis], video.counts()[2], video.q.dtype
    rows, means = [], []
    for x, sizes in ((video.q, query_sizes), (video.k, key_sizes), (video.v, key_sizes)):
        x = video.by_head(plan, x)
        tiled = (
            None if tokens is None else plan.empty((*x.shape[:2], len(tokens), x.shape[3]), dtype)
        )
        means.append(video.pool(plan, x, sizes, tokens, tiled))
        rows.append(x if tiled is None else tiled)
    d_out = video.by_head(plan, d_out)
    real_queries = plan.full(query_sizes.shape, block) if video.as_fastvideo else query_sizes
    d_means, d_gates = (
        _coarse_backward(plan, video, d_out, means, real_queries, tokens)
        if video.has_coarse
        else ([], [])
    )

    dq, dk, dv = (for_each_head(plan, x, heads, axis) for x in (video.q, video.k, video.v))
    gradients = [video.by_head(plan, x) for x in (dq, dk, dv)]
    queries = Side(rows[0], d_out, gradients[:1])
    keys = Side(rows[1], rows[2], gradients[1:], key_sizes)
    if not video.as_fastvideo:
        queries = queries._replace(sizes=query_sizes, d_means=d_means[:1])
        keys = keys._replace(d_means=d_means[1:])
    fine = video.by_head(plan, fine)
    chosen = Bits(plan.contiguous(bits), most_chosen(len(key_sizes), video.topk(), video.prefix))
    attend_backward(plan, Backward(queries, keys, chosen, fine, lse, tokens=tokens))
    if video.as_fastvideo:
        for each in zip(gradients, d_means, (query_sizes, key_sizes, key_sizes), strict=True):
            plan.made_by(_add_to_all_rows, [0], dtype, *each)
    return [dq, *(sum_groups(plan, x, video.k, axis) for x in (dk, dv)), *d_gates]


def _add_to_all_rows(gradient: Tensor, d_means: Tensor, sizes: Tensor) -> Tensor:
    """In place. The kernels would give the means' gradients to real rows alone."""
    blocks: Tensor = gradient.unflatten(2, (len(sizes), -1))
    shares = blocks.shape[3] / sizes.clamp(1, blocks.shape[3])
    return blocks.add_((d_means * shares[:, None]).to(gradient.dtype)[:, :, :, None])


def _coarse_backward(
    plan: Plan,
    video: Video,
    d_out: Tensor,
    means: Sequence[Tensor],
    sizes: Tensor,
    tokens: Tensor | None,
) -> tuple[list[Tensor], list[Tensor]]:
    """The means' gradients, over the block size, and the gate's if there is one."""
    (q, k, v), (batch, heads, blocks, dim) = means, means[0].shape
    coarse, lse, _ = attend_means(plan, q, k, v, has_ranks=False)
    d_coarse, delta = plan.empty(q.shape, q.dtype), plan.empty(lse.shape, torch.float32)
    d_gates, gate, d_gate = [], None, None
    if video.gate is not None:
        d_gates = [plan.empty(video.gate.shape, q.dtype)]
        gate, d_gate = video.by_head(plan, video.gate), video.by_head(plan, d_gates[0])
    views = {"gate": gate, "d": d_gate}
    plan.launch(
        SPLIT_COARSE.variant(q.dtype, DIM=dim),
        batch * heads * blocks,
        d_gate=d_gate,
        d_coarse=d_coarse,
        delta=delta,
        lse=lse,
        d_out=d_out,
        coarse=coarse,
        sizes=sizes,
        heads=heads,
        blocks=blocks,
        block_size=video.counts()[2],
        **optional(gate=gate, tokens=tokens),
        **strides(
            TOKEN_AXES, d_out=d_out, **{n: d_out if x is None else x for n, x in views.items()}
        ),
    )
    d_means = [for_each_head(plan, x, heads, 1) for x in means]
    attend_all_backward(plan, Side(q, d_coarse, d_means[:1]), Side(k, v, d_means[1:]), lse, delta)
    return d_means, d_gates
