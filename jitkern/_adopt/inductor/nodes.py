"""Reads an FX graph: its nodes, the ops that they call, and what they are expected to give."""

from collections.abc import Iterator
from typing import Any

# What these ops do is in torch's own files, and so in its keys.
OWN_NAMESPACES = ("aten", "prims")


def graph_modules(graph: Any) -> list[Any]:
    import torch

    graph = getattr(graph, "gm", graph)  # Dynamo's `GmWrapper`
    modules = graph.modules() if isinstance(graph, torch.nn.Module) else ()
    return [module for module in modules if isinstance(module, torch.fx.GraphModule)]


def nodes_of(graph: Any) -> Iterator[Any]:
    for module in graph_modules(graph):
        yield from module.graph.nodes


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def custom_ops(node: Any) -> Iterator[Any]:
    """The overloads that a node may call, itself or through a wrapper, but for torch's own."""
    from torch._ops import OpOverload, OpOverloadPacket

    for one in (node.target, *node.args[:2]):
        if isinstance(one, OpOverloadPacket):
            if one._qualified_op_name.partition("::")[0] not in OWN_NAMESPACES:
                yield from (getattr(one, name) for name in one.overloads())
        elif isinstance(one, OpOverload) and one.namespace not in OWN_NAMESPACES:
            yield one


def results(node: Any) -> list[Any] | None:
    """Its fake results, as this process's fake kernels gave them. `None` if they are not known."""
    names = [name for name in ("example_value", "val") if name in node.meta]
    return list(leaves(node.meta[names[0]])) if names else None
