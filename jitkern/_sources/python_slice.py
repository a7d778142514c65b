"""Follows a global name back to the top-level statements that give it its value.

It errs towards too many: a statement counts whole, and a name that is taken from a project module
is looked for in all of them.
"""

import ast
import builtins
from collections.abc import Iterator
from typing import NamedTuple

from jitkern._sources.files import parse

_ANY_NAME = {"exec", "globals", "vars", "os.environ", "os.putenv", "triton"}  # written through
_ANYWHERE = ""  # in place of a file, for a name that is taken from some project module

Symbol = tuple[str, str]  # a file, and one of its global names
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class File:
    def __init__(self, name: str, text: str, modules: set[str], is_host: bool) -> None:
        self.name, self.is_host, self.modules = name, is_host, modules
        self.body = [part for node in parse(name, text).body for part in _as_imported(node)]
        self.project: dict[str, str] = {}  # names that it imports, and what they are at home
        self.library: dict[str, str] = {}
        for node in (node for statement in self.body for node in ast.walk(statement)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name, dotted in bindings(node):
                    (self.project if self.is_project(dotted) else self.library)[name] = dotted
        self.assigned = {
            node.id
            for statement in self.body
            for node in _walk(statement, functions=False)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        } | {node.name for node in self.body if isinstance(node, ast.FunctionDef)}

    def is_project(self, dotted: str) -> bool:
        top = dotted.partition(".")[0]
        return not top or (top != "triton" and top in self.modules)

    def is_module(self, names: list[str]) -> bool:
        """Whether a dotted name is that of a project module."""
        if not names or names[0] not in self.project:
            return False
        return [self.project[names[0]].rpartition(".")[2], *names[1:]][-1] in self.modules

    def qualified(self, node: ast.AST) -> str:
        """A dotted name as its library knows it, such as `os.environ.get`. Else empty."""
        root, *rest = chain(node) or [""]
        if root in self.library:
            return ".".join([self.library[root], *rest])
        is_builtin = root == "__file__" or hasattr(builtins, root)
        return root if is_builtin and root not in self.assigned else ""

    def symbols(self, names: list[str]) -> set[Symbol]:
        root, *attributes = names
        found = {(self.name, root)}
        if root in self.project:
            taken = [self.project[root].rpartition(".")[2], *attributes]
            found |= {(_ANYWHERE, name) for name in taken}
            if self.is_module(names):  # one that is passed around may give any name
                found.add((_ANYWHERE, "*"))
        elif "*" in self.project:
            found.add((_ANYWHERE, root))
        return found


class Statement(NamedTuple):
    file: File
    node: ast.stmt
    reads: set[Symbol]
    writes: set[Symbol]
    writes_when_called: set[Symbol]
    always_counts: bool  # it may bind any name, or steer the compiler


def _as_imported(node: ast.stmt) -> list[ast.stmt]:
    if isinstance(node, ast.If):
        test = ast.unparse(node.test)
        if test in ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING"):
            return node.orelse
    return [node]


def bindings(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            yield alias.asname or alias.name, f"{'.' * node.level}{node.module or ''}.{alias.name}"
        else:
            top = alias.name.partition(".")[0]
            yield (alias.asname, alias.name) if alias.asname else (top, top)


def chain(node: ast.AST) -> list[str]:
    """`a.b[0].c` as `["a", "b", "c"]`. Empty if it does not start at a name."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        attributes = [node.attr, *attributes] if isinstance(node, ast.Attribute) else attributes
        node = node.value
    return [node.id, *attributes] if isinstance(node, ast.Name) else []


def _walk(
    node: ast.AST, functions: bool = True, local: frozenset[str] = frozenset()
) -> Iterator[ast.AST]:
    """The nodes below `node`, without those that are, or start at, a local name."""
    if isinstance(node, Function) and not functions:
        return
    if isinstance(node, Function | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
        inner = list(ast.walk(node))
        names = {n.id for n in inner if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        names |= {n.arg for n in inner if isinstance(n, ast.arg)}
        names -= {name for n in inner if isinstance(n, ast.Global) for name in n.names}
        if isinstance(node, Function):  # defaults and decorators are evaluated outside it
            for outer in (node.args, *getattr(node, "decorator_list", ())):
                yield from _walk(outer, functions, local)
        local |= names
    if (chain(node) or [""])[0] not in local:
        yield node
    for child in ast.iter_child_nodes(node):
        yield from _walk(child, functions, local)


def outermost(statement: ast.AST) -> list[ast.AST]:
    """The nodes of a statement, with each dotted name whole."""
    nodes = list(_walk(statement))
    parts = {node.value for node in nodes if isinstance(node, ast.Attribute) and chain(node)}
    return [node for node in nodes if node not in parts]


def describe(file: File, statement: ast.stmt) -> Statement:
    nodes, now = outermost(statement), set(_walk(statement, functions=False))
    reads: set[Symbol] = set()
    writes: set[Symbol] = set()
    later: set[Symbol] = set()
    always_counts = False
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute) and (names := chain(node)):
            reads |= file.symbols(names)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            writes.add((file.name, node.name))
        elif isinstance(node, ast.Import | ast.ImportFrom) and node in now:
            writes |= {(file.name, name) for name, _ in bindings(node)}
        for target in _changed(file, node):
            library = file.qualified(target)
            if node in now and any(f"{library}.".startswith(f"{name}.") for name in _ANY_NAME):
                always_counts = True
            elif not library and (names := chain(target)):
                if file.project.get(names[0]) and not isinstance(node, ast.Name):
                    # What it changes is the last name, or the one whose method it calls.
                    changed = {(_ANYWHERE, [file.project[names[0]], *names[1:]][-1].split(".")[-1])}
                else:
                    changed = {(file.name, names[0])}
                (writes if node in now else later).update(changed)
    return Statement(file, statement, reads, writes, later, always_counts and not file.is_host)


def _changed(file: File, node: ast.AST) -> Iterator[ast.AST]:
    """What a node assigns to, or may change in place."""
    if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        yield node
    elif isinstance(node, ast.Call) and file.qualified(node.func) in ("exec", "globals", "vars"):
        yield node.func
    elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        library = file.qualified(call.func)
        if library == "setattr" and len(call.args) > 1 and isinstance(call.args[1], ast.Constant):
            yield ast.Attribute(call.args[0], str(call.args[1].value))
        elif library == "setattr" or not (library or file.is_host):
            yield from call.args
        # What a project module's function changes is known from its body.
        if isinstance(call.func, ast.Attribute) and not file.is_module(chain(call.func.value)):
            yield call.func if library else call.func.value


def _overlap(reads: set[Symbol], writes: set[Symbol]) -> bool:
    names = {name for _, name in reads}
    return any(
        (file, name) in reads
        or not {(_ANYWHERE, name), (_ANYWHERE, "*")}.isdisjoint(reads)
        or (file == _ANYWHERE and name in names)
        for file, name in writes
    )


def reach(statements: list[Statement], wanted: set[Symbol]) -> list[Statement]:
    """The statements on which the values of `wanted` depend."""
    changers = [s for s in statements if s.writes_when_called]
    for changer in changers:
        for caller in statements:
            if caller is not changer and _overlap(caller.reads, changer.writes):
                if not isinstance(caller.node, ast.FunctionDef):
                    caller.writes.update(changer.writes_when_called)
                elif not changer.writes_when_called <= caller.writes_when_called:
                    caller.writes_when_called.update(changer.writes_when_called)
                    changers.append(caller)
    reached: dict[int, Statement] = {}
    while True:
        count = len(reached)
        for number, statement in reversed(list(enumerate(statements))):
            file = statement.file
            writes = {w for w in statement.writes if not (file.is_host and w[0] == file.name)}
            if number not in reached and (statement.always_counts or _overlap(wanted, writes)):
                reached[number] = statement
                wanted |= statement.reads
        if len(reached) == count:
            return [reached[number] for number in sorted(reached)]
