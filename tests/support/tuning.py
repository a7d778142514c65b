"""Autotuned kernels, and a way to tune them with no GPU: in the interpreter, with made-up times."""

from contextlib import nullcontext

import torch

import jitkern
from jitkern._declare.tuning import benchmark, trial
from tests.support import interpreter

FLAWS = ["wrong", "short", "long", "scribbling", "broken"]


def declare(source="../kernels/tunable.py", **changes):
    return jitkern.Kernel(
        "triple",
        source=source,
        args={"x": "*T", "out": "*T", "n": "i32"},
        dtypes=["float32"],
        tiles=[{"BLOCK": 32}],
        **{"constants": {"FLAW": ["none"]}, "candidates": [{"BLOCK": 64}, {"BLOCK": 128}]}
        | changes,
    )


def launch(variant, x, out):
    variant.launch(-(-len(x) // block(variant)), x, out, len(x))
    return variant


def block(variant):
    return variant.constants["BLOCK"]


def autotuned(kernel, **options):
    return kernel.autotune(key=lambda x, out: len(x).bit_length(), **options)(launch)


def made_up_microseconds(self, variants):
    """Flawed candidates are fastest. Of the others, 64 is below 256 elements, and then 128."""
    best = 64 if len(self._args[0]) < 256 else 128
    return [1 if v.constants["FLAW"] != "none" else 5 if block(v) == best else 9 for v in variants]


def on_the_cpu(patch):
    """`patch` is `setattr`, or that of `monkeypatch`. It still needs the stand-in driver."""
    patch(jitkern.Variant, "launch", interpreter.launch)
    patch(trial.Trial, "microseconds", made_up_microseconds)
    patch(trial.Trial, "synchronize", lambda self: None)
    patch(trial, "is_capturing", lambda ordinal: False)
    patch(benchmark, "on_device", lambda ordinal: nullcontext())


def arrays(n, device="cpu"):
    """An input, and an output that is the start of a larger buffer."""
    return torch.randn(n, device=device), torch.ones(n + 8, device=device)[:n]
