"""For tests that take the `device` fixture, or fake tensors."""

import pytest
import torch

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("best", "portable")]
# The PTX of an older arch, on a GPU that passes for one.
AS_OLDER_ARCHS = [pytest.param(f"sm_{n}", marks=pytest.mark.gpu(since=n)) for n in (80, 86, 89)]
HOPPER = ["emulator", pytest.param("best", marks=pytest.mark.gpu(arch=90))]

both_kernels = pytest.mark.parametrize(
    "device", ["interpreter", "emulator", *ON_GPU, *AS_OLDER_ARCHS], indirect=True
)
every_kernel = pytest.mark.parametrize(
    "device", ["interpreter", "emulator", "mma_emulator", *ON_GPU, *AS_OLDER_ARCHS], indirect=True
)
hopper = pytest.mark.parametrize("device", HOPPER, indirect=True)


def half(device, dtype=torch.bfloat16):
    """`dtype` on a GPU. The interpreter cannot multiply bf16 matrices."""
    return torch.float16 if device == "cpu" else dtype


def fake(*shape, dtype=torch.bfloat16, device="cuda"):
    return torch.empty(shape, dtype=dtype, device=device)
