"""The one patch for video sparse attention, which each kind of model's adapter serves."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from jitkern import ops
from jitkern.integrations.diffusers._adapter import Adapter
from jitkern.integrations.diffusers._checkpoints import (
    GATE,
    Source,
    find_checkpoint,
    note_checkpoints,
)
from jitkern.integrations.diffusers._gates import Gate, GivenGate, add_gates, load_gates
from jitkern.integrations.diffusers._hunyuan_video import HunyuanVideo
from jitkern.integrations.diffusers._minimax_h3 import MiniMaxH3
from jitkern.integrations.diffusers._patch import Patch, find_modules
from jitkern.integrations.diffusers._schedule import Schedule, Scheduled, note_timestep
from jitkern.integrations.diffusers._steps import with_step
from jitkern.integrations.diffusers._wan import Wan
from jitkern.ops._block_sparse.tiles import tile_volume
from jitkern.ops._shared.checks import needs_gradient, triple

ADAPTERS = {kind: one for one in (Wan(), HunyuanVideo(), MiniMaxH3()) for kind in one.models}
for _kind in ADAPTERS:
    note_checkpoints(_kind)

Block = tuple[str, int, Any]  # its name, its layer's number, and its attention


class SparsePatch(Patch):
    """The patch that `enable_sparse_attention` returns."""

    def __init__(self, model: nn.Module, schedule: Schedule) -> None:
        super().__init__(model, "sparse attention")
        self._schedule = schedule

    def set_schedule(
        self,
        *,
        sparsity: Scheduled[float] | None = None,
        topk: Scheduled[int] | None = None,
        threshold: Scheduled[float] | None = None,
        precision: Scheduled[str] = "16bit",
        dense_steps: int = 0,
        dense_layers: Iterable[int] = (),
    ) -> None:
        """Replace the whole schedule. Nothing is compiled again."""
        self._schedule.set((sparsity, topk, threshold, precision), dense_steps, dense_layers)


def enable_sparse_attention(
    model: nn.Module,
    *,
    sparsity: Scheduled[float] | None = None,
    topk: Scheduled[int] | None = None,
    threshold: Scheduled[float] | None = None,
    precision: Scheduled[str] = "16bit",
    dense_steps: int = 0,
    dense_layers: Iterable[int] = (),
    tile_size: Sequence[int] = ops.VSA_TILE_SIZE,
    gates: Source | Sequence[Gate] | Literal[False] | None = None,
) -> SparsePatch:
    """Make the video's attention sparse, which changes the output.

    `threshold` is for checkpoints trained with dense attention, and calls `routed_attention`.
    `sparsity` or `topk` is for those trained with `joint_video_sparse_attn`'s rule. Any of them,
    and `precision`, may be a function of the step and the layer. The gates are those of the model's
    own checkpoint, unless `gates` is another checkpoint, one layer for each block, or False.
    """
    *others, last = (kind.__name__ for kind in ADAPTERS)
    transformers = find_modules(model, tuple(ADAPTERS), f"a {', '.join(others)} or {last}")
    adapters = [next(a for k, a in ADAPTERS.items() if isinstance(t, k)) for t in transformers]
    blocks = {t: list(a.attentions(t)) for a, t in zip(adapters, transformers, strict=True)}
    tile_volume(tile := triple("tile_size", tile_size))  # refused now, not in the first step
    schedule = Schedule(tile, layers=1 + max(b[1] for some in blocks.values() for b in some))
    schedule.set((sparsity, topk, threshold, precision), dense_steps, dense_layers)
    found = _gates(gates, blocks)

    patch = SparsePatch(model, schedule)
    for adapter, transformer in zip(adapters, transformers, strict=True):
        add_gates(patch, transformer, {a: found[a] for *_, a in blocks[transformer] if a in found})
        patch._wrap(transformer, "cache_context", with_step)
        before, after = partial(_before_step, adapter, schedule), partial(_with_layout, adapter)
        hook = transformer.register_forward_pre_hook(before, with_kwargs=True)
        patch._on_removal(transformer, hook.remove)
        patch._on_removal(transformer, transformer.rope.register_forward_hook(after).remove)
        for _, layer, attention in blocks[transformer]:
            patch._set_processor(attention, adapter.processor(schedule, layer))
    return patch


def has_gates(model: nn.Module, source: Source | None) -> bool:
    """Whether it was trained with video sparse attention, as only its gates show."""
    return any(hasattr(x, GATE) for x in model.modules()) or bool(find_checkpoint(model, source))


def _gates(gates: Any, blocks: Mapping[Any, Sequence[Block]]) -> dict[Any, nn.Module]:
    """The gate of each attention that gets one."""
    if gates is False:
        return {}
    if hasattr(gates, "__len__") and not isinstance(gates, str):
        main = [a for some in blocks.values() for name, _, a in some if _needs_gate(name)]
        if len(gates) != len(main):
            raise ValueError(f"the model has {len(main)} blocks, but there are {len(gates)} gates")
        return dict(zip(main, map(GivenGate, gates), strict=True))
    if not isinstance(gates, str | os.PathLike | None):
        raise TypeError(f"gates is a checkpoint, a list of layers, False or None, not {gates!r}")
    found: dict[Any, nn.Module] = {}
    used = set()
    for transformer, some in blocks.items():
        # A copy of a patched model keeps its gates, which may have been trained since.
        if gates is None and (kept := {a: getattr(a, GATE) for *_, a in some if hasattr(a, GATE)}):
            found |= kept
            continue
        checkpoint = find_checkpoint(transformer, gates)
        if gates is not None and checkpoint in used:
            raise ValueError(f"{gates} has one transformer's gates; patch each with its own")
        used.add(checkpoint)
        loaded = load_gates(checkpoint, by_name := {name: a for name, _, a in some})
        if loaded and (missing := [n for n in by_name if _needs_gate(n) and n not in loaded]):
            what = f"{checkpoint[0]} has no gate for {missing[0]}"
            raise ValueError(f"{what}; is one of its shards missing?")
        found |= {by_name[name]: gate for name, gate in loaded.items()}
    return found


def _needs_gate(block: str) -> bool:
    return not block.startswith("vace")


def _before_step(
    adapter: Adapter, schedule: Schedule, model: nn.Module, args: Any, kwargs: Any
) -> None:
    # Decided for the whole call: a frozen or checkpointed layer cannot see that it is in training.
    is_training = torch.is_grad_enabled() and needs_gradient(
        *args, *kwargs.values(), *model.parameters()
    )
    timestep = adapter.before_step(args, kwargs)
    note_timestep(schedule.handle, timestep, adapter.direction, is_training)


def _with_layout(adapter: Adapter, rope: nn.Module, inputs: Any, tables: Any) -> tuple[Tensor, ...]:
    return *tables, *adapter.layout(rope, inputs[0])
