"""The one patch for video sparse attention, which each kind of model's adapter serves."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from diffusers.hooks.group_offloading import _is_group_offload_enabled
from torch import Tensor, nn

from jitkern import ops
from jitkern.integrations.diffusers._adapter import Adapter
from jitkern.integrations.diffusers._attention import SparseProcessor
from jitkern.integrations.diffusers._gates import (
    GATE,
    Gate,
    GivenGate,
    load_gates,
    warn_of_dropped_gates,
)
from jitkern.integrations.diffusers._hunyuan_video import HunyuanVideo
from jitkern.integrations.diffusers._minimax_h3 import MiniMaxH3
from jitkern.integrations.diffusers._patch import Patch, find_modules, refuse_twice
from jitkern.integrations.diffusers._schedule import Schedule, Scheduled, note_timestep
from jitkern.integrations.diffusers._wan import Wan
from jitkern.ops._block_sparse.tiles import tile_volume
from jitkern.ops._shared.checks import triple

_ADAPTERS = {kind: one for one in (MiniMaxH3(), HunyuanVideo(), Wan()) for kind in one.models[::-1]}

Block = tuple[str, int, Any]  # its name, its layer's number, and its attention


class SparsePatch(Patch):
    """The patch that `enable_sparse_attention` returns."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        self._schedule = schedule

    def set_schedule(
        self,
        *,
        sparsity: Scheduled[float] | None = None,
        topk: Scheduled[int] | None = None,
        precision: Scheduled[str] = "16bit",
        dense_steps: int = 0,
        dense_layers: Iterable[int] = (),
    ) -> None:
        """Replace the whole schedule, and count from step 0 again. Nothing is compiled again."""
        self._schedule.set((sparsity, topk, precision), dense_steps, dense_layers)


def enable_sparse_attention(
    model: nn.Module,
    *,
    sparsity: Scheduled[float] | None = None,
    topk: Scheduled[int] | None = None,
    precision: Scheduled[str] = "16bit",
    dense_steps: int = 0,
    dense_layers: Iterable[int] = (),
    tile_size: Sequence[int] = ops.VSA_TILE_SIZE,
    gates: str | os.PathLike[str] | Sequence[Gate] | None = None,
) -> SparsePatch:
    """Run the video's attention through `joint_video_sparse_attn`. Sparsity changes the output.

    `sparsity` or `topk`, and `precision`, may each be a function of the step and the layer. `gates`
    is a checkpoint that has them, or one layer for each block. Without any, the coarse term is left
    out, as a checkpoint trained with dense attention needs.
    """
    *others, last = (kind.__name__ for kind in _ADAPTERS)
    transformers = find_modules(model, tuple(_ADAPTERS), f"a {', '.join(others)} or {last}")
    adapters = [next(a for k, a in _ADAPTERS.items() if isinstance(t, k)) for t in transformers]
    blocks = [
        block for a, t in zip(adapters, transformers, strict=True) for block in a.attentions(t)
    ]
    refuse_twice(
        any(isinstance(b[2].processor, SparseProcessor) for b in blocks), "sparse attention"
    )
    tile_volume(tile := triple("tile_size", tile_size))  # refused now, not in the first step
    schedule = Schedule(tile, layers=1 + max(layer for _, layer, _ in blocks))
    schedule.set((sparsity, topk, precision), dense_steps, dense_layers)

    patch = SparsePatch(schedule)
    for attention, gate in _gates(gates, transformers, blocks):
        patch._add_module(attention, GATE, gate)
    for adapter, transformer in zip(adapters, transformers, strict=True):
        before = partial(_before_step, adapter, schedule)
        patch._undo.append(transformer.register_forward_pre_hook(before, with_kwargs=True).remove)
        after = partial(_with_layout, adapter)
        patch._undo.append(transformer.rope.register_forward_hook(after).remove)
        for _, layer, attention in adapter.attentions(transformer):
            patch._set_processor(attention, adapter.processor(schedule, layer))
    return patch


def _gates(
    gates: Any, transformers: Sequence[Any], blocks: Sequence[Block]
) -> list[tuple[Any, nn.Module]]:
    """Each attention that gets a gate, with that gate. VACE's control blocks need none."""
    main = {id(attention): name for name, _, attention in blocks if not name.startswith("vace")}
    if gates is None:
        for transformer in transformers:
            warn_of_dropped_gates(transformer)
        return []
    if not isinstance(gates, str | os.PathLike):
        if len(gates) != len(main):
            raise ValueError(f"the model has {len(main)} blocks, but there are {len(gates)} gates")
        attentions = (attention for *_, attention in blocks if id(attention) in main)
        return list(zip(attentions, map(GivenGate, gates), strict=True))
    if len(transformers) > 1:
        raise ValueError("a checkpoint has one transformer's gates; patch each with its own")
    if _is_group_offload_enabled(transformers[0]):
        raise ValueError("load the gates before offloading, so that they are offloaded too")
    loaded = load_gates(gates, by_name := {name: attention for name, _, attention in blocks})
    if missing := [name for name in main.values() if name not in loaded]:
        raise ValueError(f"{gates} has no gate for {missing[0]}; is one of its shards missing?")
    return [(by_name[name], gate) for name, gate in loaded.items()]


def _before_step(
    adapter: Adapter, schedule: Schedule, _: nn.Module, args: Any, kwargs: Any
) -> None:
    note_timestep(schedule.handle, adapter.before_step(args, kwargs))


def _with_layout(adapter: Adapter, rope: nn.Module, inputs: Any, tables: Any) -> tuple[Tensor, ...]:
    return *tables, *adapter.layout(rope, inputs[0])
