"""Whether a substitute computes what the exact binary would, where it types an integer otherwise.

Triton makes an integer that is 1 a constant. Until it is assigned, such a value follows Python's
rules: `(n - 2) // 2` is -1, and not C's 0, and `x * n` keeps a narrow `x` narrow. An integer that
is widened to 64 bits no longer wraps. So this walks the kernel with the call's own constants, and
stops where either could change a result. What it cannot tell counts as a change.
"""

import ast
import builtins
import operator
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.runtime.jit import ConstexprFunction, JITFunction

_UNKNOWN: Any = object()
_DEEPEST = 16
_LARGEST_STRIDE = 1 << 24  # a larger constant factor is that of a hash, which is meant to wrap

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: operator.not_,
}
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult)
_BITWISE = (ast.BitAnd, ast.BitOr, ast.BitXor)
_CASTS = ("to", "cast")
_ADDRESSING = ("make_block_ptr", "advance", "make_tensor_descriptor")
_ON_INDICES = {
    *("minimum", "maximum", "min", "max", "where", "range", "cdiv", "assume", "device_assert"),
    *("multiple_of", "max_contiguous", "max_constancy", "broadcast_to", "expand_dims", "reshape"),
}


class Differs(Exception):
    """The message is the expression."""


@dataclass(frozen=True)
class _Value:
    known: Any = _UNKNOWN
    is_static: bool = False  # it may be a compile-time value in the exact binary
    is_folded: bool = False  # and yet a run-time one in the substitute
    is_pointer: bool = False
    is_narrow: bool = False  # it, or what it points to, may have under 32 bits
    is_widened: bool = False
    may_wrap: bool = False  # it is a sum or a product of a widened integer
    items: "tuple[_Value, ...] | None" = None
    fields: tuple[str, ...] = ()

    def leaves(self) -> "list[_Value]":
        return [self] if self.items is None else [x for one in self.items for x in one.leaves()]


_Scope = dict[str, _Value]


def difference(source: Any, ones: Collection[str], widened: Collection[str]) -> str | None:
    """An expression that may change if these places of an `ASTSource` are passed so."""

    def argument(kind: Any, path: tuple[int, ...]) -> _Value:
        place = ".".join([source.fn.arg_names[path[0]], *map(str, path[1:])])
        if isinstance(kind, tuple):
            items = tuple(argument(item, (*path, i)) for i, item in enumerate(kind))
            return _Value(items=items, fields=getattr(kind, "_fields", ()))
        if kind == "constexpr":
            return replace(_static(source.constants.get(path, _UNKNOWN)), is_folded=place in ones)
        is_pointer = kind.startswith(("*", "tensordesc"))
        is_wide = kind.partition("[")[0].endswith(("32", "64")) or kind in ("i1", "u1")
        return _Value(is_pointer=is_pointer, is_narrow=not is_wide, is_widened=place in widened)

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


def _static(value: Any) -> _Value:
    value = value.value if isinstance(value, tl.constexpr) else value
    if isinstance(value, tuple | list):
        return _Value(items=tuple(map(_static, value)), fields=getattr(value, "_fields", ()))
    element = getattr(value, "element_ty", value) if isinstance(value, tl.dtype) else None
    is_narrow = 1 < getattr(element, "primitive_bitwidth", 32) < 32
    return _Value(
        value, True, is_pointer=element is not value and bool(element), is_narrow=is_narrow
    )


def _either(*values: _Value) -> _Value:
    """What may be any of them."""
    first = values[0]
    if all(value is first for value in values):
        return first
    if first.items is not None and all(len(v.items or ()) == len(first.items) for v in values):
        return replace(first, items=tuple(map(_either, *(v.items or () for v in values))))
    leaves = [leaf for value in values for leaf in value.leaves()]
    flags = "is_static", "is_folded", "is_pointer", "is_narrow", "is_widened", "may_wrap"
    return _Value(**{flag: any(getattr(leaf, flag) for leaf in leaves) for flag in flags})  # type: ignore[arg-type]


def _as_tensor(value: _Value) -> _Value:
    """As an assignment leaves it. Only numbers become tensors."""
    if value.items is not None:
        return replace(value, items=tuple(map(_as_tensor, value.items)))
    if value.known is not _UNKNOWN and not isinstance(value.known, int | float):
        return value
    return replace(value, known=_UNKNOWN, is_static=False, is_folded=False)


def _from(*values: _Value) -> _Value:
    """A tensor that is computed from these."""
    return _as_tensor(_either(_Value(), *values))


@lru_cache(maxsize=256)
def _parsed(text: str) -> Any:
    return ast.parse(text).body[0]


