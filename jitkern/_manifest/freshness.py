"""Whether a function that a manifest holds is still as its library has it."""

import ast
import hashlib
import importlib.util
import inspect
import os
import re
import textwrap
import tokenize
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from jitkern._base.origins import module_file
from jitkern._compilers.builds import wheel_of
from jitkern._manifest.format import Source
from jitkern._sources.python_context import context_of

ORIGINAL = "_original_text"  # set in a source whose function had to be written otherwise
_VARIABLE = r"(?:getenv\(|environ\.get\(|environ\[)'(\w+)'"


def has_changed(source: Source, folders: Sequence[Path]) -> bool:
    """Whether the library has another text now. False where it is not installed."""
    if not (file := source.module and _file_of(source.module, folders)):
        return bool(source.module and _has_moved(source.module, folders))
    with suppress(SyntaxError, ValueError):  # the compiler reports a source that is no Python
        for node in ast.parse(source.text).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == ORIGINAL:
                return not still_holds(file, ast.literal_eval(node.value))
            if isinstance(node, ast.FunctionDef):
                lines = source.text.split("\n")[node.lineno - 1 :]
                # A comment may end the function, and the statements after it start at the margin.
                after = range((node.end_lineno or 0) - node.lineno + 1, len(lines))
                end = next((n for n in after if lines[n][:1] not in ("", " ", "\t", "#")), None)
                return not still_holds(file, "\n".join(lines[:end]))
    return False


def context_digest(file: Path, module: str, function: str) -> str:
    """Hashes of the code that the function depends on and of its whole file, and its wheel."""
    text = "\n".join(context_of(file, module, function))
    parts = text.encode(), file.read_bytes().replace(b"\r\n", b"\n")
    depth = 0 if module.endswith(".py") else module.count(".") + (file.name == "__init__.py")
    wheel = _wheel_of(file.absolute().parents[depth - 1]) if depth else ""
    return " ".join([*(hashlib.sha256(part).hexdigest()[:12] for part in parts), wheel]).strip()


def changed_context(source: Source, folders: Sequence[Path]) -> bool:
    """Whether the code that gives the function its globals or configurations is another now."""
    if source.module and source.context and (file := _file_of(source.module, folders)):
        now = context_digest(file, source.module, _function_of(source))
        return now.split()[0] != source.context.partition(" ")[0]
    return False


def context_text(source: Source, folders: Sequence[Path]) -> str:
    """That code as it is here. Empty where the library is not installed."""
    if source.module and (file := _file_of(source.module, folders)):
        return "\n".join(context_of(file, source.module, _function_of(source)))
    return ""


def doubts(source: Source, folders: Sequence[Path]) -> Iterator[str]:
    """What a check cannot see of a function's library."""
    function, module, unseen = _function_of(source), source.module, "so the check cannot see"
    if not function:  # an enum
        return
    if not module:
        yield f"{function} lies in no file that can be found again, {unseen} whether it has changed"
    elif not (file := _file_of(module, folders)):
        library = module if module.endswith(".py") else module.partition(".")[0]
        yield f"{library} is not installed here, {unseen} whether its kernels have changed"
    elif not source.context:
        yield f"{module} was recorded before 0.3.0, {unseen} its globals and configurations"
    else:
        if context_digest(file, module, function).split()[1:] != source.context.split()[1:]:
            yield f"{module} or its package is not the recorded one; a changed call would miss"
        if names := ", ".join(sorted(set(re.findall(_VARIABLE, context_text(source, folders))))):
            yield f"{module} reads {names} as it is imported, {unseen} what a worker's kernels are"


def _function_of(source: Source) -> str:
    return found[1] if (found := re.search(r"^def\s+(\w+)", source.text, re.MULTILINE)) else ""


@cache
def _wheel_of(package: Path) -> str:
    wheel = wheel_of(package) if package.parent.name.endswith("-packages") else None
    return wheel.stem if wheel else ""


def _has_moved(module: str, folders: Sequence[Path]) -> bool:
    """Whether a package that held the module is installed without it."""
    parts = [] if module.endswith(".py") else module.split(".")
    return any(module_file(".".join(parts[:count]), folders) for count in range(1, len(parts)))


def _file_of(module: str, folders: Sequence[Path]) -> Path | None:
    if module.endswith(".py"):  # a script
        return next((f / module for f in folders if os.path.isfile(f / module)), None)
    return module_file(module, folders)


def still_holds(file: Path, function: str) -> bool:
    """Whether `file` has exactly this function, however deep the whole of it is indented."""
    try:
        lines = importlib.util.decode_source(file.read_bytes()).split("\n")
    except (OSError, ValueError, SyntaxError):
        return False
    heading = function.strip().partition("\n")[0].strip()
    for number in (n for n, line in enumerate(lines) if line.strip() == heading):
        with suppress(tokenize.TokenError, SyntaxError):
            # Triton takes a function's text in the same way.
            block = inspect.getblock([f"{line}\n" for line in lines[number:]])
            text = textwrap.dedent("".join(block))
            if text.strip() == function.strip():
                return True
    return False
