"""The least of vLLM-Omni, SGLang and comfy-kitchen that our plug-ins need.

tools/proofs/hosts.py runs the real ones.
"""

import sys
from contextlib import contextmanager
from types import ModuleType

PLUGINS = tuple(f"jitkern.integrations._{x}." for x in ("comfy_kitchen", "sglang", "vllm_omni"))


@contextmanager
def installed(modules):
    """Each module has the given attributes. Our modules that import them are forgotten after."""
    made = {}
    for name, attributes in modules.items():
        parts = name.split(".")
        for end in range(1, len(parts) + 1):
            module = made.setdefault(path := ".".join(parts[:end]), ModuleType(path))
            if end > 1:
                setattr(made[".".join(parts[: end - 1])], parts[end - 1], module)
        vars(module).update(attributes)
    sys.modules.update(made)
    try:
        yield
    finally:
        for name in list(sys.modules):
            if name in made or name.startswith(PLUGINS):
                del sys.modules[name]
                parent, _, child = name.rpartition(".")
                vars(sys.modules.get(parent, ModuleType(""))).pop(child, None)


class Settings:
    """A host's base class, which keeps its keywords."""

    def __init__(self, **settings):
        vars(self).update(settings)
