"""The number rules, which the front end settles so that the backends cannot disagree.

Integers are computed in 64 bits. An integer that meets a float takes that float's type.
"""

from typing import Any

import numpy as np

from aiogpu._compiler.frontend.source import Refusal
from aiogpu._compiler.ir import BOOL, INT, UINT, Const, DType, Expr, Op

FLOAT64 = np.dtype("d")
COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_BITWISE = {"bitwise_and", "bitwise_or", "bitwise_xor"}
_SHIFTS = {"left_shift", "right_shift"}
_ON_COMPLEX = {"add", "subtract", "multiply", "equal", "not_equal"}


def checked(dtype: DType) -> DType:
    if dtype.char not in "?bBhHiIlLqQfdFD" or not dtype.isnative:
        raise Refusal(
            f"kernels do not take dtype {dtype}. They take booleans, integers, "
            "float32, float64, complex64 and complex128"
        )
    return dtype


def widened(dtype: DType) -> DType:
    """The type in which an element of this type is computed with."""
    return INT if dtype.kind in "iu" and dtype != UINT else dtype


def real_type(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def common(a: DType, b: DType) -> DType:
    inexact = [dtype for dtype in (a, b) if dtype.kind in "fc"]
    if inexact:
        return np.result_type(*inexact)
    return UINT if UINT in (a, b) else INT if INT in (a, b) else BOOL


def python_type(kind: type, floats: DType) -> DType:
    """The type that a scalar takes, where Python's floats take `floats`."""
    if issubclass(kind, np.generic):
        return widened(checked(np.dtype(kind)))
    if issubclass(kind, complex):
        return np.result_type(floats, np.complex64)
    return floats if issubclass(kind, float) else BOOL if issubclass(kind, bool) else INT


def literal(value: Any, floats: DType) -> Const:
    dtype = python_type(type(value), floats)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        if not 0 < value < 2**64:
            raise Refusal(f"{value} does not fit in 64 bits")
        dtype = UINT
    # A Python float keeps its digits until it is used, so `np.float64(0.1)` is exact.
    return Const(value if type(value) is float else _convert(value, dtype), dtype)


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype == dtype:
        return value
    if dtype == BOOL:
        return binary("not_equal", value, Const(0, INT))
    if value.dtype.kind == "c" and dtype.kind != "c":
        raise Refusal(f"a complex number cannot become {dtype}: take its .real or abs()")
    if value.dtype.kind == "f" and dtype.kind in "iu":
        if isinstance(value, Const) and abs(value.value) < 2**23:
            return cast(Const(int(value.dtype.type(value.value)), INT), dtype)
        # Backends saturate, and make NaN 2**63, which is no valid index.
        return cast(Op("cast", (value,), widened(dtype)), dtype)
    if isinstance(value, Const):
        return Const(_convert(value.value, dtype), dtype)
    return Op("cast", (value,), dtype)


def binary(name: str, a: Expr, b: Expr) -> Expr:
    dtype = common(a.dtype, b.dtype)
    if dtype.kind == "c" and name not in _ON_COMPLEX:
        raise Refusal(f"{name.replace('_', ' ')} is not defined for complex numbers")
    if dtype.kind == "f" and name in _BITWISE | _SHIFTS:
        raise Refusal("bitwise operators take integers")
    if name in _SHIFTS:
        dtype = common(a.dtype, INT)
    elif dtype == BOOL and name not in _BITWISE:
        dtype = INT
    result = operation(name, BOOL if name in COMPARISONS else dtype, cast(a, dtype), cast(b, dtype))
    if name in COMPARISONS and {a.dtype, b.dtype} == {INT, UINT}:
        # A negative number is below every unsigned one.
        signs = [Const(-(x.dtype == INT), INT) for x in (a, b)]
        negative = binary("less", a if a.dtype == INT else b, Const(0, INT))
        return where(negative, binary(name, *signs), result)
    return result


def where(test: Expr, a: Expr, b: Expr) -> Expr:
    dtype = common(a.dtype, b.dtype)
    a, b = cast(a, dtype), cast(b, dtype)
    if isinstance(test, Const):
        return a if test.value else b
    return Op("where", (test, a, b), dtype)


def negation(value: Expr) -> Expr:
    return operation("logical_not", BOOL, cast(value, BOOL))


def part(value: Expr, name: str) -> Expr:
    """`.real` or `.imag`."""
    if value.dtype.kind == "c":
        return operation(name, real_type(value.dtype), value)
    return value if name == "real" else cast(Const(0, INT), value.dtype)


def operation(name: str, dtype: DType, *args: Expr) -> Expr:
    """An operation, done now if its operands are constants."""
    constants = [arg.dtype.type(arg.value) for arg in args if isinstance(arg, Const)]
    if len(constants) < len(args) or not hasattr(np, name):
        return Op(name, args, dtype)
    with np.errstate(all="ignore"):
        return Const(_convert(getattr(np, name)(*constants), dtype), dtype)


def _convert(value: Any, dtype: DType) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(dtype).item()
