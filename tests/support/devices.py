"""For tests that take the `device` fixture, or fake tensors."""

import pytest
import torch

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("best", "portable")]

both_kernels = pytest.mark.parametrize(
    "device", ["interpreter", "emulator", *ON_GPU], indirect=True
)


def half(device, dtype=torch.bfloat16):
    """`dtype` on a GPU. The interpreter cannot multiply bf16 matrices."""
    return torch.float16 if device == "cpu" else dtype


def fake(*shape, dtype=torch.bfloat16, device="cuda"):
    return torch.empty(shape, dtype=dtype, device=device)
