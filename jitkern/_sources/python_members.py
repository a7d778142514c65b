"""Cuts from a kernel's statements the members that it never looks at.

`Settings.BLOCK` needs one line of that class, and not the one that reads a token. So each name gets
the *paths* that are taken of it, such as `.BLOCK` or `[tile`, where the empty path is the whole
value. Names are not told apart by scope or by file, which errs towards keeping too much.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from jitkern._sources.python_slice import chain

Path = tuple[str, ...]

_WHOLE: Path = ()
_NO_PART: Path = (".",)  # it must run, but nothing is taken of its value
_DEEPEST = 4
_RECORDS = ("dict", "SimpleNamespace", "Namespace")
_REFLECTIVE = {"eval", "exec", "globals", "locals", "vars"}
_MUTATORS = {
    "add",
    "append",
    "clear",
    "extend",
    "insert",
    "pop",
    "remove",
    "setattr",
    "setdefault",
    "update",
}
_REPORTS = {"print", "debug", "info", "warn", "warning", "error"}
_SAME_VALUE = ("constexpr", "MappingProxyType", "copy", "deepcopy")


class Members:
    """Which parts of `statements` give the value of `function`."""

    def __init__(self, statements: Sequence[ast.stmt], function: str, keep_all: bool) -> None:
        nodes = [node for statement in statements for node in ast.walk(statement)]
        self._defined = {n.name: n for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef)}
        self._is_reflective = keep_all or any(
            isinstance(n, ast.Name) and n.id in _REFLECTIVE for n in nodes
        )
        self._changers = {name for name, node in self._defined.items() if _has_effects(node)}
        classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
        self._members = {"", *(name for node in classes for name in _names_in(node))}
        self._paths: dict[str, set[Path]] = defaultdict(set, {function: {_WHOLE}})
        self._steps: set[str] = set()  # of every path
        self._live: set[ast.AST] = set()
        self._optional: set[ast.AST] = set()  # those that may be left out, unless they are live
        self._calls: dict[ast.AST, set[str]] = {}
        self._caught: set[str] = set()
        size = -1
        while size < (size := len(self._live) + sum(map(len, self._paths.values()))):
            self._block(statements, ())

    def is_used(self, name: str) -> bool:
        return self._is_reflective or bool(self._paths.get(name))

    def takes(self, key: object) -> bool:
        """Whether something is looked up under this very key."""
        return f"[{key}" in self._steps

    def is_dead(self, node: ast.AST) -> bool:
        return not self._is_reflective and node in self._optional and node not in self._live

    def without_dead(self, node: Any) -> Any:
        """A copy of a tree, with `pass` and `None` in the place of what is not needed."""
        if isinstance(node, list):
            return list(map(self.without_dead, node))
        if not isinstance(node, ast.AST):
            return node
        if not self.is_dead(node):
            fields = {name: self.without_dead(value) for name, value in ast.iter_fields(node)}
            return ast.copy_location(type(node)(**fields), node)
        return ast.copy_location(
            ast.Pass() if isinstance(node, ast.stmt) else ast.Constant(None), node
        )

    def _need(self, name: str, path: Path) -> None:
        self._paths[name].add(path[:_DEEPEST])
        self._steps.update(path)

    def _part(self, node: ast.expr, paths: Iterable[Path]) -> None:
        """An expression that is needed only if some path leads into it."""
        self._optional.add(node)
        has_effects = _has_effects(node) or not self._changers.isdisjoint(self._called(node))
        for path in [*paths, *[_NO_PART] * has_effects]:
            self._live.add(node)
            self._value(node, path)

    def _called(self, node: ast.AST) -> set[str]:
        """The project's functions and classes that running a node may call."""
        if node not in self._calls:
            found, nodes = self._calls.setdefault(node, set()), [node]
            for one in nodes:
                for call in (n for n in ast.walk(one) if isinstance(n, ast.Call)):
                    if (name := _last_name(call)) in self._defined and name not in found:
                        found.add(name)
                        nodes.append(self._defined[name])
        return self._calls[node]

    def _block(self, statements: Sequence[ast.stmt], results: Iterable[Path]) -> bool:
        """Visit statements whose function's result is needed by `results`. True if any counts."""
        for statement in statements:
            self._optional.add(statement)
            if self._statement(statement, results):
                self._live.add(statement)
        return any(s in self._live and not isinstance(s, ast.Raise) for s in statements)

    def _statement(self, node: ast.stmt, results: Iterable[Path]) -> bool:
        match node:
            case ast.Assign(targets, value):
                return sum(self._assignment(target, value) for target in targets) > 0
            case ast.AnnAssign(target, annotation, value):
                self._value(annotation, _WHOLE)
                if value:  # the statement stays, since it may be a field of a dataclass
                    self._assignment(target, value)
            case ast.Return(value) if value:
                self._part(value, results)
            case ast.If(test, body, orelse):
                # One that only raises, as when a token is absent, gives no value.
                if not self._block(body, results) | self._block(orelse, results):
                    return False
                self._value(test, _WHOLE)
            case ast.Try(body, handlers, orelse, final):
                blocks = body, orelse, final, *(handler.body for handler in handlers)
                if not sum(self._block(block, results) for block in blocks):
                    return False
                if not all(isinstance(one, ast.Import | ast.ImportFrom) for one in body):
                    self._whole(node)
            case ast.FunctionDef():
                return self._function(node, self._paths[node.name])
            case ast.ClassDef():
                return self._class(node)
            case ast.Assert() | ast.Expr(ast.Constant()) | ast.Pass():
                return False
            case ast.Expr(ast.Call() as call) if (
                _last_name(call) in _REPORTS - self._defined.keys()
            ):
                return False
            case ast.Raise():
                pass  # a compile that gets here fails in any case
            case ast.Import(names) | ast.ImportFrom(_, names):
                for alias in names:
                    for path in list(self._paths[alias.asname or alias.name]):
                        self._need(alias.name, path)
            case _:
                self._whole(node)
        return True

    def _whole(self, node: ast.AST) -> None:
        self._live.add(node)
        if isinstance(node, ast.Try | ast.With):  # whatever may raise inside has a say
            for name in self._called(node) - self._caught:
                self._caught.add(name)
                self._whole(self._defined[name])
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self._live.update(ast.walk(child))
                self._value(child, _WHOLE)
            else:
                self._whole(child)

    def _assignment(self, target: ast.expr, value: ast.expr) -> bool:
        match target, value:
            case ast.Name(name), _:
                self._part(value, self._paths[name])
            case ast.Tuple(targets), ast.Tuple(values) if len(targets) == len(values) and not any(
                isinstance(item, ast.Starred) for item in (*targets, *values)
            ):
                return sum(map(self._assignment, targets, values)) > 0
            case ((ast.Attribute(ast.Name(owner)) | ast.Subscript(ast.Name(owner))), _) if (
                step := _step(target)
            ) and owner not in ("os", "environ", "triton", "tl", "knobs"):
                is_taken = step in self._steps or self._paths[step[1:]]
                is_whole = any(not path or path[0][0] != step[0] for path in self._paths[owner])
                self._part(value, [_WHOLE] if is_taken or is_whole else [])
                if value in self._live:
                    self._need(owner, (step,))
            case _:
                self._value(target, _WHOLE)
                self._part(value, [_WHOLE])
        return value in self._live

    def _function(self, node: ast.FunctionDef, results: set[Path]) -> bool:
        if not results and not node.decorator_list:
            return False
        if any(
            word in ast.unparse(d) for d in node.decorator_list for word in ("jit", "constexpr")
        ):
            self._whole(node)
            return True
        for decorator in node.decorator_list:
            self._value(decorator, _WHOLE)
            if _last_name(decorator) in self._defined:  # it may call or register the function
                results = {_WHOLE}
        given = node.args.posonlyargs + node.args.args
        defaults = zip(reversed(given), reversed(node.args.defaults), strict=False)
        for arg, default in (
            *defaults,
            *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True),
        ):
            if default:
                self._part(default, self._paths[arg.arg])
        for annotation in (node.returns, *(arg.annotation for arg in given + node.args.kwonlyargs)):
            self._value(annotation or ast.Constant(None), _NO_PART)
        if results:
            self._block(node.body, list(results))
        return bool(results)

    def _class(self, node: ast.ClassDef) -> bool:
        methods = [one for one in node.body if isinstance(one, ast.FunctionDef)]
        selves = {arg.arg for method in methods for arg in method.args.args[:1]} & {"self", "cls"}
        if not (paths := self._paths[node.name]):
            return False
        paths = paths.union(*(self._paths[name] for name in selves))
        # What it inherits, such as `_asdict`, may read any member, and an enum counts them.
        is_whole = any(not p or p[0][0] != "." or p[0][1:] not in self._members for p in paths)
        is_whole |= any(_last_name(base).endswith(("Enum", "Flag")) for base in node.bases)
        is_whole |= bool(node.keywords) or any(
            _last_name(d) in self._defined for d in node.decorator_list
        )
        for outer in (*node.bases, *node.decorator_list, *(k.value for k in node.keywords)):
            for path in list(paths):
                self._value(outer, path)
        for name in _names_in(node) if is_whole else ():
            self._need(name, _WHOLE)
        for method in methods:
            if method.name.startswith("__"):
                self._need(method.name, _WHOLE)
        self._block(node.body, ())
        return True

    def _value(self, node: ast.expr, path: Path) -> None:
        match node:
            case ast.Name(name):
                self._need(name, path)
            case ast.Attribute(owner) | ast.Subscript(owner) if step := _step(node):
                self._value(owner, (step, *path))
                if isinstance(node, ast.Attribute):  # it may be a module's name, or a class's
                    self._need(node.attr, path)
            case ast.Dict(keys, values) if path and path[0][0] == "[":
                for key, value in zip(keys, values, strict=True):
                    if isinstance(key, ast.Constant):
                        self._part(value, [path[1:]] * (path[0] == f"[{key.value!s}"))
                    else:
                        self._value(key or ast.Constant(None), _WHOLE)
                        self._value(value, path[1:] if key else path)
            case ast.Call(ast.Attribute(owner, "get"), [ast.Constant(str(key)), *rest], []):
                self._value(owner, (f"[{key}", *path))
                self._need("get", path)
                for default in rest:
                    self._value(default, path)
            case ast.Call(function, [argument], []) if _last_name(function) in _SAME_VALUE:
                self._value(function, _WHOLE)
                self._value(argument, path)
            case ast.Call(function, arguments, keywords):
                self._call(function, arguments, keywords, path)
            case _:
                for part in _parts(node):
                    self._live.add(part)
                    self._value(part, _WHOLE)

    def _call(
        self, function: ast.expr, arguments: list[ast.expr], keywords: list[ast.keyword], path: Path
    ) -> None:
        name = _last_name(function)
        self._value(function, path)  # a function or a class stands for what it returns
        definition, given = self._defined.get(name), [(k.arg, k.value) for k in keywords]
        parameters = _parameters(definition)
        is_record = name in _RECORDS and path and path[0][0] == ".["[name == "dict"]
        if any(isinstance(argument, ast.Starred) for argument in arguments):
            parameters = []
        for place, argument in enumerate(arguments):
            given.append((parameters[place] if place < len(parameters) else None, argument))
        for parameter, argument in given:
            if parameter and is_record:
                self._part(argument, [path[1:]] * (path[0][1:] == parameter))
            elif parameter in parameters:
                self._part(argument, self._paths[parameter])
            else:
                self._part(argument, [_WHOLE])


