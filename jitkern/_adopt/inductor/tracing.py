"""Decides whether AOTAutograd's entry may stand in for its trace.

Its key is taken before the trace, so it knows nothing of the Python that the trace would run: a
backward formula, a composite op, a tensor subclass. Hashing that code would still miss the values
that it reads, such as the rank. So a graph that runs any Python but torch's is traced in every
process, and it is the result of that trace which finds Inductor's graph.
"""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import cache
from types import FunctionType
from typing import Any

from jitkern._adopt._shared.patching import Original
from jitkern._adopt.inductor import nodes
from jitkern._adopt.inductor.details import backend_switches
from jitkern._adopt.inductor.foreign import fingerprint, is_foreign
from jitkern._adopt.inductor.nodes import OWN_NAMESPACES
from jitkern._adopt.inductor.settings import tracing_settings
from jitkern._base.settings import log
from jitkern._model.key import digest

# In the key of a graph that is traced in every process, and in that of any other.
_ONCE, _KEPT = "_once_", "_kept_"
# The dispatch keys whose kernels a trace runs through, where it only notes a call of the others.
_TRACED_KEYS = re.compile(r"Composite|Auto|Functionalize|ADInplace|Python")
_REWRITING_KEYS = "CompositeImplicitAutograd", "Functionalize", "AutocastCPU", "AutocastCUDA"
_AUTOGRAD_KEYS = "Autograd", "AutogradCPU", "AutogradCUDA"

is_saving: ContextVar[bool] = ContextVar("is_saving", default=False)


def may_keep(key: str) -> bool:
    return _KEPT in key


@cache
def _process_mark(pid: int) -> str:
    """One for all of a process's graphs, since vLLM finds its repeated layers by their keys."""
    return _ONCE + os.urandom(8).hex()


def _is_opaque(op: Any, decompositions: Any) -> bool:
    """Whether a trace with no gradients runs only the op's fake kernel, whose results are keyed."""
    import torch
    from torch._library.custom_ops import OPDEFS
    from torch._library.simple_registry import singleton

    def has_kernel(keys: Sequence[str]) -> bool:
        return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)

    rules = singleton.find(op.name()).torch_dispatch_rules._data
    python = [*op.py_kernels.values(), *op.python_key_table.values()]
    # These two's autograd kernels only pass such a call on.
    passes_on = op.name() in OPDEFS or op.namespace == "jitkern" or not has_kernel(_AUTOGRAD_KEYS)
    is_rewritten = rules or op in decompositions or has_kernel(_REWRITING_KEYS)
    return passes_on and not (is_rewritten or any(map(fingerprint, python)))


def _is_plain(value: Any) -> bool:
    import torch
    from torch._subclasses import FakeTensor

    if isinstance(value, torch.Tensor):
        return type(value) in (torch.Tensor, torch.nn.Parameter, FakeTensor)
    return type(value).__module__ in ("builtins", "torch") and not (
        callable(value) and is_foreign(value)
    )


def _in_graph(graph: Any, inputs: Sequence[Any], decompositions: Any) -> Iterator[str]:
    import torch

    yield from (
        f"an input is a {type(x).__name__}" for x in nodes.leaves(inputs) if not _is_plain(x)
    )
    if any(module.meta.get("_checkpoint_context_fn") for module in nodes.graph_modules(graph)):
        yield "a checkpoint has a policy"
    for node in nodes.nodes_of(graph):
        values = nodes.results(node)
        yield from (f"{node} is a {type(x).__name__}" for x in values or () if not _is_plain(x))
        if node.op in ("get_attr", "call_module"):  # the key has not even a tensor's values
            holder, _, name = node.target.rpartition(".")
            held = getattr(node.graph.owning_module.get_submodule(holder), name)
            if not isinstance(held, torch.fx.GraphModule):
                yield f"{node} is a constant"
        for one in nodes.leaves((node.target, node.args, node.kwargs)):
            if callable(one) and not isinstance(one, torch.fx.Node) and fingerprint(one):
                yield f"it calls {getattr(one, '__name__', node)}"
        for op in nodes.custom_ops(node):
            if not _is_opaque(op, decompositions) or (values is None and op._schema.returns):
                yield f"{op} is traced into"
            elif any(getattr(value, "requires_grad", False) for value in values or ()):
                yield f"{op} is differentiated"


@cache
def _is_registered_by_torch(kernel: str) -> bool:
    from torch.library import Library

    modules = (module for name, module in sys.modules.copy().items() if name.startswith("torch."))
    values = (x for module in modules for x in list(getattr(module, "__dict__", {}).values()))
    return any(type(value) is Library and kernel in value._op_impls for value in values)


def _in_torch(decompositions: Any) -> Iterator[str]:
    """What the program has put in place of torch's own functions."""
    import torch

    for op, function in decompositions.items():
        if getattr(op, "namespace", "") in OWN_NAMESPACES and fingerprint(function):
            yield f"{op} has a decomposition of the program's"
    for name in list(torch.library._impls):
        is_traced = name.startswith("aten/") and _TRACED_KEYS.match(name.rpartition("/")[2])
        if is_traced and not _is_registered_by_torch(name):
            yield f"{name} is overridden"
    public = torch.nn.functional, torch.functional, torch.linalg, torch.special, torch.fft
    for holder in (torch, torch.Tensor, *public):
        for name, value in list(vars(holder).items()):
            if type(value) is FunctionType and is_foreign(value):
                yield f"{holder.__name__}.{name} is replaced"


def _key(original: Original, graph: Any, inputs: Any, config: Any, *rest: Any, **more: Any) -> Any:
    import torch

    key, lines = original(graph, inputs, config, *rest, **more)
    decompositions = config.decompositions or {}
    reasons = _in_graph(graph, inputs, decompositions), _in_torch(decompositions)
    if reason := next((reason for some in reasons for reason in some), None):
        log.debug("tracing a graph of torch.compile anew, since %s", reason)
        return key + _process_mark(os.getpid()), lines
    # A needless difference in these costs only the trace.
    state = backend_switches(with_attention=True) | tracing_settings()
    for device in ("cpu", "cuda"):
        state[device] = f"{torch.is_autocast_enabled(device)} {torch.get_autocast_dtype(device)}"
    names = (op.__name__ for op in decompositions if getattr(op, "namespace", "") == "aten")
    state["decomposed"] = " ".join(sorted(names))
    return key + _KEPT + digest(state)[:16], lines


def _save(original: Original, key: str, entry: Any, remote: bool) -> None:
    token = is_saving.set(True)
    try:
        original(key, entry, remote and may_keep(key))
    finally:
        is_saving.reset(token)


WRAPPED: dict[str, Original] = {
    "torch._functorch._aot_autograd.autograd_cache:autograd_cache_key": _key,
    "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache.save": _save,
}
