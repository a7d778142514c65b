"""Runs the ops' own host code on CPU tensors, with each launch going to Triton's interpreter."""

import dataclasses
import functools
from unittest import mock

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter

from jitkern._compilers.modules import imported
from jitkern._compilers.triton.backend import compile_time_values
from jitkern._model.dtypes import DTYPES

builder = interpreter.interpreter_builder
# These checks take a third of the time, and assert nothing outside debug mode.
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def patching_once():
    """Triton patches its language anew at each call of a helper, slowly and to no effect."""
    patch, scopes = interpreter._patch_lang, {}

    def once_for_each_module(function):
        module = id(function.__globals__)
        if module not in scopes:
            scopes[module] = patch(function)
        return scopes[module]

    return mock.patch.object(interpreter, "_patch_lang", once_for_each_module)


def rounding_fp8():
    """The interpreter's own conversion drops the carry when it rounds E4M3 up."""
    convert = interpreter._convert_float

    def through_torch(data, source, target, rounding):
        if (source, target) == (tl.float32, tl.float8e4nv):
            narrow = torch.tensor(data).clamp(-448, 448).to(torch.float8_e4m3fn)
            return narrow.view(torch.uint8).numpy()
        if source == tl.float8e4nv:
            wide = torch.tensor(data).view(torch.float8_e4m3fn).float().numpy()
            return wide.astype(f"float{target.primitive_bitwidth}")
        return convert(data, source, target, rounding)

    return mock.patch.object(interpreter, "_convert_float", through_torch)


def check_arguments(declared, args):
    for arg, value in zip(declared, args, strict=True):
        if arg.kind != "scalar":
            assert value.dtype == getattr(torch, arg.dtype), arg.name
            assert value.data_ptr() % arg.multiple == 0, arg.name
        elif "int" in arg.dtype:
            assert value.bit_length() < 8 * DTYPES[arg.dtype].size, arg.name
            assert value % arg.multiple == 0, arg.name


@functools.cache
def module_of(files):
    """Kept, since the interpreter takes longer to rewrite a small kernel than to run it."""
    with imported(dict(files)) as module:
        return module


def launch(variant, grid, *args):
    key = variant.key(80 if 80 in variant.kernel.archs else 90)
    check_arguments(key.args, args)
    grid = grid if isinstance(grid, tuple) else (grid,)
    if 0 not in grid:
        function = getattr(module_of(tuple(key.files.items())), key.function)
        values = {k: v for k, v in compile_time_values(key).items() if k in function.arg_names}
        with patching_once(), rounding_fp8(), numpy.errstate(all="ignore"):  # as on a GPU
            function[grid](*args, **values)
