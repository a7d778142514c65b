"""Keeps a function whole in a compiled graph, so that it decides what to do as it runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Function = Callable[..., Any]

NO_CUDA_GRAPH = (torch.Tag.cudagraph_unsafe,)


def op_if_compiled(
    name: str, fake: Function, mutates_args: Sequence[str] = (), tags: Sequence[torch.Tag] = ()
) -> Callable[[Function], Function]:
    """Eager calls skip the op, which would hide its insides from autograd and tensor subclasses."""

    def decorate(function: Function) -> Function:
        op = torch.library.custom_op(name, function, mutates_args=mutates_args, tags=tags)
        op.register_fake(fake)
        return lambda *args: op(*args) if torch.compiler.is_compiling() else function(*args)

    return decorate
