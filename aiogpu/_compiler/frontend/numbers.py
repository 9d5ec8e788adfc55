"""Python's operators on single numbers.

Python itself says what type a result has: we try the operator on numbers of the operands' types.
"""

import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable

import numpy as np

from aiogpu._compiler.frontend import prelude, ufuncs
from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.conversions import cast, convert, expr_of
from aiogpu._compiler.frontend.paths import each
from aiogpu._compiler.frontend.values import (
    PYTHON,
    Mixed,
    Scalar,
    Value,
    dtype_of,
    is_number,
    kind_of,
    options_of,
    scalar,
)
from aiogpu._compiler.ir import BOOL, DOUBLE, FALSE, INT, UINT, Const, Expr
from aiogpu._compiler.source import Refusal

Operator = Callable[..., Value]
UFUNCS: dict[Operator, np.ufunc] = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.divide,
    operator.floordiv: np.floor_divide,
    operator.mod: np.remainder,
    operator.pow: np.power,
    operator.lshift: np.left_shift,
    operator.rshift: np.right_shift,
    operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.neg: np.negative,
    operator.pos: np.positive,
    operator.invert: np.invert,
    operator.abs: np.absolute,
}
_KEEPS_REALS = sys.version_info >= (3, 14)  # rather than make complex numbers of them first
_BY_PARTS = (operator.add, operator.sub, operator.mul, operator.truediv)
_HUGE = 1 << 16  # bits, in a constant that is worked out exactly


def operate(k: Builder, op: Operator, *numbers: Value) -> Value:
    ufunc = UFUNCS[op]
    if not any(isinstance(number, Scalar) for number in numbers) and not _is_huge(op, *numbers):
        # Where Python would raise, the kernel has a value or a message of its own.
        with contextlib.suppress(ArithmeticError, TypeError, ValueError), np.errstate(all="ignore"):
            return op(*(n if isinstance(n, np.generic) else kind_of(n)(n) for n in numbers))
    kinds = tuple(map(kind_of, numbers))
    kind = _result_type(op, kinds)
    if kind is None:
        shown = " and ".join(kind.__name__ for kind in kinds)
        raise Refusal(f"{ufunc.__name__.replace('_', ' ')} is not defined for {shown}")
    if kind not in PYTHON:
        return ufuncs.apply(k, ufunc, *numbers)
    if all(given in (bool, int) for given in kinds) and op is not operator.truediv:
        return _on_integers(k, ufunc, kind, *numbers)
    if (
        _KEEPS_REALS
        and kinds.count(complex) == 1
        and op in _BY_PARTS
        and (op, kinds[-1]) != (operator.truediv, complex)
    ):
        return k.call(prelude.by_parts, op, *numbers)
    dtype = np.result_type(DOUBLE, *map(dtype_of, numbers))
    operands = [cast(k, number, dtype) for number in numbers]
    if op is operator.pow and dtype == DOUBLE and kinds[1] is float:
        k.call(prelude.check_real_power, *numbers)
    result = cast(k, ufuncs.compute(k, ufunc, *operands), np.dtype(kind))
    if kind is bool and set(kinds) == {int, float}:
        result = _compared_exactly(k, ufunc.__name__, numbers, operands, result)
    return scalar(result, kind)


def settled(k: Builder, op: Operator, numbers: tuple[Value, ...]) -> tuple[Value, ...]:
    """Operands in place of mixed ones, if the operator would convert them all to one type.

    So `total += x[i]` costs nothing for having begun with a Python float.
    """
    options = [options_of(number) for number in numbers]
    if not all(map(is_number, itertools.chain(*options))):
        return numbers
    kinds = {_result_type(op, tuple(map(kind_of, row))) for row in itertools.product(*options)}
    kind = kinds.pop()
    if kinds or kind in (None, bool, np.bool_) or op is operator.abs or kind in PYTHON:
        return numbers
    dtype = np.dtype(kind)
    return tuple(scalar(convert(k, n, dtype)) if isinstance(n, Mixed) else n for n in numbers)


@functools.cache
def _result_type(op: Operator, kinds: tuple[type, ...]) -> type | None:
    if op is operator.invert and kinds == (bool,):  # which newer Pythons warn of
        return int
    try:
        with np.errstate(all="ignore"):
            return kind_of(op(*(kind(1) for kind in kinds)))
    except TypeError:
        return None


def _is_huge(op: Operator, *numbers: Value) -> bool:
    if op not in (operator.pow, operator.lshift) or not all(isinstance(n, int) for n in numbers):
        return False
    return bool(numbers[1] * (numbers[0].bit_length() - 1 if op is operator.pow else 1) > _HUGE)


