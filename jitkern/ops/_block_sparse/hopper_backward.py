"""The launches of block_sparse_backward.cu: one for each side, or many that spill dS.

An H100's power limit sets the pace here, and two matmuls draw more than writing dS out and reading
it back. So long sequences go a share at a time, with room for as much dS as their lists can give.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from jitkern._builtin import block_sparse_backward as kernels
from jitkern._builtin.block_sparse import TOKEN_AXES
from jitkern._builtin.common import ceil_div
from jitkern._declare.variant import Variant
from jitkern.ops._block_sparse.jobs import JOB_ROWS, SLICE, deal_jobs
from jitkern.ops._block_sparse.links import Walk, list_links
from jitkern.ops._shared.plan import Plan, strides

SPILL_BYTES = 2 << 30
LEAST_ROUNDS = 4  # of jobs in a launch; with fewer, too many multiprocessors idle at its end
MOST_DENSITY = 0.5  # lists that may be longer, and maps, say too little of how much room is needed
LEAST_LINKS = 24  # of a key slice in a share; with fewer, moving its sums costs what spilling saves

_NO_SPILL = {"spilled": None, "links": None, "links_before": None, "most_links": 0}


def on_hopper(plan: Plan, variants: Sequence[Variant], for_queries: Walk, for_keys: Walk) -> None:
    if share := _share(plan, for_queries, for_keys):
        return _spilling(plan, variants[1], for_queries, for_keys, *share)
    for sums, variant, walk in zip((1, 2), variants, (for_queries, for_keys), strict=True):
        args = _arguments(plan, walk, sums * walk.qk.shape[3] // 2)
        args |= {"first_sequence": 0, "end_sequence": walk.links.shape[:2].numel()}
        args |= {"first_word": 0, "end_word": walk.links.words.shape[3]}
        _launch(plan, variant, args | _NO_SPILL)


def _share(plan: Plan, for_queries: Walk, for_keys: Walk) -> tuple[int, int] | None:
    """The heads and the slices of queries in each launch, if spilling pays."""
    queries, keys = (walk.links.shape[2] for walk in (for_queries, for_keys))
    most, dim = for_queries.links.most, for_keys.qk.shape[3]
    is_long = keys >= LEAST_ROUNDS * 2 * plan.multiprocessors
    if not (dim == kernels.SPILLED_DIM and is_long and 0 < most <= MOST_DENSITY * keys):
        return None
    room = SPILL_BYTES // (most * SLICE * SLICE * 2)
    if room >= queries:
        return room // queries, queries
    if room < 32:
        return None
    slices = 32 * ceil_div(queries, 32 * ceil_div(queries, room // 32 * 32))
    return (1, slices) if slices * most >= LEAST_LINKS * keys else None


def _spilling(
    plan: Plan, variant: Variant, for_queries: Walk, for_keys: Walk, heads: int, slices: int
) -> None:
    *sizes, queries, most = for_queries.links.shape
    sequences, k, key_slices = sizes[0] * sizes[1], for_queries.qk, for_keys.links.shape[2]
    lists, links_before = list_links(plan, for_queries, sequences * queries * most)
    args = _arguments(plan, for_keys, None)
    if slices < queries:
        args["berths"] = plan.empty(
            (ceil_div(key_slices, 2), 2 * JOB_ROWS, k.shape[3]), torch.float32
        )
    spilled = plan.empty((min(heads, sequences), slices, most, SLICE, SLICE), k.dtype)
    spill = {"spilled": spilled, "most_links": most}
    args |= spill | {"links": for_queries.links.words, "links_before": links_before}

    summing = kernels.SUM_SPILLED.variant(k.dtype, DIM=k.shape[3])
    known = for_queries.arguments | lists | spill | {"qk": k, **strides(TOKEN_AXES, qk=k)}
    known = {arg.name: known[arg.name] for arg in summing._args if arg.name in known}
    shares = [*itertools.product(range(0, sequences, heads), range(0, queries, slices))]
    for jobs_drawn, (first, start) in zip(plan.full((len(shares), 1), 0), shares, strict=True):
        end, stop = min(first + heads, sequences), min(start + slices, queries)
        args |= {"first_sequence": first, "end_sequence": end, "jobs_drawn": jobs_drawn}
        _launch(plan, variant, args | {"first_word": start // 32, "end_word": ceil_div(stop, 32)})
        share = {"first_sequence": first, "first_slice": start, "slices": stop - start}
        plan.launch(summing, (end - first) * (stop - start), **known, **share)


def _arguments(plan: Plan, walk: Walk, sums: int | None) -> dict[str, Any]:
    jobs = deal_jobs(plan, walk.links, walk.qk, walk.sizes, walk.links.shape[:2].numel(), sums)
    qk, ov = (x.unflatten(2, (-1, SLICE)) for x in (walk.qk, walk.ov))
    return walk.arguments | jobs | {"qk_tall": qk, "qk_short": qk, "ov_tall": ov, "ov_short": ov}


def _launch(plan: Plan, variant: Variant, args: dict[str, Any]) -> None:
    jobs = (args["end_sequence"] - args["first_sequence"]) * ceil_div(args["own_slices"], 2)
    plan.launch(variant, min(jobs, plan.multiprocessors), **args)
