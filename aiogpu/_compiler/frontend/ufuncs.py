"""NumPy's ufuncs on single numbers. NumPy itself says which types each one works in."""

import functools

import numpy as np

from aiogpu._compiler.frontend import ufunc_loops
from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.conversions import cast, convert, expr_of
from aiogpu._compiler.frontend.values import Scalar, Value, dtype_of, kind_of, scalar, supported
from aiogpu._compiler.ir import BOOL, HALF, INT, SINGLE, UINT, Const, DType, Expr
from aiogpu._compiler.source import Refusal

COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_UNROLLED_POWER = 16
_BITWISE = {"bitwise_and", "bitwise_or", "bitwise_xor"}
_ARITHMETIC = {"add", "subtract", "multiply", "negative", "minimum", "maximum", *COMPARISONS}
_ON_INTEGERS = {*_ARITHMETIC, *_BITWISE, "floor_divide", "remainder", "left_shift", "right_shift"}
_FROM_C = """arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt ceil copysign cos cosh exp
    exp2 expm1 fabs floor fmod hypot log log10 log1p log2 nextafter rint sin sinh sqrt tan tanh
    trunc"""
_ON_FLOATS = {name: name.replace("arc", "a") for name in (*_ARITHMETIC, "divide", *_FROM_C.split())}
_OPERATIONS = {  # by the kind of the operands: the program's name for each ufunc that it has
    "b": {name: name for name in _BITWISE}
    | dict.fromkeys(("add", "maximum", "fmax"), "bitwise_or")
    | dict.fromkeys(("multiply", "minimum", "fmin"), "bitwise_and"),
    "i": {name: name for name in _ON_INTEGERS} | {"fmin": "minimum", "fmax": "maximum"},
    "f": _ON_FLOATS | {"absolute": "fabs", "power": "pow", "float_power": "pow"},
    "c": {},
}
_OPERATIONS["u"] = _OPERATIONS["i"]


def apply(k: Builder, ufunc: np.ufunc, *numbers: Value) -> Value:
    name, kinds = ufunc.__name__, [kind_of(number) for number in numbers]
    if name in COMPARISONS and all(dtype_of(number).kind in "biu" for number in numbers):
        return scalar(compare_integers(k, name, *numbers))
    weak = not all(kind in (int, float, complex) for kind in kinds) or len(kinds) > 1
    given = [t if weak and t in (int, float, complex) else np.dtype(t) for t in kinds]
    try:
        dtypes = list(map(supported, ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))))
    except TypeError:
        shown = " and ".join(kind.__name__ for kind in kinds)
        raise Refusal(f"{name.replace('_', ' ')} is not defined for {shown}") from None
    operands = [convert(k, n, dtype) for n, dtype in zip(numbers, dtypes, strict=False)]
    if all(isinstance(operand, Const) for operand in operands) and name != "power":
        with np.errstate(all="ignore"):
            return ufunc(*map(scalar, operands))
    result = compute(k, ufunc, *operands)
    results = result if isinstance(result, tuple) else (result,)
    outputs = [scalar(cast(k, r, d)) for r, d in zip(results, dtypes[ufunc.nin :], strict=True)]
    return tuple(outputs) if ufunc.nout > 1 else outputs[0]


def compute(k: Builder, ufunc: np.ufunc, *operands: Expr) -> Value:
    """One of a ufunc's loops. Its result may be wider than the loop's own."""
    name = ufunc.__name__
    if operands[0].dtype == HALF:
        if name in ("nextafter", "spacing"):
            raise Refusal(f"np.{name} cannot be called on float16 in a kernel")
        operands = tuple(k.cast(x, SINGLE) if x.dtype == HALF else x for x in operands)
    dtype, last = operands[0].dtype, operands[-1]
    if name == "power" and isinstance(last, Const) and _is_unrolled(last):
        return _unrolled_power(k, operands[0], int(last.value.real))
    if operation := _OPERATIONS[dtype.kind].get(name):
        return scalar(k.op(operation, BOOL if name in COMPARISONS else dtype, *operands))
    if name == "bitwise_count":
        wide = k.cast(operands[0], UINT if dtype.kind == "u" else INT)
        size = cast(k, compute(k, np.absolute, wide), UINT)
        return scalar(k.op(name, UINT, size))
    if (written := ufunc_loops.find(ufunc, dtype.kind)) is None:
        raise Refusal(f"np.{name} cannot be called on {dtype} in a kernel")
    return k.call(written, *map(scalar, operands))


def _is_unrolled(exponent: Const) -> bool:
    if exponent.dtype.kind in "iu":
        return bool(exponent.value >= 0)
    return exponent.value in range(-_UNROLLED_POWER, _UNROLLED_POWER + 1)


def _unrolled_power(k: Builder, base: Expr, exponent: int) -> Value:
    dtype, one = base.dtype, Const(1, base.dtype)
    if dtype == SINGLE and abs(exponent) > 2:  # so that it is rounded once, as pow() is
        return _unrolled_power(k, k.cast(base, np.dtype("d")), exponent)

    def times(a: Expr, b: Expr) -> Expr:
        return cast(k, compute(k, np.multiply, a, b), dtype)

    factors = []
    for bit in reversed(f"{abs(exponent):b}"):
        factors += [base] * int(bit)
        base = times(base, base)
    product = functools.reduce(times, factors or [one])
    return compute(k, np.divide, one, product) if exponent < 0 else scalar(product)


def compare_integers(k: Builder, name: str, a: Value, b: Value) -> Expr:
    """By their values, whatever their types."""
    compare = getattr(np, name)
    for n, (constant, other) in enumerate(((a, b), (b, a))):
        if not isinstance(constant, Scalar):
            if not isinstance(other, Scalar):
                return Const(bool(compare(np.sign(int(a) - int(b)), 0)), BOOL)
            low, high = _limits(dtype := dtype_of(other))
            if not low <= int(constant) <= high:
                sign = (1 if int(constant) > high else -1) * (-1) ** n
                return Const(bool(compare(sign, 0)), BOOL)
            if dtype != BOOL:
                return k.test(name, cast(k, a, dtype), cast(k, b, dtype))
    x, y = expr_of(a), expr_of(b)
    if x.dtype == y.dtype != BOOL:
        return k.test(name, x, y)
    if UINT not in (x.dtype, y.dtype):
        return k.test(name, k.cast(x, INT), k.cast(y, INT))
    # A negative number is below every unsigned one.
    negative = k.test("less", k.cast(y if x.dtype == UINT else x, INT), 0)
    if_negative = Const(bool(compare(x.dtype == UINT, y.dtype == UINT)), BOOL)
    return k.where(negative, if_negative, k.test(name, k.cast(x, UINT), k.cast(y, UINT)))


def _limits(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
