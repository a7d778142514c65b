"""What an adopted kernel's Python takes from outside its files while it is compiled.

A `constexpr_function` is plain Python, so it is held to the rules of a declared source. This reads
only the files, and so serves a check too.
"""

import re
import sys
from collections.abc import Mapping
from functools import lru_cache

from jitkern._base.errors import CompileError
from jitkern._base.locking import importing

_PURE = {"__future__", "collections", "enum", "math", "types", "typing"}
_BINDING = re.compile(r"^([\w.]+) = (?:_named\('([\w.]+)(?::([\w.]+))?'\)|('.*'))$", re.MULTILINE)
_WAYS_OUT = ("import ", "open(", "input(", "exec(", "eval(", "__import__", "__file__", "knobs")


def variables_of(files: Mapping[str, str]) -> list[str]:
    """The environment variables that they read. Any other input is a `CompileError`."""
    return sorted({name for file in files.items() for name in _variables(*file)})


@lru_cache(maxsize=4096)
def _variables(name: str, text: str) -> list[str]:
    head, _, function = text.partition("\n\ndef ")
    bindings = _BINDING.findall(head)
    libraries = {module.partition(".")[0] for _, module, _, _ in bindings}
    is_pure = libraries & sys.stdlib_module_names <= _PURE and "triton.knobs" not in head
    if not function or (is_pure and not any(word in function for word in _WAYS_OUT)):
        return []
    with importing:
        from jitkern._sources.python_inputs import variables_in_function

    lines = []
    for target, module, member, string in bindings:
        if "." in target and module.partition(".")[0] in sys.stdlib_module_names - _PURE:
            raise CompileError(f"{name} depends on `{target}`, which the cache cannot track")
        if string:
            lines.append(f"{target} = {string}")
        elif "." not in target:
            source = f"from {module} import {member.partition('.')[0]}" if member else None
            lines.append(f"{source or f'import {module}'} as {target}")
    return variables_in_function(name, "\n".join([*lines, f"def {function}"]))