def _compared_exactly(
    k: Builder, name: str, numbers: tuple[Value, ...], rounded: list[Expr], result: Expr
) -> Expr:
    """Python compares an int with a float without rounding the int."""
    if any(not isinstance(number, Scalar) and abs(number) < 2**53 for number in numbers):
        return result
    whole = next(number for number in numbers if kind_of(number) is int)
    if not isinstance(whole, Scalar) and not -(2**63) <= whole < 2**64:
        return result
    dtype = dtype_of(whole)
    limit = Const(float(np.iinfo(dtype).max), DOUBLE)  # rounds up, to above every such int
    exact = k.test(name, *(cast(k, number, dtype) for number in numbers))
    at_limit = Const(bool(getattr(np, name)(*(kind_of(n) is float for n in numbers))), BOOL)
    tie = k.where(k.test("equal", rounded[0], limit), at_limit, exact)
    return k.where(k.test("equal", *rounded), tie, result)


def _on_integers(k: Builder, ufunc: np.ufunc, kind: type, a: Value, b: Value = None) -> Value:
    name = ufunc.__name__
    if name in ufuncs.COMPARISONS:
        return scalar(ufuncs.compare_integers(k, name, a, b), bool)
    if kind is bool:
        return scalar(k.integers(name, expr_of(a), expr_of(b)), bool)
    x = cast(k, a, UINT if dtype_of(a) == UINT else INT)
    if b is None:
        dtype = x.dtype if name in ("absolute", "positive") else INT
        return scalar(cast(k, ufuncs.compute(k, ufunc, x), dtype), int)
    if name == "remainder" and not isinstance(b, Scalar) and b == 2**64:
        return scalar(k.cast(x, UINT), int)
    y = cast(k, b, UINT if dtype_of(b) == UINT else INT)
    if name in ("multiply", "power", "left_shift"):  # which are exact for constants of any size
        k.keep_constant(x, y)
    if name == "power":
        if not isinstance(y, Const) or y.value < 0:
            return k.call(prelude.whole_power, scalar(x, int), scalar(y, int))
        return scalar(expr_of(ufuncs.compute(k, ufunc, x, k.cast(y, x.dtype))), int)
    if name in ("left_shift", "right_shift"):
        result = k.integers(name, x, k.cast(y, x.dtype))
        halved = name == "right_shift" and isinstance(y, Const) and y.value > 0
        return scalar(k.cast(result, INT) if halved else result, int)
    if UINT not in (x.dtype, y.dtype):
        return scalar(k.integers(name, x, y), int)
    return _with_unsigned(k, name, x, y)


def _with_unsigned(k: Builder, name: str, x: Expr, y: Expr) -> Value:
    """The result has the bits that Python's has, and is signed if Python's is negative."""
    signed = next((operand for operand in (x, y) if operand.dtype == INT), None)
    negative = FALSE if signed is None else k.test("less", signed, 0)
    a, b = k.cast(x, UINT), k.cast(y, UINT)
    if name in ("floor_divide", "remainder"):
        a, b = (
            k.where(negative, k.op("negative", UINT, u), u) if n is signed else u
            for n, u in ((x, a), (y, b))
        )
        rest = k.integers("remainder", a, b)
        inexact = k.where(negative, k.test("not_equal", rest, 0), FALSE)
        if name == "remainder":
            other = k.integers("subtract", *((rest, b) if y is signed else (b, rest)))
            return scalar(k.cast(k.where(inexact, other, rest), y.dtype), int)
        quotient = k.integers("add", k.integers(name, a, b), k.cast(inexact, UINT))
        return _signed_if(
            k, negative, k.where(negative, k.op("negative", UINT, quotient), quotient)
        )
    bits = k.integers(name, a, b)
    if name == "bitwise_and":
        small = isinstance(signed, Const) and signed.value >= 0
        return scalar(k.cast(bits, INT) if small else bits, int)
    if name == "add":  # a negative operand outweighs the other if the sum does not carry
        negative = k.where(negative, k.test("greater_equal", bits, a), FALSE)
    elif name == "subtract":
        negative = ufuncs.compare_integers(k, "less", scalar(x, int), scalar(y, int))
    return _signed_if(k, negative, bits)


def _signed_if(k: Builder, negative: Expr, bits: Expr) -> Value:
    signed, unsigned = scalar(k.cast(bits, INT), int), scalar(bits, int)
    if isinstance(negative, Const):
        return signed if negative.value else unsigned
    options = (negative, signed), (k.negation(negative), unsigned)
    return Mixed(options, {INT: expr_of(signed), UINT: bits})


def extreme(k: Builder, name: str, best: Value, other: Value) -> Value:
    """The builtin `min` or `max`, which gives one of its arguments as it is, type and all."""
    if isinstance(best, Mixed) or isinstance(other, Mixed):
        return each(k, functools.partial(extreme, k, name), best, other)
    a, b = dtype_of(best), dtype_of(other)
    if a == b and a.kind in "iu" and kind_of(best) is kind_of(other):
        return scalar(k.integers(name, expr_of(best), expr_of(other)), kind_of(best))
    result = k.call(prelude.least if name == "minimum" else prelude.greatest, best, other)
    if isinstance(result, Mixed) and np.result_type(a, b, INT) == INT:  # so it can clamp an index
        result.casts[INT] = k.integers(name, cast(k, best, INT), cast(k, other, INT))
    return result
