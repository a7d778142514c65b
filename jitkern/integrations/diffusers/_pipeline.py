"""One call that gives each of a pipeline's models the patches that suit it."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

from diffusers import AutoencoderKLWan, LTX2VideoDiffusionDecoderModel
from torch import nn

from jitkern.integrations.diffusers._adapter import Adapter
from jitkern.integrations.diffusers._checkpoints import Source
from jitkern.integrations.diffusers._dense import BACKENDS, enable_attention
from jitkern.integrations.diffusers._ltx2 import enable_ltx2_attention, enable_ltx2_fusions
from jitkern.integrations.diffusers._patch import Patch
from jitkern.integrations.diffusers._report import Report, report_of, watch
from jitkern.integrations.diffusers._sparse import ADAPTERS, enable_sparse_attention, has_gates
from jitkern.integrations.diffusers._wan import Wan
from jitkern.integrations.diffusers._wan_fusions import enable_wan_fusions
from jitkern.integrations.diffusers._wan_vae import enable_wan_vae
from jitkern.ops._shared.tally import Choice

_PRECISIONS = {"full": "16bit", "8bit": "8bit", "routed": "8bit"}
_THRESHOLD, _DENSE_SHARE, _DENSE_LAYERS = 1.0, 0.2, [0]

Patches = Iterator[tuple[str, Patch | None]]  # each with its words for the report


class _Request(NamedTuple):
    pipeline: Any
    accuracy: str
    sparsity: float | None
    gates: Source | Literal[False] | None


class PipelinePatch(Patch):
    """The patch that `enable_pipeline` returns."""

    def __init__(self, models: dict[str, nn.Module], request: _Request) -> None:
        super().__init__(nn.ModuleList(models.values()), "a pipeline's patches")
        self._words: dict[str, str] = {}
        self._counts: dict[str, Counter[Choice]] = {}
        with ExitStack() as patches:  # which takes them all back if one is refused
            patches.callback(super().remove)
            for name, model in models.items():
                given = {
                    words: patch and patches.enter_context(patch)
                    for words, patch in _patches(model, request)
                }
                self._words[name] = ", ".join(given) or "left alone, since no patch takes it"
                if any(given.values()):
                    self._counts[name] = watch(self, model)
            if not self._counts:
                raise TypeError(f"no patch takes a model of this {type(request.pipeline).__name__}")
            self._patches = patches.pop_all()

    def report(self) -> Report:
        """What each model was given, and what has run in it since."""
        return report_of(self._words, self._counts)

    def remove(self) -> None:
        self._patches.close()


def enable_pipeline(
    pipeline: Any,
    *,
    accuracy: Literal["full", "8bit", "routed"] = "full",
    sparsity: float | None = None,
    gates: Source | Literal[False] | None = None,
) -> PipelinePatch:
    """Apply every patch that suits a pipeline's models.

    `"full"` keeps their own results within rounding. `"8bit"` allows attention in 8 bits, and
    `"routed"` also routes that of a dense checkpoint. A checkpoint with gates was trained sparse,
    and gets that attention, with `sparsity` in place of its family's usual value if that is given.
    `gates` is as for `enable_sparse_attention`.
    """
    if (level := re.sub(r"[-_\s]", "", str(accuracy).lower())) not in _PRECISIONS:
        raise ValueError(f"accuracy is 'full', '8bit' or 'routed', not {accuracy!r}")
    if not isinstance(components := getattr(pipeline, "components", None), dict):
        raise TypeError(f"expected a diffusers pipeline, not {type(pipeline).__name__}")
    # `torch.compile` wraps a model, and one model may go by two names.
    names = {
        getattr(x, "_orig_mod", x): n for n, x in components.items() if isinstance(x, nn.Module)
    }
    if sparsity is not None and not any(isinstance(model, tuple(ADAPTERS)) for model in names):
        raise ValueError("sparsity was given, but sparse attention takes no model of this pipeline")
    request = _Request(pipeline, level, sparsity, gates)
    return PipelinePatch({name: model for model, name in names.items()}, request)


def _patches(model: nn.Module, request: _Request) -> Patches:
    if isinstance(model, AutoencoderKLWan):
        yield "Wan's VAE", enable_wan_vae(model)
    elif isinstance(model, LTX2VideoDiffusionDecoderModel):
        yield "neighbourhood attention", enable_ltx2_attention(model)
        yield "fusions", enable_ltx2_fusions(model)
    else:
        if isinstance(model, Wan.models):
            yield "fusions", enable_wan_fusions(model)
        yield from _dense(model, _PRECISIONS[request.accuracy])
        adapter = next((one for kind, one in ADAPTERS.items() if isinstance(model, kind)), None)
        if adapter is not None:
            yield from _sparse(model, adapter, request)
        elif request.accuracy == "routed" and hasattr(model, "attn_processors"):
            yield "not routed, since its layout of tokens is unknown", None


def _dense(model: nn.Module, precision: str) -> Patches:
    processors = [module.processor for module in model.modules() if hasattr(module, "processor")]
    backends = {getattr(one, "_attention_backend", None) for one in processors}
    if chosen := [getattr(x, "value", x) for x in backends - {None, *BACKENDS.values()}]:
        yield f"dense attention left to the back end that was chosen, {chosen[0]}", None
    elif processors:
        yield f"dense attention ({precision})", enable_attention(model, precision=precision)


def _sparse(model: nn.Module, adapter: Adapter, request: _Request) -> Patches:
    pipeline, accuracy, sparsity, gates = request
    precision = _PRECISIONS[accuracy]

    def threshold(step: int, layer: int) -> float:
        timesteps = getattr(pipeline.scheduler, "timesteps", None)
        steps = 0 if timesteps is None else len(timesteps)
        return -math.inf if step < round(_DENSE_SHARE * steps) else _THRESHOLD

    if sparsity is not None or (gates is not False and has_gates(model, gates)):
        sparsity = adapter.trained_sparsity if sparsity is None else sparsity
        patch = enable_sparse_attention(model, sparsity=sparsity, precision=precision, gates=gates)
        patch._schedule.counts_tokens = adapter.is_trained_on_tokens
        yield f"sparse attention as trained (sparsity {sparsity}, {precision})", patch
    elif accuracy == "routed":
        patch = enable_sparse_attention(
            model, threshold=threshold, precision=precision, dense_layers=_DENSE_LAYERS, gates=False
        )
        yield f"routed attention (threshold {_THRESHOLD}, {precision})", patch
    elif adapter.masks_every_pair:
        patch = enable_sparse_attention(model, sparsity=0, precision=precision, gates=False)
        yield "prompts cut to length in place of a mask", patch
