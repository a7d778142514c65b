"""What torch is in the middle of, which decides whether work may be done or kept now."""

import torch

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def is_traced() -> bool:
    """Whether a compiler, a fake mode or another tracer is watching the calls."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()  # type: ignore[attr-defined,unused-ignore]
    )


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if device.index == torch._C._cuda_getDevice():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
