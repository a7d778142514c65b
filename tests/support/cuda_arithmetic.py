"""Makes the CPU round as the GPU does, in both eager PyTorch and Triton's interpreter.

The two share numpy's exp and square root, which stand in for the GPU's. Matrix products go through
fp32, which most CPUs also do far faster than bf16.
"""

import numpy as np
import torch
import torch.nn.functional as F
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter


def sum_of_squares(x):
    """What PyTorch's vectorised norm kernel does with 4 warps, thread by thread."""
    rows = x.float().reshape(-1, x.shape[-1]).numpy()
    rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 512)]).reshape(len(rows), -1, 4, 32, 4)
    threads = np.zeros((len(rows), 4, 32), np.float32)
    for turn in range(rows.shape[1]):
        for element in range(4):
            threads += rows[:, turn, :, :, element] ** 2  # a bf16 value's square is exact
    for distance in (16, 8, 4, 2, 1):
        threads[:, :, :distance] += threads[:, :, distance : 2 * distance]
    warps = threads[:, :, 0]
    return (warps[:, 0] + warps[:, 2]) + (warps[:, 1] + warps[:, 3])


def _rms_norm(x, shape, weight, eps):
    if torch.is_grad_enabled() and weight.requires_grad:  # which NumPy would lose
        return torch.rms_norm(x, shape, weight, eps)
    inverse = 1 / np.sqrt(sum_of_squares(x) / np.float32(shape[0]) + np.float32(eps))
    scaled = torch.from_numpy(inverse).view(*x.shape[:-1], 1) * x.float()
    return (weight.float() * scaled).to(x.dtype).contiguous()


def _silu(x, inplace=False):
    if torch.is_grad_enabled() and x.requires_grad:
        return x * x.sigmoid()
    values = x.float().numpy()
    return torch.from_numpy(values / (1 + np.exp(-values))).to(x.dtype)


def _linear(x, weight, bias=None):
    product = x.float() @ weight.float().T
    return (product if bias is None else product + bias).to(x.dtype)


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view("f4"), tl.float32)


def install(monkeypatch):
    convert, dot = interpreter._convert_float, interpreter.InterpreterBuilder.create_dot

    def dot_of_widened(builder, a, b, *others):
        return dot(builder, _widened(a), _widened(b), *others)

    def to_nearest_even(data, source, target, rounding):
        if (source, target) == (tl.bfloat16, tl.float32):
            return data.astype(np.uint32) << 16
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.tensor(data).bfloat16().view(torch.uint16).numpy()
        return convert(data, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", to_nearest_even)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot_of_widened)
    monkeypatch.setattr(libdevice, "exp", lambda x: tl.exp(x))
    monkeypatch.setattr(F, "rms_norm", _rms_norm)
    monkeypatch.setattr(F, "silu", _silu)
    monkeypatch.setattr(F, "linear", _linear)
    monkeypatch.setattr(torch, "mm", lambda a, b, out: out.copy_(_linear(a, b.T)))
