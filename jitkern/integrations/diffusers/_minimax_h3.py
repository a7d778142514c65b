"""Sparse attention for MiniMax-H3, whose one sequence has text, conditions, audio and video."""

# mypy: disable-error-code="untyped-decorator"

import inspect
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from diffusers.models.transformers.transformer_minimax_h3 import (
    MiniMaxH3Transformer3DModel,
    _apply_rotary_emb,
)
from torch import Tensor

from jitkern.integrations.diffusers._adapter import Adapter, project
from jitkern.integrations.diffusers._attention import SparseProcessor, Tokens
from jitkern.integrations.diffusers._schedule import on_host

_FORWARD = inspect.signature(MiniMaxH3Transformer3DModel.forward)
_layout: ContextVar[tuple[Tensor, Tensor]] = ContextVar("layout")  # of the call under way


class MiniMaxH3Processor(SparseProcessor):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        rotary_emb: Sequence[Tensor],
        attention_mask: Tensor | None = None,
    ) -> Any:
        if attention_mask is not None:
            raise ValueError("sparse attention takes no mask")
        cos, sin, grid, segments = rotary_emb
        qkv = [x.unflatten(-1, (-1, attn.head_dim)) for x in project(attn, hidden_states)]
        for i, norm in enumerate((attn.norm_q, attn.norm_k)):
            qkv[i] = _apply_rotary_emb(norm(qkv[i]), cos, sin)
        out = self.attend(attn, [hidden_states], qkv, Tokens(grid, segments))
        return attn.to_out[1](attn.to_out[0](out))


class MiniMaxH3(Adapter):
    models, processor = (MiniMaxH3Transformer3DModel,), MiniMaxH3Processor
    direction, trained_sparsity = 1, 0.9

    @torch.compiler.disable
    def before_step(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = _FORWARD.bind(None, *args, **kwargs).arguments
        video, audio = call["video_indices"].cpu(), call["audio_indices"].cpu()
        _layout.set(_find_video(call["position_ids"].cpu(), video, audio))
        return call["timestep"][call["timestep_indices"][video[-1]]]

    @torch.compiler.disable
    def layout(self, rope: Any, rope_input: Tensor) -> Any:
        return _layout.get()


def _find_video(positions: Tensor, video: Tensor, audio: Tensor) -> tuple[Tensor, Tensor]:
    """A segment is a run of one modality. The last run of video is the one being made."""
    kinds = (
        torch.zeros(len(positions), device="cpu").index_fill(0, audio, 1).index_fill(0, video, 2)
    )
    runs, lengths = (x.tolist() for x in kinds.unique_consecutive(return_counts=True))
    if 2 not in runs:
        raise ValueError("sparse attention needs a video in the sequence")
    place = len(runs) - 1 - runs[::-1].index(2)
    rows = positions.split(lengths)[place]
    axes = [rows[:, axis].unique() for axis in range(3)]
    grid = [len(axis) for axis in axes]
    if grid[0] * grid[1] * grid[2] != len(rows) or not torch.equal(
        torch.cartesian_prod(*axes), rows
    ):
        raise ValueError("sparse attention needs the last video's rows to be one grid, in order")
    del lengths[place]
    return torch.empty(0, *grid, device="cpu"), on_host(place, *lengths)
