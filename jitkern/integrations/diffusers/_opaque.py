"""Hides a function from `torch.compile` with no graph break, so that it decides at run time."""

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]

_LIBRARY = torch.library.Library("jitkern_diffusers", "FRAGMENT")


def opaque(schema: str, fake: Function, is_fixed: bool = True) -> Callable[[Function], Function]:
    """A compiled graph calls the function as one op. Unless `is_fixed`, no CUDA graph holds it."""

    def decorate(function: Function) -> Function:
        name = _LIBRARY.define(schema, tags=() if is_fixed else (torch.Tag.cudagraph_unsafe,))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{_LIBRARY.ns}::{name}", fake, lib=_LIBRARY)
        op = getattr(torch.ops.jitkern_diffusers, name).default
        return lambda *args: op(*args) if torch.compiler.is_compiling() else function(*args)

    return decorate
