"""Whether a function that a manifest holds is still as its library has it."""

import ast
import importlib.util
import inspect
import os
import textwrap
import tokenize
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jitkern._base.origins import module_file
from jitkern._manifest.format import Source

ORIGINAL = "_original_text"  # set in a source whose function had to be written otherwise


def has_changed(source: Source, folders: Sequence[Path]) -> bool:
    """Whether the library has another text now. False where it is not installed."""
    if not (file := source.module and _file_of(source.module, folders)):
        return False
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
