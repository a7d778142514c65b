"""What `from package import name` gives when the package also has a module of that name."""

import ast
from contextlib import suppress


def rebinding(member: str, package: str, importer: str, submodule: str) -> str | None:
    """How the package's `__init__.py` binds `member` to something else than the submodule.

    Returns the one import that does it, "" if that takes the whole file, or `None` if it does not.
    The other arguments are the texts of the three files.
    """
    line, follows_an_import = None, False
    with suppress(SyntaxError, ValueError):  # host code need not suit this Python
        statements, inside = ast.parse(package).body, _bound(ast.parse(submodule))
        for number, statement in enumerate(statements):
            if not isinstance(statement, ast.ImportFrom):
                line = "" if member in _bound(statement) else line
                continue
            origin = "." * statement.level + (statement.module or "")
            for alias in statement.names:
                starred = alias.name == "*" and origin.endswith(f".{member}") and member in inside
                if starred or (alias.asname or alias.name) == member:
                    name = member if starred else alias.name
                    is_module = name == member and not statement.module
                    line = None if is_module else f"from {origin} import {name} as {member}\n"
                    follows_an_import = any(
                        isinstance(s, ast.ImportFrom) for s in statements[:number]
                    )
        # A file that an earlier line imports still gets the module, which shows in how it is used.
        if follows_an_import and _only_looks_inside(ast.parse(importer), member, inside):
            return None
    return line


def _bound(node: ast.AST) -> set[str]:
    """The names that a statement, or a module, binds at the top level."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    return {name for child in ast.iter_child_nodes(node) for name in _bound(child)}


def _only_looks_inside(tree: ast.Module, member: str, inside: set[str]) -> bool:
    nodes = list(ast.walk(tree))
    names = {n.asname or n.name for n in nodes if isinstance(n, ast.alias) and n.name == member}
    owners = [n.value for n in nodes if isinstance(n, ast.Attribute) and n.attr in inside]
    uses = [n for n in nodes if isinstance(n, ast.Name) and n.id in names]
    return bool(uses) and set(uses) <= set(owners)