class _Walk:
    """One call of one function."""

    def __init__(self, function: Any, depth: int) -> None:
        self._definition, self._outer = _parsed(function.src), function.get_capture_scope()
        self._depth, self._results = depth, list[_Value]()
        self._constants: set[str] = set()

    def run(self, scope: _Scope) -> _Value:
        self._block(self._definition.body, scope)
        return _either(*self._results) if self._results else _static(None)

    def _block(self, statements: Iterable[ast.stmt], scope: _Scope) -> None:
        for statement in statements:
            self._statement(statement, scope)

    def _branches(self, blocks: Iterable[list[ast.stmt]], scope: _Scope) -> None:
        scopes = []
        for block in blocks:
            scopes.append(dict(scope))
            self._block(block, scopes[-1])
        for name in {name for one in scopes for name in one}:
            scope[name] = _either(*(one[name] for one in scopes if name in one))

    def _statement(self, node: ast.stmt, scope: _Scope) -> None:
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
                if (known := self._value(test, scope, is_test=True).known) is _UNKNOWN:
                    self._branches([body, orelse], scope)
                else:
                    self._block(body if known else orelse, scope)
            case ast.For(target, ast.Call(function, arguments) as loop, body):
                bounds = [self._value(one, scope) for one in arguments]
                step = bounds[2] if len(bounds) > 2 else _Value()
                if step.is_folded and (step.known is _UNKNOWN or step.known <= 0):
                    raise Differs(ast.unparse(loop))  # only a constant step may be negative
                is_static = ast.unparse(function).endswith("static_range")
                self._assign(target, _from(*bounds), scope)
                if is_static and isinstance(target, ast.Name):
                    scope[target.id] = _Value(is_static=True)
                self._loop(body, scope)
            case ast.While(test, body):
                self._loop([ast.If(test, [], []), *body], scope)
            case _:
                for child in ast.iter_child_nodes(node):
                    if isinstance(child, ast.stmt):
                        self._statement(child, scope)
                    else:
                        self._value(child, scope)

    def _loop(self, body: list[ast.stmt], scope: _Scope) -> None:
        def flags() -> object:
            return [(v.is_narrow, v.is_widened, v.may_wrap) for v in scope.values()]

        before = None
        while before != (before := flags()):
            self._branches([body, []], scope)

    def _assign(self, target: ast.expr, value: _Value, scope: _Scope) -> None:
        if isinstance(target, ast.Name):
            scope[target.id] = value if target.id in self._constants else _as_tensor(value)
        elif isinstance(target, ast.Tuple):
            fits = value.items is not None and len(value.items) == len(target.elts)
            for index, item in enumerate(target.elts):
                self._assign(
                    item, value.items[index] if fits and value.items else _from(value), scope
                )

    def _value(self, node: ast.AST, scope: _Scope, is_test: bool = False) -> _Value:
        match node:
            case ast.Constant(value):
                return _static(value)
            case ast.Name(name):
                return scope.get(name) or _static(
                    self._outer.get(name, vars(builtins).get(name, _UNKNOWN))
                )
            case ast.Tuple(items) | ast.List(items):
                if not any(isinstance(item, ast.Starred) for item in items):
                    return _Value(items=tuple(self._value(item, scope) for item in items))
            case ast.Attribute(owner, name):
                return _attribute(node, self._value(owner, scope), name)
            case ast.Subscript(owner, index):
                whole, known = self._value(owner, scope), self._value(index, scope).known
                if whole.items and isinstance(known, int) and abs(known) < len(whole.items):
                    return whole.items[known]
                return _either(_Value(), whole)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _operate(node, op, self._value(left, scope), self._value(right, scope))
            case ast.UnaryOp(op, operand):
                return _operate(node, op, self._value(operand, scope, isinstance(op, ast.Not)))
            case ast.BoolOp():
                return self._logical(node, scope, is_test)
            case ast.IfExp(test, body, orelse):
                choice = self._value(test, scope, is_test=True)
                taken = (
                    [body, orelse]
                    if choice.known is _UNKNOWN
                    else [body if choice.known else orelse]
                )
                result = _either(*(self._value(one, scope) for one in taken))
                if choice.is_folded and (result.items or result.is_narrow):
                    raise Differs(ast.unparse(node))
                if not choice.is_static:
                    return _as_tensor(result)
                return replace(
                    result, is_folded=result.is_folded or (choice.is_folded and result.is_static)
                )
            case ast.Call():
                return self._call(node, scope)
            case ast.ListComp(item, [ast.comprehension(target, over, [])]):
                inner, values = dict(scope), self._value(over, scope)
                for name in (n.id for n in ast.walk(target) if isinstance(n, ast.Name)):
                    inner[name] = _either(_Value(), values)
                return _either(_Value(), self._value(item, inner))
        return _either(_Value(), *(self._value(n, scope) for n in ast.iter_child_nodes(node)))

    def _logical(self, node: ast.BoolOp, scope: _Scope, is_test: bool) -> _Value:
        values: list[_Value] = []
        for operand in node.values:
            values.append(value := self._value(operand, scope, is_test))
            if value.known is not _UNKNOWN and bool(value.known) == isinstance(node.op, ast.Or):
                break
        is_folded = any(value.is_folded for value in values)
        # Python gives one of the operands, and a GPU gives a bool.
        are_bools = (
            isinstance(value.known, bool) or isinstance(operand, ast.Compare | ast.BoolOp)
            for operand, value in zip(node.values, values, strict=False)
        )
        if is_folded and not (is_test or all(are_bools)):
            raise Differs(ast.unparse(node))
        if all(value.known is not _UNKNOWN for value in values):
            return replace(values[-1], is_folded=is_folded)
        is_static = all(value.is_static for value in values) or values[-1].known is not _UNKNOWN
        return _Value(is_static=is_static, is_folded=is_folded and is_static)

    def _call(self, node: ast.Call, scope: _Scope) -> _Value:
        args = [self._value(one, scope) for one in node.args]
        named = {one.arg or "": self._value(one.value, scope) for one in node.keywords}
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if not isinstance(node.func, ast.Attribute):
            function = self._value(node.func, scope).known
        elif (owner := self._value(node.func.value, scope)).known is _UNKNOWN or owner.is_folded:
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
            return reduce(lambda a, b: _fold(node, function, a, b), args)
        is_python = getattr(function, "__module__", "") in ("builtins", "math")
        if isinstance(function, ConstexprFunction | type) or (
            is_python and name not in _ON_INDICES
        ):
            if is_folded or any(value.is_widened for value in given):
                raise Differs(ast.unparse(node))
            if all(value.known is not _UNKNOWN for value in (*args, *named.values())):
                with suppress(Exception):
                    values = {key: value.known for key, value in named.items()}
                    return _static(function(*(value.known for value in args), **values))
            if function is tl.pointer_type:
                return replace(_from(*given), is_pointer=True)
            return _Value(is_static=True, is_narrow=function not in (int, float, len))
        return _builtin(node, getattr(function, "__name__", name), args, named)

    def _enter(self, node: ast.Call, function: Any, args: list[_Value], named: _Scope) -> _Value:
        if self._depth < _DEEPEST and not any(isinstance(n, ast.Starred) for n in node.args):
            with suppress(TypeError):
                call = function.signature.bind(*args, **named)
                call.apply_defaults()
                given = call.arguments.items()
                scope = {n: x if isinstance(x, _Value) else _static(x) for n, x in given}
                if not any(
                    isinstance(x, tuple) and x and isinstance(x[0], _Value) for _, x in given
                ):
                    return _Walk(function, self._depth + 1).run(scope)
        leaves = [leaf for value in (*args, *named.values()) for leaf in value.leaves()]
        if any(leaf.is_folded or leaf.is_widened for leaf in leaves):
            raise Differs(ast.unparse(node))
        return _Value(is_static=True, is_narrow=True)


