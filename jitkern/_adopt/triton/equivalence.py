"""Whether a substitute computes what the exact binary would, where it types an integer otherwise.

Triton makes an integer that is 1 a constant. Until it is assigned, such a value follows Python's
rules: `(n - 2) // 2` is -1, and not C's 0, and `x * n` keeps a narrow `x` narrow. An integer that
is widened to 64 bits no longer wraps. So this walks the kernel with the call's own constants, and
stops where either could change a result. What it cannot tell counts as a change.
"""

import ast
import builtins
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import triton.language as tl
from triton.runtime.jit import ConstexprFunction, JITFunction

from jitkern._adopt.triton.values import (
    ON_INDICES,
    UNKNOWN,
    Differs,
    Scope,
    Value,
    apply_builtin,
    apply_operator,
    as_tensor,
    attribute,
    computed_from,
    either,
    fold,
    static,
)

_DEEPEST = 16


def difference(source: Any, ones: Collection[str], widened: Collection[str]) -> str | None:
    """An expression that may change if these places of an `ASTSource` are passed so."""

    def argument(kind: Any, path: tuple[int, ...]) -> Value:
        place = ".".join([source.fn.arg_names[path[0]], *map(str, path[1:])])
        if isinstance(kind, tuple):
            items = tuple(argument(item, (*path, i)) for i, item in enumerate(kind))
            return Value(items=items, fields=getattr(kind, "_fields", ()))
        if kind == "constexpr":
            return replace(static(source.constants.get(path, UNKNOWN)), is_folded=place in ones)
        is_pointer = kind.startswith(("*", "tensordesc"))
        is_wide = kind.partition("[")[0].endswith(("32", "64")) or kind in ("i1", "u1")
        return Value(is_pointer=is_pointer, is_narrow=not is_wide, is_widened=place in widened)

    if not (ones or widened):
        return None
    names = source.fn.arg_names
    try:
        _Walk(source.fn, 0).run(
            {n: argument(source.signature[n], (i,)) for i, n in enumerate(names)}
        )
    except Differs as expression:
        return f"`{expression!s:.80}`"
    return None


@lru_cache(maxsize=256)
def _parsed(text: str) -> Any:
    return ast.parse(text).body[0]