def _has_effects(node: ast.AST) -> bool:
    """Whether it may change a value that it did not make."""
    nodes = list(ast.walk(node))
    own = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    for one in nodes:
        if isinstance(one, ast.Global | ast.Nonlocal | ast.NamedExpr):
            return True
        is_stored = isinstance(getattr(one, "ctx", None), ast.Store | ast.Del)
        if isinstance(one, ast.Call) and _last_name(one) in _MUTATORS:
            one, is_stored = one.func, True
        if is_stored and chain(one)[:1] not in [[name] for name in ("self", "os", *own)]:
            return True
    return False


def _names_in(node: ast.AST) -> set[str]:
    found = (getattr(n, field, None) for n in ast.walk(node) for field in ("id", "attr", "name"))
    return {name for name in found if name}


def _parameters(definition: ast.AST | None) -> list[str]:
    """Those that a call gives, in order. Empty if they cannot be told."""
    if isinstance(definition, ast.ClassDef):
        for one in definition.body:
            if isinstance(one, ast.FunctionDef) and one.name == "__init__":
                return _parameters(one)
        if all(_last_name(base) == "NamedTuple" for base in definition.bases):
            fields = (one.target for one in definition.body if isinstance(one, ast.AnnAssign))
            return [field.id for field in fields if isinstance(field, ast.Name)]
    if isinstance(definition, ast.FunctionDef):
        names = [arg.arg for arg in definition.args.posonlyargs + definition.args.args]
        return names[1:] if names[:1] in (["self"], ["cls"]) else names
    return []


def _parts(node: ast.AST) -> list[ast.expr]:
    """The outermost expressions inside a node."""
    return [
        part
        for child in ast.iter_child_nodes(node)
        for part in ([child] if isinstance(child, ast.expr) else _parts(child))
    ]


def _step(node: ast.expr) -> str | None:
    match node:
        case ast.Attribute(_, name):
            return f".{name}"
        case ast.Subscript(_, ast.Constant(str(key))):
            return f"[{key}"
    return None


def _last_name(node: ast.expr) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))
