"""Turns the front end's numbers into expressions of a given type."""

import numpy as np

from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.values import (
    Mixed,
    Scalar,
    Value,
    dtype_of,
    is_number,
    kind_of,
    options_of,
)
from aiogpu._compiler.ir import INT, UINT, Const, DType, Expr, integer
from aiogpu._compiler.source import Refusal


def expr_of(number: Value) -> Expr:
    if isinstance(number, Scalar):
        return number.expr
    if kind_of(number) is int and not -(2**63) <= number < 2**64:
        raise Refusal(f"a kernel's integers have 64 bits, and this one has {number.bit_length()}")
    dtype = dtype_of(number)
    return Const(dtype.type(number).item(), dtype)


def is_real(value: Value) -> bool:
    return is_number(value) and dtype_of(value).kind != "c"


def cast(k: Builder, number: Value, dtype: DType) -> Expr:
    """Integers wrap, and what is not a number among the options of a mixed value is ignored."""
    if isinstance(number, Mixed):
        if dtype in number.casts:
            return number.casts[dtype]
        *others, (_, last) = (pair for pair in number.options if is_number(pair[1]))
        result = cast(k, last, dtype)
        for test, option in others:
            result = k.where(test, cast(k, option, dtype), result)
        return result
    if kind_of(number) is int and not isinstance(number, Scalar) and dtype.kind in "bfc":
        try:
            number = float(number) if dtype.kind != "b" else bool(number)
        except OverflowError as error:
            raise Refusal(str(error)) from None
    return k.cast(expr_of(number), dtype)


def convert(k: Builder, number: Value, dtype: DType, checked: bool = True) -> Expr:
    """As NumPy takes an operand or an element: it refuses a Python int that does not fit."""
    for test, option in number.options if isinstance(number, Mixed) else [(None, number)]:
        if dtype_of(option).kind == "c" and dtype.kind not in "bc":
            message = f"a complex number cannot become {dtype}: take its .real or abs()"
            if test is None or not any(map(is_real, options_of(number))):
                raise Refusal(message)
            with k.when(test):
                k.fail(message)
        if checked and kind_of(option) is int and dtype.kind in "iu":
            _check_fit(k, option, dtype, test)
    return cast(k, number, dtype)


def _check_fit(k: Builder, number: Value, dtype: DType, test: Expr | None) -> None:
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    message = (
        f"the Python integer {{value}} is out of bounds for {dtype}: np.{dtype}() would wrap it"
    )
    if not isinstance(number, Scalar):
        if low <= number <= high:
            return
        if test is None and not k.loop_depth:
            raise Refusal(message.format(value=number))
    if dtype.itemsize < 8:
        value = as_index(k, number)
        value = value if test is None else k.where(test, value, integer(0))
        k.check(value, low, integer(high + 1), message)


def as_index(k: Builder, number: Value) -> Expr:
    """An int64. What is too large for one stays too large for any array."""
    if isinstance(number, Mixed) or dtype_of(number) != UINT:
        return cast(k, number, INT)
    return k.cast(k.integers("minimum", expr_of(number), 2**63 - 1), INT)