class _Walk:
    """One call of one function."""

    def __init__(self, function: Any, depth: int) -> None:
        self._definition, self._outer = _parsed(function.src), function.get_capture_scope()
        self._depth, self._results = depth, list[Value]()
        self._constants: set[str] = set()

    def run(self, scope: Scope) -> Value:
        self._block(self._definition.body, scope)
        return either(*self._results) if self._results else static(None)

    def _block(self, statements: Iterable[ast.stmt], scope: Scope) -> None:
        for statement in statements:
            self._statement(statement, scope)

    def _branches(self, blocks: Iterable[list[ast.stmt]], scope: Scope) -> None:
        scopes = []
        for block in blocks:
            scopes.append(dict(scope))
            self._block(block, scopes[-1])
        for name in {name for one in scopes for name in one}:
            scope[name] = either(*(one[name] for one in scopes if name in one))

    def _statement(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.AnnAssign(ast.Name(name), annotation, value):
                if "constexpr" in ast.unparse(annotation):
                    self._constants.add(name)
                if value:
                    self._assign(node.target, self._value(value, scope), scope)
            case ast.Assign([target], value):
                self._assign(target, self._value(value, scope), scope)
            case ast.AugAssign(target, op, value):
                self._assign(target, self._value(ast.BinOp(target, op, value), scope), scope)
            case ast.Return(value) if value:
                self._results.append(self._value(value, scope))
            case ast.If(test, body, orelse):
                if (known := self._value(test, scope, is_test=True).known) is UNKNOWN:
                    self._branches([body, orelse], scope)
                else:
                    self._block(body if known else orelse, scope)
            case ast.For(target, ast.Call(function, arguments) as loop, body):
                bounds = [self._value(one, scope) for one in arguments]
                step = bounds[2] if len(bounds) > 2 else Value()
                if step.is_folded and (step.known is UNKNOWN or step.known <= 0):
                    raise Differs(ast.unparse(loop))  # only a constant step may be negative
                is_static = ast.unparse(function).endswith("static_range")
                self._assign(target, computed_from(*bounds), scope)
                if is_static and isinstance(target, ast.Name):
                    scope[target.id] = Value(is_static=True)
                self._loop(body, scope)
            case ast.While(test, body):
                self._loop([ast.If(test, [], []), *body], scope)
            case _:
                for child in ast.iter_child_nodes(node):
                    if isinstance(child, ast.stmt):
                        self._statement(child, scope)
                    else:
                        self._value(child, scope)

    def _loop(self, body: list[ast.stmt], scope: Scope) -> None:
        def flags() -> object:
            return [(v.is_narrow, v.is_widened, v.may_wrap) for v in scope.values()]

        before = None
        while before != (before := flags()):
            self._branches([body, []], scope)

    def _assign(self, target: ast.expr, value: Value, scope: Scope) -> None:
        if isinstance(target, ast.Name):
            scope[target.id] = value if target.id in self._constants else as_tensor(value)
        elif isinstance(target, ast.Tuple):
            fits = value.items is not None and len(value.items) == len(target.elts)
            for index, item in enumerate(target.elts):
                self._assign(
                    item,
                    value.items[index] if fits and value.items else computed_from(value),
                    scope,
                )

    def _value(self, node: ast.AST, scope: Scope, is_test: bool = False) -> Value:
        match node:
            case ast.Constant(value):
                return static(value)
            case ast.Name(name):
                return scope.get(name) or static(
                    self._outer.get(name, vars(builtins).get(name, UNKNOWN))
                )
            case ast.Tuple(items) | ast.List(items):
                if not any(isinstance(item, ast.Starred) for item in items):
                    return Value(items=tuple(self._value(item, scope) for item in items))
            case ast.Attribute(owner, name):
                return attribute(node, self._value(owner, scope), name)
            case ast.Subscript(owner, index):
                whole, known = self._value(owner, scope), self._value(index, scope).known
                if whole.items and isinstance(known, int) and abs(known) < len(whole.items):
                    return whole.items[known]
                return either(Value(), whole)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return apply_operator(node, op, self._value(left, scope), self._value(right, scope))
            case ast.UnaryOp(op, operand):
                return apply_operator(
                    node, op, self._value(operand, scope, isinstance(op, ast.Not))
                )
            case ast.BoolOp():
                return self._logical(node, scope, is_test)
            case ast.IfExp(test, body, orelse):
                choice = self._value(test, scope, is_test=True)
                taken = (
                    [body, orelse]
                    if choice.known is UNKNOWN
                    else [body if choice.known else orelse]
                )
                result = either(*(self._value(one, scope) for one in taken))
                if choice.is_folded and (result.items or result.is_narrow):
                    raise Differs(ast.unparse(node))
                if not choice.is_static:
                    return as_tensor(result)
                return replace(
                    result, is_folded=result.is_folded or (choice.is_folded and result.is_static)
                )
            case ast.Call():
                return self._call(node, scope)
            case ast.ListComp(item, [ast.comprehension(target, over, [])]):
                inner, values = dict(scope), self._value(over, scope)
                for name in (n.id for n in ast.walk(target) if isinstance(n, ast.Name)):
                    inner[name] = either(Value(), values)
                return either(Value(), self._value(item, inner))
        return either(Value(), *(self._value(n, scope) for n in ast.iter_child_nodes(node)))

    def _logical(self, node: ast.BoolOp, scope: Scope, is_test: bool) -> Value:
        values: list[Value] = []
        for operand in node.values:
            values.append(value := self._value(operand, scope, is_test))
            if value.known is not UNKNOWN and bool(value.known) == isinstance(node.op, ast.Or):
                break
        is_folded = any(value.is_folded for value in values)
        # Python gives one of the operands, and a GPU gives a bool.
        are_bools = (
            isinstance(value.known, bool) or isinstance(operand, ast.Compare | ast.BoolOp)
            for operand, value in zip(node.values, values, strict=False)
        )
        if is_folded and not (is_test or all(are_bools)):
            raise Differs(ast.unparse(node))
        if all(value.known is not UNKNOWN for value in values):
            return replace(values[-1], is_folded=is_folded)
        is_static = all(value.is_static for value in values) or values[-1].known is not UNKNOWN
        return Value(is_static=is_static, is_folded=is_folded and is_static)

    def _call(self, node: ast.Call, scope: Scope) -> Value:
        args = [self._value(one, scope) for one in node.args]
        named = {one.arg or "": self._value(one.value, scope) for one in node.keywords}
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if not isinstance(node.func, ast.Attribute):
            function = self._value(node.func, scope).known
        elif (owner := self._value(node.func.value, scope)).known is UNKNOWN or owner.is_folded:
            function, args = None, [owner, *args]
        else:
            function = getattr(owner.known, name, None)
        given = [leaf for value in (*args, *named.values()) for leaf in value.leaves()]
        is_folded = any(value.is_folded for value in given)
        if isinstance(function, JITFunction):
            is_tritons = function.__module__.startswith("triton.")
            if is_folded or not is_tritons:
                return self._enter(node, function, args, named)
        if function is tl.constexpr and len(args) == 1:
            return args[0]
        if function in (min, max) and all(value.is_static for value in given):
            return reduce(lambda a, b: fold(node, function, a, b), args)
        is_python = getattr(function, "__module__", "") in ("builtins", "math")
        if isinstance(function, ConstexprFunction | type) or (is_python and name not in ON_INDICES):
            if is_folded or any(value.is_widened for value in given):
                raise Differs(ast.unparse(node))
            if all(value.known is not UNKNOWN for value in (*args, *named.values())):
                with suppress(Exception):
                    values = {key: value.known for key, value in named.items()}
                    return static(function(*(value.known for value in args), **values))
            if function is tl.pointer_type:
                return replace(computed_from(*given), is_pointer=True)
            return Value(is_static=True, is_narrow=function not in (int, float, len))
        return apply_builtin(node, getattr(function, "__name__", name), args, named)

    def _enter(self, node: ast.Call, function: Any, args: list[Value], named: Scope) -> Value:
        if self._depth < _DEEPEST and not any(isinstance(n, ast.Starred) for n in node.args):
            with suppress(TypeError):
                call = function.signature.bind(*args, **named)
                call.apply_defaults()
                given = call.arguments.items()
                scope = {n: x if isinstance(x, Value) else static(x) for n, x in given}
                if not any(
                    isinstance(x, tuple) and x and isinstance(x[0], Value) for _, x in given
                ):
                    return _Walk(function, self._depth + 1).run(scope)
        leaves = [leaf for value in (*args, *named.values()) for leaf in value.leaves()]
        if any(leaf.is_folded or leaf.is_widened for leaf in leaves):
            raise Differs(ast.unparse(node))
        return Value(is_static=True, is_narrow=True)
