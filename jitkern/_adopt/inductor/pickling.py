"""Keeps the order of a program's imports out of torch's pickles.

`torch.contiguous_format` and its kin have no module. pickle names the first one that has imported
torch, which may be the program's own: `serve` under `uvicorn serve:app`, and another under
`python serve.py`. That would change every graph's key, and loading a graph would import `serve`.
"""

import io
import pickle
from typing import Any

from jitkern._adopt._shared.patching import Original


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name.startswith("torch."):
            module, _, name = name.partition(".")
        return super().find_class(module, name)


def loads(content: bytes) -> Any:
    return _Unpickler(io.BytesIO(content)).load()


def _key_by_name(original: Original, pickler: Any, *args: Any, **options: Any) -> None:
    import torch

    original(pickler, *args, **options)
    for kind in (torch.memory_format, torch.qscheme):
        pickler.dispatch_table[kind] = lambda value: (str, (str(value),))


WRAPPED: dict[str, Original] = {
    "torch._inductor.codecache:FxGraphCachePickler.__init__": _key_by_name
}
