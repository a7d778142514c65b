"""Routed attention, with the `block_sparse` options of vLLM-Omni's `RAINFUSION_ATTN`."""

import math
from statistics import NormalDist
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from vllm_omni.diffusion.attention.backends.rainfusion_attn import (
    RainFusionConfig,
    _try_extract_layer_index,
)
from vllm_omni.diffusion.forward_context import get_forward_context, is_forward_context_available

from jitkern import ops
from jitkern._builtin.common import DIMS
from jitkern.integrations._vllm_omni import dense
from jitkern.ops._shared.checks import HALF_DTYPES

LEAST_TOKENS = 4096  # so that text refiners and other short sequences stay exact


class Impl(dense.Impl):
    def __init__(
        self, *args: Any, prefix: str = "", backend_kwargs: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.config = config = RainFusionConfig.from_backend_kwargs(backend_kwargs)
        is_skipped = _try_extract_layer_index(prefix) in config.skip_layers
        self.may_route = config.enabled and not (self.causal or is_skipped)
        # The blocks' scores are near to normal, so this leaves out about that share of them.
        share = config.sparsity
        self.threshold = NormalDist().inv_cdf(share) if 0 < share < 1 else math.inf
        self.precision = "16bit" if config.precision == "bf16" else "8bit"

    def forward_cuda(
        self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None
    ) -> Tensor:
        (_, tokens, _, dim), mask = query.shape, attn_metadata and attn_metadata.attn_mask
        layout = attn_metadata and attn_metadata.video_layout
        videos = _videos(layout) if layout else []
        # Beside a layout, a mask of keys hides only the padding at the end.
        is_masked = mask is not None and not (videos and mask.ndim == 2)
        fits = LEAST_TOKENS <= tokens == key.shape[1] and dim in DIMS and query.dtype in HALF_DTYPES
        if is_masked or not (self.may_route and fits and self._is_sparse_step()):
            return super().forward_cuda(query, key, value, attn_metadata)
        used = tokens if mask is None else layout.used_len or videos[-1]
        edges = [0, *videos, used] if videos else []
        exact = [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
        if used < tokens:
            query, key, value = query[:, :used], key[:, :used], value[:, :used]
        out: Tensor = ops.routed_attention(
            *(query, key, value),
            threshold=self.threshold,
            exact=exact,
            scale=self.softmax_scale,
            precision=self.precision,
        )
        return F.pad(out, (0, 0, 0, 0, 0, tokens - used)) if used < tokens else out

    def _is_sparse_step(self) -> bool:
        """A step that the schedule needs and the pipeline does not tell counts as dense."""
        first, last_dense = self.config.start_step, self.config.end_step
        context = get_forward_context() if is_forward_context_available() else None
        step, steps = (
            (context.denoise_step_idx, context.total_denoise_steps) if context else (None, None)
        )
        if step is None or (last_dense and steps is None):
            return not (first or last_dense)
        return bool(first <= step and not (last_dense and step >= steps - last_dense))


def _videos(layout: Any) -> list[int]:
    """Where each starts and ends, in turn. All else is text, audio or conditions."""
    if layout.video_spans:
        return sorted(
            x for span in layout.video_spans for x in (span.start, span.start + span.length)
        )
    start = layout.prefix_len or 0
    return [start, start + math.prod(layout.latent_grid)] if layout.latent_grid else []


class Backend(dense.Backend):
    @staticmethod
    def get_name() -> str:
        return "JITKERN_ROUTED"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl
