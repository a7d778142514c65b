"""The code from which a library's function takes its globals and its configurations.

A check cannot import the library, which may need a GPU. So this reads it: the function with its
decorators, and each statement that binds or changes a name that those use, through the imports of
the same package, nearest first. Comments, layout and its other functions are left out.
"""

import ast
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from jitkern._base.origins import holds_wheels

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_WRAPPERS = ("autotune", "heuristics")
_ANY = "*"
# A kernel that asks its engine for the platform would otherwise lead through all of the engine.
_MOST_FILES = 8


def context_of(file: Path, module: str, function: str) -> list[str]:
    """The statements, as text. `module` is the file's name for an import, or a script's path."""
    depth = 0 if module.endswith(".py") else module.count(".") + (file.name == "__init__.py")
    root = file.absolute().parents[depth]
    # Beside an installed package lie other libraries, and beside a script its own modules.
    reader = _Reader(root, module.partition(".")[0] if holds_wheels(str(root)) else None)
    for statement in _tree(file.absolute()).body:
        for node in _about(statement, function):
            reader.take(file.absolute(), node)
    files: set[Path] = set()
    for found, chain in reader.imported:  # which grows meanwhile
        if found in files or len(files) < _MOST_FILES:
            files.add(found)
            reader.follow(found, chain)
    return list(reader.texts.values())


class _Reader:
    def __init__(self, root: Path, package: str | None) -> None:
        self._root, self._package = root, package
        self._followed: set[tuple[Path, tuple[str, ...]]] = set()
        self.texts: dict[object, str] = {}
        self.imported: list[tuple[Path, tuple[str, ...]]] = []

    def take(self, file: Path, node: ast.AST) -> None:
        if node not in self.texts:
            self.texts[node] = _text(node)
            for chain in _chains_read(node):
                self.follow(file, chain)

    def follow(self, file: Path, chain: tuple[str, ...]) -> None:
        if not chain or (file, chain) in self._followed or len(chain) > 16:
            return
        self._followed.add((file, chain))
        changers = _changers(_tree(file))
        for statement in (*changers.get(chain[0], ()), *changers.get(_ANY, ())):
            if chain[0] in _from_triton(statement):
                continue  # whatever stands in for it where there is no Triton
            if not isinstance(statement, _IMPORTS):
                self.take(file, statement)
            for node in _outside_functions(statement):
                for alias in node.names if isinstance(node, _IMPORTS) else ():
                    if _bound_by(alias) in (chain[0], _ANY):
                        self._import(file, node, alias, chain)

    def _import(self, file: Path, node: ast.AST, alias: ast.alias, chain: tuple[str, ...]) -> None:
        level, origin = getattr(node, "level", 0), getattr(node, "module", None)
        parts = origin.split(".") if origin else []
        if alias.name != _ANY:
            self.texts[alias] = f"{'.' * level}{origin or ''} {alias.name} {alias.asname}"
            is_whole = alias.asname or isinstance(node, ast.ImportFrom)
            chain = (*alias.name.split("."), *chain[1:]) if is_whole else chain
        # Not from a package above the module: each `import *` in it would lengthen the chain.
        first, parts = max(len(parts), not level), [*parts, *chain]
        if level or self._package in (None, parts[0]):
            folder = file.parents[level - 1] if 0 < level <= len(file.parents) else self._root
            for count in range(first, len(parts) + 1):
                place = folder.joinpath(*parts[:count])
                for found in (place / "__init__.py", Path(f"{place}.py")):
                    if os.path.isfile(found) and parts[0] != "triton":
                        self.imported.append((found, tuple(parts[count:])))


def _tree(file: Path) -> ast.Module:
    with suppress(OSError, SyntaxError, ValueError):
        status = file.stat()
        return _parsed(file, status.st_mtime_ns, status.st_size)
    return ast.Module([], [])


@lru_cache(maxsize=256)
def _parsed(file: Path, *state: int) -> ast.Module:
    return ast.parse(file.read_bytes())


@lru_cache(maxsize=4096)
def _text(node: ast.AST) -> str:
    return ast.unparse(node)


def _about(node: ast.AST, function: str) -> Iterator[ast.AST]:
    """The outermost function or simple statement that defines it, or wraps it in a tuner."""
    if isinstance(node, ast.FunctionDef) or not hasattr(node, "body"):
        inner = list(ast.walk(node))
        names = {getattr(one, "id", None) or getattr(one, "attr", "") for one in inner}
        is_wrapped = function in names and not names.isdisjoint(_WRAPPERS)
        is_wrapped &= not getattr(node, "decorator_list", None)  # that is another kernel
        if is_wrapped or any(isinstance(n, ast.FunctionDef) and n.name == function for n in inner):
            yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from _about(child, function)


def _outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, (*_DEFINITIONS, ast.Lambda)):
        for child in ast.iter_child_nodes(node):
            yield from _outside_functions(child)


@lru_cache(maxsize=4096)
def _from_triton(statement: ast.stmt) -> set[str]:
    """The names that an `if` or a `try` imports from Triton."""
    nodes = () if isinstance(statement, _IMPORTS) else _outside_functions(statement)
    return {
        _bound_by(alias)
        for node in nodes
        if isinstance(node, _IMPORTS)
        for alias in node.names
        if (getattr(node, "module", None) or alias.name).partition(".")[0] == "triton"
    }


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


@lru_cache(maxsize=256)
def _changers(tree: ast.Module) -> dict[str, list[ast.stmt]]:
    """For each global name, the top-level statements that bind it or may change it in place."""
    found: dict[str, dict[ast.stmt, None]] = {}
    for statement in tree.body:
        for name in (name for node in _outside_functions(statement) for name in _changed(node)):
            found.setdefault(name, {})[statement] = None
    return {name: list(statements) for name, statements in found.items()}


def _changed(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.alias():
            yield _bound_by(node)
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            yield name
            yield from (g for n in ast.walk(node) if isinstance(n, ast.Global) for g in n.names)
        case ast.Expr(
            ast.Call(
                ast.Attribute(
                    ast.Name(name), "append" | "extend" | "update" | "insert" | "pop" | "remove"
                )
            )
        ):
            yield name
        case (
            ast.Name(ctx=ast.Store())
            | ast.Attribute(ctx=ast.Store())
            | ast.Subscript(ctx=ast.Store())
        ):
            yield from _chain(node)[:1]


def _chain(node: ast.AST) -> tuple[str, ...]:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, name) if start := _chain(owner):
            return (*start, name)
        case ast.Subscript(owner):
            return _chain(owner)
    return ()


@lru_cache(maxsize=4096)
def _chains_read(node: ast.AST) -> list[tuple[str, ...]]:
    """Its dotted names, less those that start at a function's own variable."""
    inner, local = list(ast.walk(node)), set()
    if isinstance(node, ast.FunctionDef):
        local = {n.arg for n in inner if isinstance(n, ast.arg)}
        local |= {n.id for n in inner if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        # Defaults and decorators are evaluated outside it.
        outer = (n for part in (node.args, *node.decorator_list) for n in ast.walk(part))
        local -= {n.id for n in outer if isinstance(n, ast.Name)}
    chains = (_chain(one) for one in inner if isinstance(one, ast.Name | ast.Attribute))
    return sorted({chain for chain in chains if chain and chain[0] not in local})
