"""What is known of a kernel's values, and whether an operation depends on an integer's type.

Each rule gives its result, or raises `Differs`. `equivalence` walks a kernel and applies them.
"""

import ast
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import triton.language as tl

UNKNOWN: Any = object()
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
ON_INDICES = {
    *("minimum", "maximum", "min", "max", "where", "range", "cdiv", "assume", "device_assert"),
    *("multiple_of", "max_contiguous", "max_constancy", "broadcast_to", "expand_dims", "reshape"),
}


class Differs(Exception):
    """The message is the expression."""


@dataclass(frozen=True)
class Value:
    known: Any = UNKNOWN
    is_static: bool = False  # it may be a compile-time value in the exact binary
    is_folded: bool = False  # and yet a run-time one in the substitute
    is_pointer: bool = False
    is_narrow: bool = False  # it, or what it points to, may have under 32 bits
    is_widened: bool = False
    may_wrap: bool = False  # it is a sum or a product of a widened integer
    items: "tuple[Value, ...] | None" = None
    fields: tuple[str, ...] = ()

    def leaves(self) -> "list[Value]":
        return [self] if self.items is None else [x for one in self.items for x in one.leaves()]


Scope = dict[str, Value]


def static(value: Any) -> Value:
    value = value.value if isinstance(value, tl.constexpr) else value
    if isinstance(value, tuple | list):
        return Value(items=tuple(map(static, value)), fields=getattr(value, "_fields", ()))
    element = getattr(value, "element_ty", value) if isinstance(value, tl.dtype) else None
    is_narrow = 1 < getattr(element, "primitive_bitwidth", 32) < 32
    return Value(
        value, True, is_pointer=element is not value and bool(element), is_narrow=is_narrow
    )


def either(*values: Value) -> Value:
    """What may be any of them."""
    first = values[0]
    if all(value is first for value in values):
        return first
    if first.items is not None and all(len(v.items or ()) == len(first.items) for v in values):
        return replace(first, items=tuple(map(either, *(v.items or () for v in values))))
    leaves = [leaf for value in values for leaf in value.leaves()]
    flags = "is_static", "is_folded", "is_pointer", "is_narrow", "is_widened", "may_wrap"
    return Value(**{flag: any(getattr(leaf, flag) for leaf in leaves) for flag in flags})  # type: ignore[arg-type]


def as_tensor(value: Value) -> Value:
    """As an assignment leaves it. Only numbers become tensors."""
    if value.items is not None:
        return replace(value, items=tuple(map(as_tensor, value.items)))
    if value.known is not UNKNOWN and not isinstance(value.known, int | float):
        return value
    return replace(value, known=UNKNOWN, is_static=False, is_folded=False)


def computed_from(*values: Value) -> Value:
    """A tensor that is computed from these."""
    return as_tensor(either(Value(), *values))


def attribute(node: ast.AST, owner: Value, name: str) -> Value:
    if owner.items is not None and name in owner.fields:
        return owner.items[owner.fields.index(name)]
    if owner.is_folded or (owner.is_widened and name in ("dtype", "type")):
        raise Differs(ast.unparse(node))
    if isinstance(owner.known, ModuleType | type | tl.dtype):
        return static(getattr(owner.known, name, UNKNOWN))
    if name in ("shape", "numel", "primitive_bitwidth"):
        return Value(is_static=True)
    found = either(Value(is_static=True), owner)
    return replace(found, is_pointer=found.is_pointer and name != "element_ty")


def fold(node: ast.AST, operate: Callable[..., Any], *values: Value) -> Value:
    """An operation on compile-time values, whose result must be one that the GPU would get too."""
    known, is_folded = UNKNOWN, any(value.is_folded for value in values)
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
    return Value(known, is_static=True, is_folded=is_folded)


def apply_operator(node: ast.AST, op: ast.AST, *values: Value) -> Value:
    if isinstance(op, ast.Is | ast.IsNot) and not all(value.is_static for value in values):
        return Value(is_static=True)
    if any(value.items is not None for value in values):
        return either(Value(), *values)
    if all(value.is_static for value in values):
        if any(value.is_folded for value in values) and not _is_as_in_c(op, values):
            raise Differs(ast.unparse(node))
        may_be_tensors = (
            v.is_narrow or v.is_pointer or v.is_widened for v in values if v.known is UNKNOWN
        )
        if not any(may_be_tensors):
            return fold(node, _OPERATORS.get(type(op), lambda *_: UNKNOWN), *values)
    if pointers := [value for value in values if value.is_pointer]:
        return Value() if isinstance(op, ast.cmpop) else computed_from(*pointers)
    # A constant takes the type of the other operand, where a run-time integer would widen that.
    is_typed_alike = isinstance(op, ast.Div) or (
        isinstance(op, ast.cmpop) and all(v.known in (0, 1) for v in values if v.is_folded)
    )
    result = computed_from(*(v for v in values if v.known is UNKNOWN))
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
        return Value()
    if isinstance(op, ast.Div):
        return Value(is_narrow=result.is_narrow)
    return replace(
        result, may_wrap=result.may_wrap or (result.is_widened and isinstance(op, _ARITHMETIC))
    )


def _is_as_in_c(op: ast.AST, values: tuple[Value, ...]) -> bool:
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


def apply_builtin(node: ast.Call, name: str, args: list[Value], named: Scope) -> Value:
    """A function of Triton's, or a method of a tensor, which is then the first of `args`."""
    values = [*args, *named.values()]
    given = [leaf for value in values for leaf in value.leaves()]
    if name in _CASTS and (target := named.get("dtype") or (args[1:] and args[1])):
        is_index = isinstance(target.known, tl.dtype) and target.known.is_int()
        is_exact = is_index and target.known.primitive_bitwidth <= 32  # wrapping changes no low bit
        if (args[0].is_widened and "bitcast" in named) or (args[0].may_wrap and not is_index):
            raise Differs(ast.unparse(node))
        kept = Value() if is_exact or not args[0].may_wrap else computed_from(args[0])
        return replace(kept, is_pointer=target.is_pointer, is_narrow=target.is_narrow)
    if name in _ADDRESSING:
        return computed_from(*(value for value in given if value.is_pointer))
    if name.startswith(("load", "store", "atomic_", "gather", "scatter")) and values[0].is_pointer:
        if any(value.may_wrap for value in values[1:]):  # a descriptor's indices are a tuple
            raise Differs(ast.unparse(node))
        return Value(is_narrow=values[0].is_narrow)
    is_narrow = any(value.is_narrow and not value.is_static for value in given)
    is_number = (value.is_folded and not isinstance(value.known, bool) for value in given)
    is_widened = any(value.is_widened for value in given)
    if (is_narrow and any(is_number)) or (is_widened and name not in ON_INDICES):
        raise Differs(ast.unparse(node))
    if name == "arange":
        return Value()
    if name == "dot":
        return computed_from(*args[2:], *named.values())
    return computed_from(*given)
