"""What shapes a graph's code and is not in torch's key. It is added to that key itself, so that
torch's own folders cannot bring back a graph that the cache would refuse.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

from jitkern._adopt._shared.patching import Original
from jitkern._adopt.inductor.foreign import fingerprint
from jitkern._adopt.inductor.nodes import OWN_NAMESPACES, custom_ops, leaves, nodes_of, results

_COLLECTIVES = re.compile("c10d|dtensor|symm_mem|fsdp")
_SWITCHES = re.compile(r"_get_(?!.*benchmark).*(sdp|cudnn|mkldnn|onednn|blas|precision|determin)")
_COMMS = "torch._inductor.config_comms"  # torch 2.11 leaves it out
_PASSES = "pre_grad", "joint_graph", "post_grad", "split_cat"


def backend_switches(with_attention: bool) -> dict[str, str]:
    """torch's global switches. Those of attention have done their work once the graph is traced."""
    import torch

    found = {"default_dtype": str(torch.get_default_dtype())}
    for name in _switch_getters():
        if with_attention or "sdp" not in name:
            # Some take arguments, and some refuse to sum up settings that differ.
            with suppress(TypeError, RuntimeError):
                found[name.removeprefix("_get_")] = str(getattr(torch._C, name)())
    for backend in ("cuda", "mkldnn"):
        for op in ("matmul", "conv", "rnn"):
            found[f"{backend}.{op}"] = torch._C._get_fp32_precision_getter(backend, op)
    return found


@cache
def _switch_getters() -> list[str]:
    import torch

    return list(filter(_SWITCHES.match, dir(torch._C)))


def _of_ops(nodes: Iterable[Any]) -> dict[str, Any]:
    """Inductor lays out a custom op's buffers by its schema, its tags and its fake results."""
    from torch._inductor import lowering
    from torch._library.simple_registry import singleton

    found: dict[str, list[Any]] = {}
    for node in nodes:
        for op in custom_ops(node):
            tables = lowering.lowerings, getattr(lowering, "user_lowerings", {})
            code = "".join(fingerprint(table[op]) for table in tables if op in table)
            effect = getattr(getattr(singleton.find(op.name()), "effect", None), "effect", None)
            facts = [str(op._schema), sorted(map(str, op.tags)), str(effect), code]
            calls = found.setdefault(f"op {op}", facts)
            if (layouts := list(map(_layout, results(node) or ()))) not in calls:
                calls.append(layouts)
    return found


def _layout(value: Any) -> str:
    import torch

    if not isinstance(value, torch.Tensor):
        return str(value) if isinstance(value, int | torch.SymInt) else type(value).__name__
    strides = value.stride() if value.layout is torch.strided else value.layout
    return f"{value.dtype} {value.device} {tuple(value.shape)} {strides}"


def _of_triton_kernels(nodes: Iterable[Any]) -> dict[str, Any]:
    """torch keys a kernel's text and configurations, but not the rest of its decorators."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    numbers = (node.kwargs["kernel_idx"] for node in nodes if "kernel_idx" in node.kwargs)
    names = "reset_to_zero", "restore_value", "do_not_specialize"
    found = [
        [
            getattr(one, name, None)
            for one in (kernel, getattr(kernel, "fn", None))
            for name in names
        ]
        for kernel in map(kernel_side_table.get_kernel, numbers)
    ]
    return {"Triton decorators": found} if found else {}


def _of_ranks(nodes: Iterable[Any]) -> dict[str, Any]:
    """Passes over collectives write the rank into the code."""
    dist = import_module("torch.distributed")
    calls = [n for n in nodes if any(_COLLECTIVES.search(op.namespace) for op in custom_ops(n))]
    if not (calls and dist.is_initialized()):
        return {}
    groups = []
    for name in sorted({x for n in calls for x in leaves((n.args, n.kwargs)) if type(x) is str}):
        with suppress(RuntimeError):  # it may name a reduction instead
            groups.append(dist.distributed_c10d._resolve_process_group(name))
    places = (f"{group.rank()} of {group.size()}" for group in groups or [dist.group.WORLD])
    return {"rank": ", ".join(places)}


def _extensions() -> Iterator[tuple[str, str]]:
    """The lowerings and patterns that the program has given Inductor for torch's own ops."""
    from torch._inductor import lowering
    from torch._inductor.pattern_matcher import PatternMatcherPass

    for table in (lowering.lowerings, getattr(lowering, "user_lowerings", {})):
        for op, function in list(table.items()):
            if (code := fingerprint(function)) and getattr(op, "namespace", "") in OWN_NAMESPACES:
                yield f"lowering of {op}", code
    for name in _PASSES:
        module = sys.modules.get(f"torch._inductor.fx_passes.{name}")
        values = (v for key, v in vars(module).items() if key[0] != "_") if module else ()
        for one in leaves(list(values)):
            for (_, op), entries in one.patterns.items() if type(one) is PatternMatcherPass else ():
                parts = (vars(e).get(part) for e in entries for part in ("handler", "extra_check"))
                if code := "".join(map(fingerprint, parts)):
                    yield f"{name} pattern of {getattr(op, '__name__', op)}", code


def _add_details(original: Original, details: Any, graph: Any, *rest: Any, **more: Any) -> None:
    original(details, graph, *rest, **more)
    nodes = [node for node in nodes_of(graph) if node.op == "call_function"]
    found = backend_switches(with_attention=False) | import_module(_COMMS).get_config_copy()
    found |= _of_ops(nodes) | _of_triton_kernels(nodes) | _of_ranks(nodes)
    for name, code in _extensions():
        found[name] = found.get(name, "") + code
    details.jitkern = {name: str(value) for name, value in sorted(found.items())}


WRAPPED: dict[str, Original] = {
    "torch._inductor.codecache:FxGraphHashDetails.__init__": _add_details
}
