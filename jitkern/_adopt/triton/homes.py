"""The module that an adopted function lives in, as other machines will know it."""

import os
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

from jitkern._base.origins import module_file
from jitkern._base.settings import current_settings
from jitkern._manifest.freshness import context_digest, still_holds

_HASH = r"(?=[a-f]*\d)[0-9a-f]{7}"


@cache
def is_lasting(module: str) -> bool:
    """False for a name that a plug-in loader made up, which may hold a path or a hash."""
    if module == "__main__":
        return True
    if re.search(_HASH, module) or not all(part.isidentifier() for part in module.split(".")):
        return False
    top = module.partition(".")[0]
    return any(f.find_spec(top, None) for f in sys.meta_path if hasattr(f, "find_spec"))


def origin_of(owner: Any) -> tuple[str | None, str | None]:
    """The module whose file holds a function's very text, and a digest of the code around it.

    A script is named from the manifest.
    """
    module, file = str(owner.__module__), None
    if not hasattr(owner, "src"):
        return None, None
    if module in ("__main__", "__mp_main__"):
        script = Path(owner.fn.__code__.co_filename).resolve()
        if script.suffix == ".py" and (manifest := current_settings().record):
            module, file = os.path.relpath(script, manifest.parent.resolve()), script
    elif is_lasting(module):
        file = module_file(module)
    return _examined(file, module, owner.src) if file else (None, None)


@cache  # a process has the function as it was imported, and records it with each of its rows
def _examined(file: Path, module: str, text: str) -> tuple[str | None, str | None]:
    if not still_holds(file, text):
        return None, None
    return module, context_digest(file, module, text.partition("(")[0].split()[-1])