def _attribute(node: ast.AST, owner: _Value, name: str) -> _Value:
    if owner.items is not None and name in owner.fields:
        return owner.items[owner.fields.index(name)]
    if owner.is_folded or (owner.is_widened and name in ("dtype", "type")):
        raise Differs(ast.unparse(node))
    if isinstance(owner.known, ModuleType | type | tl.dtype):
        return _static(getattr(owner.known, name, _UNKNOWN))
    if name in ("shape", "numel", "primitive_bitwidth"):
        return _Value(is_static=True)
    found = _either(_Value(is_static=True), owner)
    return replace(found, is_pointer=found.is_pointer and name != "element_ty")


def _fold(node: ast.AST, operate: Callable[..., Any], *values: _Value) -> _Value:
    """An operation on compile-time values, whose result must be one that the GPU would get too."""
    known, is_folded = _UNKNOWN, any(value.is_folded for value in values)
    if all(isinstance(value.known, int | float | str | tl.dtype | None) for value in values):
        with suppress(ArithmeticError, TypeError):
            known = operate(*(value.known for value in values))
    numbers = [known, *(value.known for value in values)]
    fits = (
        (abs(x) < 2**31 if isinstance(x, int) else abs(x) < 256 and (x * 256).is_integer())
        for x in numbers
        if isinstance(x, int | float)
    )
    if is_folded and not all(fits):
        raise Differs(ast.unparse(node))
    return _Value(known, is_static=True, is_folded=is_folded)


