"""Brings what vLLM and SGLang keep for a quick start under the cache. docs/vllm.md is the manual.

SGLang never reads back the graphs that it saves, so it has nothing of its own to keep.
"""

from contextlib import suppress
from importlib import import_module

from jitkern._adopt._shared.patching import Original, begin
from jitkern._adopt.engines import collector, model_info, traces
from jitkern._base.settings import current_settings

_SGLANG_IS_READY = "sglang.srt.utils.triton_load_watch:mark_serving_started"


def adopt(owner: str | None) -> None:
    if patches := begin("engines", owner):
        inductor = import_module("jitkern._adopt.inductor.adoption")
        patches.when_imported("torch", lambda _: inductor.adopt(owner))
        for place, replacement in (model_info.WRAPPED | traces.WRAPPED).items():
            patches.wrap(place, replacement, optional=True)
        patches.wrap(_SGLANG_IS_READY, _preload, optional=True)
        with suppress(ValueError):  # a bad setting must not fail an import
            if current_settings().serve:
                collector.defer_full_collections(patches)


def _preload(original: Original) -> None:
    """SGLang leaves little memory free, so a binary that loads under traffic may not fit."""
    import torch

    from jitkern._adopt.triton.loading import preload

    if current_settings().expects_hits and torch.cuda.is_initialized():
        preload(torch.cuda.current_device())
    original()
