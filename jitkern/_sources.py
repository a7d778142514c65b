"""A snapshot of a kernel's source and of every project file that it includes or imports.

The key hashes the snapshot and the compiler is given nothing else, so the two cannot disagree.
Files go by relative names, which stay the same when the project moves.
"""

import ast
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jitkern._errors import CompileError

MAX_FILE_BYTES = 16 << 20
MAX_FILES = 4096

_INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*)(?:"([^"\n]+)"|<([^>\n]+)>)', re.MULTILINE)
_COMPUTED_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include[ \t]+\w", re.MULTILINE)

Snapshot = dict[str, str]  # name to text; the kernel's own file comes first


def _add(files: Snapshot, name: str, path: Path) -> str:
    if len(files) >= MAX_FILES:
        raise CompileError(f"{path}: a kernel may use at most {MAX_FILES} files")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise CompileError(f"{path}: a kernel source may be at most {MAX_FILE_BYTES >> 20} MiB")
        files[name] = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise CompileError(f"cannot read kernel source {path}: {error}") from None
    return files[name]


def snapshot_cuda(source: Path, include_dirs: Sequence[Path]) -> Snapshot:
    """Each `#include` of a project file is rewritten to that file's name in the snapshot.

    NVRTC matches in-memory headers by spelling alone. Two folders may each hold a `util.cuh`, and
    a project's `info.h` must not stand in for NVIDIA's.
    """
    files: Snapshot = {}
    names: dict[Path, str] = {}
    pending: list[Path] = []

    def name_of(path: Path) -> str:
        if (real := path.resolve()) not in names:
            plain = re.sub(r"[^\w.-]", "_", path.name)
            taken = f"project/{plain}" in names.values()
            names[real] = f"project/{len(names)}/{plain}" if taken else f"project/{plain}"
            pending.append(path)
        return names[real]

    def relink(match: re.Match[str], including: Path) -> str:
        spelling = match[2] or match[3]
        folders = [including.parent, *include_dirs] if match[2] else include_dirs
        path = next((f / spelling for f in folders if os.path.isfile(f / spelling)), None)
        return f'{match[1]}"{name_of(path)}"' if path else match[0]

    name_of(source)
    for path in pending:
        name = name_of(path)
        text = _add(files, name, path)
        if computed := _COMPUTED_INCLUDE.search(text):
            line = text.count("\n", 0, computed.start()) + 1
            raise CompileError(f"{name}:{line}: the cache cannot track an #include of a macro")
        files[name] = _INCLUDE.sub(lambda match, path=path: relink(match, path), text)  # type: ignore[misc]
    return files


def snapshot_python(source: Path, include_dirs: Sequence[Path]) -> Snapshot:
    """Names are import paths, such as `helpers.py` or `package/kernels/scale.py`.

    A package's `__init__.py` is host code, so it is left out unless a name is imported from it.
    """
    top = source.parent
    while top.name and (top / "__init__.py").is_file():
        top = top.parent
    own_package = source.relative_to(top).parts[:1]
    files: Snapshot = {}
    pending = [(top, source)]
    for root, path in pending:
        name = path.relative_to(root).as_posix()
        if name in files:
            continue
        for level, module, member in _imports(name, _add(files, name, path)):
            package = name.split("/")[:-level] if level else []
            # `top` may be site-packages, where only the kernel's own package is the project's.
            nearest = top if tuple(module[:1]) == own_package else source.parent
            places = [root] if level else [nearest, *include_dirs]
            pending += _find_module(places, [*package, *module], member)
    return files


def _imports(name: str, text: str) -> Iterator[tuple[int, list[str], str | None]]:
    """Every import in a file, as its count of leading dots, its module and the name taken."""
    try:
        statements: list[ast.AST] = [ast.parse(text, name)]
    except (SyntaxError, ValueError) as error:
        line, cause = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        raise CompileError(f"{name}:{line}: {cause}") from None
    for node in statements:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split("."), None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            yield from ((node.level, module, alias.name) for alias in node.names)
        else:
            statements += (n for n in ast.iter_child_nodes(node) if not isinstance(n, ast.expr))


def _find_module(
    roots: Sequence[Path], module: list[str], member: str | None
) -> list[tuple[Path, Path]]:
    if module[:1] == ["triton"]:
        return []
    for root in roots:
        for parts in ([*module, member], module) if member else (module,):
            for tail in ("/__init__.py", ".py"):
                if parts and os.path.isfile(path := root / ("/".join(parts) + tail)):
                    return [(root, path)]
    return []
