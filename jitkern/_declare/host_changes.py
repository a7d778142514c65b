"""Refuses a Triton source whose module host code has changed, since the compiler imports it afresh.

The statements that give the kernel its values are run again, and the results are compared with the
module's. Those statements read nothing but variables, or the source would have been refused.
"""

import enum
import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from jitkern._base.errors import CompileError
from jitkern._base.locking import importing
from jitkern._base.memo import Memo
from jitkern._compilers.modules import importable, module_name
from jitkern._model.key import Snapshot
from jitkern._sources.files import read_file
from jitkern._sources.python_inputs import Slice
from jitkern._sources.python_members import Members

_PLAIN = (bool, int, float, complex, str, bytes, type(None), range, enum.Enum)
_DEEPEST = 6

_Fresh = tuple[Members, dict[str, ModuleType]] | None

_fresh: Memo[object, _Fresh] = Memo()
_texts: Memo[str, str | None] = Memo()


def refuse_changes(files: Snapshot, function: str, loaded: Sequence[tuple[str, Any]]) -> None:
    """`loaded` has each module of this process whose file has the name of one of `files`."""
    loaded = [(name, module) for name, module in loaded if _text_of(module) == files[name]]
    names = sorted({name for name, _ in loaded})
    place = function, *files.items(), *names
    if not (loaded and (fresh := _fresh.once(place, lambda: _run(files, function, names)))):
        return
    members, modules = fresh
    for name, module in loaded:
        for target, value in vars(modules[name]).items():
            is_read = members.is_used(target) and not target.startswith("__")
            if is_read and _differs(value, vars(module).get(target, value), members, _DEEPEST):
                raise CompileError(
                    f"{name}: the kernel depends on {target}, which is not in this process what "
                    f"the file makes it. The compiler would not see that change, so give the "
                    f"value in `constants`."
                )


def _text_of(module: Any) -> str | None:
    return _texts.once(module.__file__, lambda: read_file(Path(module.__file__)))


def _run(files: Snapshot, function: str, names: list[str]) -> _Fresh:
    part = Slice(files, {}, function)
    if part.members.is_used("random"):
        return None  # it would draw from this process's own generator
    with importing, importable(files, part.trees(steering=False)):
        try:
            return part.members, {n: importlib.import_module(module_name(n)) for n in names}
        except Exception:  # the compiler reports it, with its place
            return None


def _differs(fresh: Any, live: Any, members: Members, depth: int) -> bool:
    def any_of(pairs: Any) -> bool:
        return any(_differs(a, b, members, depth - 1) for a, b in pairs)

    if fresh is live or not depth:
        return False
    if type(fresh).__name__ != type(live).__name__:
        return True
    if isinstance(fresh, _PLAIN):
        return repr(fresh) != repr(live)
    if isinstance(fresh, ModuleType):
        return bool(fresh.__name__.rpartition(".")[2] != live.__name__.rpartition(".")[2])
    if isinstance(fresh, FunctionType):
        return _place(fresh) != _place(live)
    if isinstance(fresh, set | frozenset):
        return sorted(map(repr, fresh)) != sorted(map(repr, live))
    if isinstance(fresh, Mapping):
        taken = [key for key in (*fresh, *live) if isinstance(key, str) and members.takes(key)]
        keys = taken or [key for key in fresh if fresh[key] is not None and key in live]
        return any_of((fresh.get(key), live.get(key)) for key in keys)
    if isinstance(fresh, list | tuple):
        pairs = [(a, b) for a, b in zip(fresh, live, strict=False) if a is not None]
        return len(fresh) != len(live) or any_of(pairs)
    if type(fresh).__module__.startswith("triton."):
        if hasattr(fresh, "fn"):
            return _place(fresh.fn) != _place(live.fn) or _text(fresh) != _text(live)
        return any_of([(fresh.value, live.value)]) if hasattr(fresh, "value") else fresh != live
    if isinstance(fresh, staticmethod | classmethod):
        return any_of([(fresh.__func__, live.__func__)])
    ours, theirs = (getattr(one, "__dict__", {}) for one in (fresh, live))
    used = [name for name in {*ours, *theirs} if members.is_used(name) and name[:2] != "__"]
    return any_of(
        (ours.get(n, getattr(type(fresh), n, None)), theirs[n]) for n in used if n in theirs
    )


def _place(function: Any) -> tuple[str, str]:
    """By its code, which `functools.wraps` does not copy."""
    return os.path.basename(function.__code__.co_filename), function.__code__.co_qualname


def _text(function: Any) -> str | None:
    return getattr(function, "src", None)
