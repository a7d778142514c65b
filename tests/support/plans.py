"""Sends each launch of an op's plan through `Variant.launch`, which a test can then replace."""

import ctypes
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from jitkern import Variant
from jitkern._cuda.arguments import Array, check_arguments, check_grid
from jitkern._declare.tuning.autotuner import Autotuner
from jitkern.ops._shared import plan


def _tensor_at(array, bases):
    dtype, address = getattr(torch, array.dtype), bases[array.base] + array.address
    if 0 in array.shape:
        return torch.empty(array.shape, dtype=dtype, device="cpu" if array.ordinal < 0 else "cuda")
    size = dtype.itemsize + sum(
        (n - 1) * s for n, s in zip(array.shape, array.strides, strict=True)
    )
    if array.ordinal < 0:
        memory = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    else:
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    tensor = memory.view(dtype).as_strided(array.shape, array.steps())
    tensor.box = array.box  # for the emulator
    return tensor


def expose_launches(monkeypatch):
    bind = Variant.bind

    def bind_to_launch(variant, grid, args):
        if not any(isinstance(x, Array) for x in args):  # not a plan's
            return bind(variant, grid, args)
        check_grid(variant.kernel.op, grid)
        check_arguments(variant.kernel.op, variant.args, args)
        return lambda bases: Variant.launch(
            variant, grid, *(_tensor_at(x, bases) if isinstance(x, Array) else x for x in args)
        )

    monkeypatch.setattr(Variant, "bind", bind_to_launch)
    monkeypatch.setattr(Variant, "_unroll", lambda *args: None)  # its function hides the method


def run_on_the_cpu(monkeypatch, launch, arch=90):
    expose_launches(monkeypatch)
    monkeypatch.setattr(Variant, "launch", launch)
    monkeypatch.setattr(Autotuner, "choose", lambda tuner, default, *_: default)
    monkeypatch.setattr(
        plan, "device_info", lambda _: SimpleNamespace(multiprocessors=2, arch=arch)
    )


@contextmanager
def dispatched_on_the_cpu():
    """For a compiled graph, which calls the ops through torch's dispatcher."""
    with torch.library._scoped_library("jitkern", "IMPL") as library:
        for name in list(torch.ops.jitkern):
            cuda = torch.library.get_kernel(getattr(torch.ops.jitkern, name).default, "CUDA")
            library.impl(name, cuda.call_boxed, "CPU", with_keyset=True)
        yield
