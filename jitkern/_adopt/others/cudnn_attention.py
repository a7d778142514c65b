"""cuDNN builds a plan for each new layout of attention, with NVRTC, and says nothing of it.

torch keeps those plans by their inputs' layouts, so a call with a new layout is counted.
"""

import warnings
from typing import Any

from jitkern._adopt._shared.patching import Patches
from jitkern._adopt._shared.uncached import report
from jitkern._base.events import warn_once

_OP = "_scaled_dot_product_cudnn_attention"
_ADVICE = "Keep CUDA_CACHE_PATH from an earlier run"


def watch(patches: Patches, torch: Any) -> None:
    def start() -> None:
        try:
            _intercept(patches, torch)
        except (AttributeError, RuntimeError) as error:  # which would stop CUDA from starting
            warn_once(_OP, f"jitkern cannot see cuDNN compile in this version of torch: {error}")

    torch.cuda._lazy_call(start)


def _intercept(patches: Patches, torch: Any) -> None:
    original, seen = torch.library.get_kernel(f"aten::{_OP}", "CUDA"), set()

    def attend(keys: Any, q: Any, k: Any, v: Any, bias: Any, *rest: Any, **options: Any) -> Any:
        sizes = q.shape, k.shape, v.shape, bias is not None and (bias.shape, bias.stride())
        layout = q.dtype, q.device, sizes, q.stride(), k.stride(), v.stride(), rest
        if layout not in seen:
            seen.add(layout)
            report("cuDNN", f"attention for {list(q.shape)} and {k.shape[-2]} keys", _ADVICE)
        return original.call_boxed(keys, q, k, v, bias, *rest, **options)

    # Dynamo would otherwise trace it, when eager code runs between two graphs.
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(attend.__code__, skip)
    library = torch.library.Library("aten", "IMPL")
    patches.callback(library._destroy)
    with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
        library.impl(_OP, attend, "CUDA", with_keyset=True)