def _operate(node: ast.AST, op: ast.AST, *values: _Value) -> _Value:
    if isinstance(op, ast.Is | ast.IsNot) and not all(value.is_static for value in values):
        return _Value(is_static=True)
    if any(value.items is not None for value in values):
        return _either(_Value(), *values)
    if all(value.is_static for value in values):
        if any(value.is_folded for value in values) and not _is_as_in_c(op, values):
            raise Differs(ast.unparse(node))
        may_be_tensors = (
            v.is_narrow or v.is_pointer or v.is_widened for v in values if v.known is _UNKNOWN
        )
        if not any(may_be_tensors):
            return _fold(node, _OPERATORS.get(type(op), lambda *_: _UNKNOWN), *values)
    if pointers := [value for value in values if value.is_pointer]:
        return _Value() if isinstance(op, ast.cmpop) else _from(*pointers)
    # A constant takes the type of the other operand, where a run-time integer would widen that.
    is_typed_alike = isinstance(op, ast.Div) or (
        isinstance(op, ast.cmpop) and all(v.known in (0, 1) for v in values if v.is_folded)
    )
    result = _from(*(v for v in values if v.known is _UNKNOWN))
    if result.is_narrow and any(value.is_folded for value in values) and not is_typed_alike:
        raise Differs(ast.unparse(node))
    if result.is_widened:
        is_hash = any(isinstance(v.known, int) and abs(v.known) > _LARGEST_STRIDE for v in values)
        is_on_bits = isinstance(op, ast.LShift | ast.RShift | ast.BitXor | ast.Div)
        is_float = any(isinstance(value.known, float) for value in values)
        if (is_hash and isinstance(op, ast.Mult)) or isinstance(op, ast.LShift):
            raise Differs(ast.unparse(node))
        if result.may_wrap and (is_on_bits or is_float):
            raise Differs(ast.unparse(node))
    if isinstance(op, ast.cmpop | ast.Not):
        return _Value()
    if isinstance(op, ast.Div):
        return _Value(is_narrow=result.is_narrow)
    return replace(
        result, may_wrap=result.may_wrap or (result.is_widened and isinstance(op, _ARITHMETIC))
    )


def _is_as_in_c(op: ast.AST, values: tuple[_Value, ...]) -> bool:
    numbers = [value.known for value in values]
    if all(isinstance(number, bool) for number in numbers):
        return isinstance(op, (ast.cmpop, ast.Not, *_BITWISE))
    if isinstance(op, (ast.cmpop, ast.Not, ast.USub, ast.UAdd, *_ARITHMETIC, *_BITWISE)):
        return True
    if not all(isinstance(number, int | float) for number in numbers):
        return False
    if isinstance(op, ast.Div):  # a GPU's division is exact only by a power of two
        return bool(numbers[1] in [2**power for power in range(9)])
    if isinstance(op, ast.LShift | ast.RShift):
        return bool(0 <= numbers[1] < 32)
    return isinstance(op, ast.Invert) or (not isinstance(op, ast.Pow) and min(numbers) >= 0)


def _builtin(node: ast.Call, name: str, args: list[_Value], named: _Scope) -> _Value:
    """A function of Triton's, or a method of a tensor, which is then the first of `args`."""
    values = [*args, *named.values()]
    given = [leaf for value in values for leaf in value.leaves()]
    if name in _CASTS and (target := named.get("dtype") or (args[1:] and args[1])):
        is_index = isinstance(target.known, tl.dtype) and target.known.is_int()
        is_exact = is_index and target.known.primitive_bitwidth <= 32  # wrapping changes no low bit
        if (args[0].is_widened and "bitcast" in named) or (args[0].may_wrap and not is_index):
            raise Differs(ast.unparse(node))
        kept = _Value() if is_exact or not args[0].may_wrap else _from(args[0])
        return replace(kept, is_pointer=target.is_pointer, is_narrow=target.is_narrow)
    if name in _ADDRESSING:
        return _from(*(value for value in given if value.is_pointer))
    if name.startswith(("load", "store", "atomic_", "gather", "scatter")) and values[0].is_pointer:
        if any(value.may_wrap for value in values[1:]):  # a descriptor's indices are a tuple
            raise Differs(ast.unparse(node))
        return _Value(is_narrow=values[0].is_narrow)
    is_narrow = any(value.is_narrow and not value.is_static for value in given)
    is_number = (value.is_folded and not isinstance(value.known, bool) for value in given)
    is_widened = any(value.is_widened for value in given)
    if (is_narrow and any(is_number)) or (is_widened and name not in _ON_INDICES):
        raise Differs(ast.unparse(node))
    if name == "arange":
        return _Value()
    if name == "dot":
        return _from(*args[2:], *named.values())
    return _from(*given)
