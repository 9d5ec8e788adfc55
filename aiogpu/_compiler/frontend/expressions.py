"""Turns Python expressions into a program's."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import operator
from collections.abc import Callable, Hashable
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from aiogpu._compiler import ir
from aiogpu._compiler.frontend import functions, prelude
from aiogpu._compiler.frontend.builder import integer
from aiogpu._compiler.frontend.functions import number
from aiogpu._compiler.frontend.numbers import binary, cast, common, literal, negation, part
from aiogpu._compiler.frontend.source import Refusal
from aiogpu._compiler.ir import BOOL, INT, NUMBERS, Array, Const, Expr

if TYPE_CHECKING:
    from aiogpu._compiler.frontend.lowering import Lowering

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.LShift: "left_shift",
    ast.RShift: "right_shift",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}


def evaluate(kernel: Lowering, node: ast.expr) -> Any:
    kernel.locate(node)
    match node:
        case ast.Constant():
            return capture(kernel, node.value)
        case ast.Name():
            return _name(kernel, node.id)
        case ast.Tuple():
            return _items(kernel, node.elts)
        case ast.Attribute():
            return _attribute(kernel, evaluate(kernel, node.value), node.attr)
        case ast.Subscript():
            return _subscript(kernel, evaluate(kernel, node.value), node.slice)
        case ast.UnaryOp():
            return _unary(node.op, number(evaluate(kernel, node.operand)))
        case ast.BinOp():
            left = evaluate(kernel, node.left)
            return arithmetic(kernel, node, left, evaluate(kernel, node.right))
        case ast.Compare():
            return _compare(kernel, node, evaluate(kernel, node.left), 0)
        case ast.BoolOp():
            return _logic(kernel, node, node.values)
        case ast.IfExp():
            branches = (functools.partial(evaluate, kernel, n) for n in (node.body, node.orelse))
            return _choose(kernel, node, kernel.test(node.test), *branches)
        case ast.Call():
            return _call(kernel, node)
        case ast.Slice():
            raise Refusal("a kernel cannot slice: index one element, or pass a view as an argument")
    raise Refusal(f"`{ast.unparse(node)}` cannot be used in a kernel")


def capture(kernel: Lowering, value: Any) -> Any:
    """A Python object from outside the kernel."""
    if isinstance(value, NUMBERS):
        return literal(value, kernel.floats)
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return tuple(capture(kernel, item) for item in value)
    if isinstance(value, list | dict | set) or hasattr(type(value), "__dlpack__"):
        raise Refusal("a kernel cannot capture an array or a list: pass an array, or use a tuple")
    return value


def arithmetic(kernel: Lowering, node: ast.BinOp | ast.AugAssign, a: Any, b: Any) -> Any:
    kernel.locate(node)
    match node.op:
        case ast.Add() if type(a) is tuple and type(b) is tuple:
            return a + b
        case ast.Div():
            return functions.divide(kernel, number(a), number(b))
        case ast.Pow():
            return functions.power(kernel, number(a), number(b))
        case ast.FloorDiv() | ast.Mod() if (
            dtype := common(number(a).dtype, number(b).dtype)
        ).kind == "f":
            helper = (
                prelude.float_remainder if type(node.op) is ast.Mod else prelude.float_floor_divide
            )
            return kernel.inline(helper, cast(a, dtype), cast(b, dtype))
        case ast.MatMult():
            raise Refusal("`@` cannot be used in a kernel")
    return binary(_OPERATORS[type(node.op)], number(a), number(b))


def _watched(kernel: Lowering, key: object, read: Callable[[], Any]) -> Any:
    """Capture a value that the program may change, which then needs a new compilation."""
    value = read()
    if not isinstance(value, ModuleType):
        kernel.constants[key] = (read, value)
    return capture(kernel, value)


def _name(kernel: Lowering, name: str) -> Any:
    function = kernel.frame.function
    code = function.__code__
    if name in kernel.frame.names:
        return kernel.frame.names[name]
    if name in code.co_freevars and function.__closure__:
        cell = function.__closure__[code.co_freevars.index(name)]
        return _watched(kernel, id(cell), functools.partial(getattr, cell, "cell_contents"))
    if name not in code.co_varnames:
        if name in function.__globals__:
            read = functools.partial(function.__globals__.get, name)
            return _watched(kernel, (id(function.__globals__), name), read)
        if hasattr(builtins, name):
            return getattr(builtins, name)
    raise Refusal(f"{name} has no value here")


def _items(kernel: Lowering, nodes: list[ast.expr]) -> tuple[Any, ...]:
    items: list[Any] = []
    for node in nodes:
        if not isinstance(node, ast.Starred):
            items.append(evaluate(kernel, node))
        elif type(spread := evaluate(kernel, node.value)) is tuple:
            items += spread
        else:
            raise Refusal("`*` spreads a tuple")
    return tuple(items)


def _attribute(kernel: Lowering, owner: Any, name: str) -> Any:
    if isinstance(owner, Array):
        shape = tuple(kernel.size(owner, axis) for axis in range(owner.ndim))
        size = functools.reduce(functools.partial(binary, "multiply"), shape or [integer(1)])
        known = {"shape": shape, "size": size, "ndim": integer(owner.ndim), "dtype": owner.dtype}
        if name not in known:
            raise Refusal(f"in a kernel, an array has only .{', .'.join(known)}")
        return known[name]
    if isinstance(owner, Expr):
        if name in ("real", "imag"):
            return part(owner, name)
        if name == "conjugate":
            return functools.partial(_conjugate, kernel, owner)
        raise Refusal("in a kernel, a number has only .real, .imag and .conjugate()")
    if not hasattr(owner, name):
        raise Refusal(f"{getattr(owner, '__name__', type(owner).__name__)} has no attribute {name}")
    value = getattr(owner, name)
    if isinstance(value, (*NUMBERS, tuple)) and getattr(owner, "__name__", "") not in (
        "math",
        "numpy",
    ):
        return _watched(kernel, (id(owner), name), functools.partial(getattr, owner, name))
    return capture(kernel, value)


def _conjugate(kernel: Lowering, value: Expr) -> Any:
    return kernel.inline(prelude.conjugate, value) if value.dtype.kind == "c" else value


def _subscript(kernel: Lowering, owner: Any, node: ast.expr) -> Any:
    index = evaluate(kernel, node)
    if isinstance(owner, Array):
        return kernel.load(kernel.element(owner, index))
    if type(owner) is not tuple:
        raise Refusal("only arrays and tuples can be indexed")
    if not (isinstance(index, Const) and index.dtype == INT):
        raise Refusal("a tuple takes a constant index: use an array, or loop over the tuple")
    if not -len(owner) <= index.value < len(owner):
        raise Refusal(f"index {index.value} is out of range for a tuple of {len(owner)}")
    return owner[index.value]


def _unary(op: ast.unaryop, value: Expr) -> Expr:
    match op:
        case ast.Not():
            return negation(value)
        case ast.USub():
            return functions.negative(value)
        case ast.Invert() if value.dtype == BOOL:
            return negation(value)
        case ast.Invert():
            return binary("bitwise_xor", value, integer(-1))
    return value


def _compare(kernel: Lowering, node: ast.Compare, left: Any, position: int) -> Any:
    right, op = evaluate(kernel, node.comparators[position]), type(node.ops[position])
    more = position + 1 < len(node.ops)
    if op in (ast.Is, ast.IsNot) and (left is None or right is None):
        result: Expr = Const((left is right) == (op is ast.Is), BOOL)
    elif op not in _OPERATORS:
        raise Refusal("`in` and `is` cannot be used in a kernel")
    elif op in (ast.Eq, ast.NotEq) and isinstance(left, str | np.dtype):
        result = Const((operator.eq if op is ast.Eq else operator.ne)(left, right), BOOL)
    else:
        right = kernel.hold(number(right)) if more else number(right)
        result = binary(_OPERATORS[op], number(left), right)
    if not more:
        return result
    rest = functools.partial(_compare, kernel, node, right, position + 1)
    return _choose(kernel, (node, position), result, rest, lambda: Const(False, BOOL))


def _logic(kernel: Lowering, node: ast.BoolOp, operands: list[ast.expr]) -> Any:
    first = number(evaluate(kernel, operands[0]))
    if len(operands) == 1:
        return first
    first = kernel.hold(first)
    branches = [lambda: _logic(kernel, node, operands[1:]), lambda: first]
    if isinstance(node.op, ast.Or):
        branches.reverse()
    return _choose(kernel, (node, len(operands)), cast(first, BOOL), *branches)


def _choose(
    kernel: Lowering,
    place: object,
    test: Expr,
    then: Callable[[], Any],
    otherwise: Callable[[], Any],
) -> Any:
    """Evaluates only the branch that is taken, since the other may index out of bounds."""
    if isinstance(test, Const):
        return then() if test.value else otherwise()
    kernel.emit(choice := ir.If(test, [], []))
    key, values = (*kernel.frame.path, place), []
    for block, branch in ((choice.body, then), (choice.orelse, otherwise)):
        with kernel.into(block):
            values.append(kernel.keep(key, branch(), exact=False))
    return kernel.merge(key, values[0], values[1], "the value")


def _call(kernel: Lowering, node: ast.Call) -> Any:
    function = evaluate(kernel, node.func)
    args = _items(kernel, node.args)
    if any(keyword.arg is None for keyword in node.keywords):
        raise Refusal("`**` cannot be used in a kernel's calls")
    kwargs = {str(keyword.arg): evaluate(kernel, keyword.value) for keyword in node.keywords}
    kernel.locate(node)
    name = ast.unparse(node.func)
    if isinstance(function, functools.partial) and function.func is _conjugate and not args:
        return function()
    known = function if isinstance(function, Hashable) else None
    handler = functions.HANDLERS.get(known)
    if known in (bool, int, float) or (isinstance(known, type) and issubclass(known, np.generic)):
        handler = functools.partial(functions.convert, known)
    try:
        if handler and function.__module__ == "aiogpu.lang":
            args, kwargs = inspect.signature(function).bind(*args, **kwargs).args, {}
        elif handler:
            inspect.signature(handler).bind(kernel, *args, **kwargs)
    except TypeError as error:
        raise Refusal(f"{name}(): {error}") from None
    if handler:
        return handler(kernel, *args, **kwargs)
    function = prelude.STANDS_FOR.get(known, function)
    if not isinstance(function, FunctionType) or function.__module__.startswith(("numpy", "cupy")):
        raise Refusal(
            f"{name} cannot be called in a kernel. It can call aiogpu.lang, math, cmath, "
            "abs, min, max, casts, and your own plain functions"
        )
    return kernel.inline(function, *args, **kwargs)
