"""Python's and NumPy's functions that are written in the kernel language itself."""

import cmath
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from aiogpu._compiler.frontend.ufunc_loops import rect

STANDS_FOR: dict[Any, Any] = {}


def _stands_for(*originals: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        STANDS_FOR.update(dict.fromkeys(originals, function))
        return function

    return register


def whole_power(base: Any, exponent: Any) -> Any:
    if exponent < 0:
        return math.pow(base, exponent)
    result = 1
    while exponent:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


def check_real_power(base: Any, exponent: Any) -> None:
    if exponent % 1 > 0 and -math.inf < base < 0:
        raise ValueError("a negative number to a fractional power is complex: use complex(base)")


def least(best: Any, other: Any) -> Any:
    return other if other < best else best


def greatest(best: Any, other: Any) -> Any:
    return other if other > best else best


def extreme(pick: Any, items: Any, key: Any) -> Any:
    best = None
    for item in items:
        if best is None:
            best = item
        elif key is None and not isinstance(item, tuple):
            best = pick(best, item)
        else:
            old, new = (best, item) if key is None else (key(best), key(item))
            if new < old if pick is min else new > old:
                best = item
    if best is None:
        raise ValueError("min() and max() need at least one item")
    return best


def contains(items: Any, value: Any) -> Any:
    return any(item == value for item in items)


def range_contains(start: Any, stop: Any, step: Any, value: Any) -> Any:
    inside = start <= value < stop if step > 0 else stop < value <= start
    return bool(
        inside and (value.item() if isinstance(value, np.generic) else value) % step == start % step
    )


def compare_tuples(op: Any, a: Any, b: Any) -> Any:
    for x, y in zip(a, b, strict=False):
        if x != y:
            return op is operator.ne if op in (operator.eq, operator.ne) else op(x, y)
    return op(len(a), len(b))


@_stands_for(sum)
def _sum(items: Any, /, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


@_stands_for(math.prod)
def _prod(items: Any, /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


@_stands_for(any)
def _any(items: Any, /) -> Any:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


@_stands_for(all)
def _all(items: Any, /) -> Any:
    return not _any(not item for item in items)


@_stands_for(pow)
def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return base**exp
    if exp < 0 or not 0 < mod < 2**63:
        raise ValueError("in a kernel, pow() takes an exponent of 0 or more and a positive modulus")
    result, base, exp, mod = 1 % int(mod), int(base) % int(mod), int(exp), int(mod)
    while exp:
        if exp & 1:
            result = _times_modulo(result, base, mod)
        base = _times_modulo(base, base, mod)
        exp >>= 1
    return result


def _times_modulo(a: Any, b: Any, mod: Any) -> Any:
    if mod <= 2**31:
        return a * b % mod
    total, doubled = np.uint64(0), np.uint64(a)  # by doubling, since the product would not fit
    while b:
        if b & 1:
            total = (total + doubled) % mod
        doubled, b = 2 * doubled % mod, b >> 1
    return int(np.int64(total))


@_stands_for(round)
def _round(number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return int(number if isinstance(number, (int, np.integer)) else np.rint(number))
    return _np_round(number, ndigits) if isinstance(number, np.floating) else round_in_decimal()


def round_in_decimal() -> Any:
    raise TypeError("a kernel rounds only NumPy's floats to digits: use np.round()")


@_stands_for(np.round, np.around)
def _np_round(a: Any, decimals: Any = 0) -> Any:
    a = np.positive(a)
    if a.dtype.kind in "iu" and decimals >= 0:
        return a
    scale = 10.0 ** abs(decimals)
    return (np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale).astype(
        a.dtype
    )


def _to_whole(ufunc: Any) -> Callable[[Any], Any]:
    return lambda x: int(x if isinstance(x, (int, np.integer)) else ufunc(float(x)))


def _of_floats(ufunc: Any) -> Callable[..., Any]:
    """`math` works in float64, and gives Python's numbers."""
    return lambda *args: ufunc(*[np.float64(float(arg)) for arg in args]).item()


def _of_complex(ufunc: Any) -> Callable[[Any], Any]:
    return lambda z: ufunc(np.complex128(z)).item()


_FROM_MATH = """acos acosh asin asinh atan atan2 atanh cbrt copysign cos cosh degrees exp
    exp2 expm1 fabs fmod isfinite isinf isnan log10 log1p log2 nextafter pow radians sin sinh sqrt
    tan tanh"""
for _name in _FROM_MATH.split():
    STANDS_FOR[getattr(math, _name)] = _of_floats(getattr(np, _name))
for _name in "cos cosh exp isfinite isinf isnan log log10 sin sinh sqrt tan tanh".split():  # noqa: SIM905
    STANDS_FOR[getattr(cmath, _name)] = _of_complex(getattr(np, _name))
for _name in ("floor", "ceil", "trunc"):
    STANDS_FOR[getattr(math, _name)] = _to_whole(getattr(np, _name))

_stands_for(divmod)(lambda a, b: (a // b, a % b))
_stands_for(math.frexp)(lambda x: tuple(part.item() for part in np.frexp(float(x))))
_stands_for(math.modf)(lambda x: tuple(part.item() for part in np.modf(float(x))))
_stands_for(math.ldexp)(lambda x, i: float(np.ldexp(np.float64(x), np.int64(i))))
_stands_for(math.dist)(
    lambda p, q: math.hypot(*[float(a) - float(b) for a, b in zip(p, q, strict=True)])
)
_stands_for(cmath.phase)(lambda z: math.atan2(z.imag, z.real))
_stands_for(cmath.polar)(lambda z: (abs(complex(z)), cmath.phase(z)))
_stands_for(cmath.rect)(lambda r, phi: complex(rect(r, phi)))
_stands_for(np.real)(lambda val: val.real)
_stands_for(np.imag)(lambda val: val.imag)
_stands_for(np.angle)(lambda z: np.arctan2(z.imag, z.real))
_stands_for(np.shape)(lambda a: np.asarray(a).shape)
_stands_for(np.size)(lambda a: np.asarray(a).size)
_stands_for(np.ndim)(lambda a: np.asarray(a).ndim)
_stands_for(np.copy)(lambda a: np.array(a))
_stands_for(np.zeros)(lambda shape, dtype=float: np.full(shape, 0, dtype))
_stands_for(np.empty)(lambda shape, dtype=float: np.full(shape, 0, dtype))
_stands_for(np.ones)(lambda shape, dtype=float: np.full(shape, 1, dtype))
_stands_for(np.zeros_like, np.empty_like)(lambda a, dtype=None: np.full_like(a, 0, dtype))
_stands_for(np.ones_like)(lambda a, dtype=None: np.full_like(a, 1, dtype))
_stands_for(np.outer)(lambda a, b: np.array([x * np.asarray(b) for x in np.asarray(a)]))
_stands_for(np.vdot)(lambda a, b: np.dot(np.conjugate(a), b))
_stands_for(np.trace)(lambda a: np.sum([a[n, n] for n in range(len(a))]))


@_stands_for(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    a = np.asarray(a)
    return np.full(a.shape, fill_value, a.dtype if dtype is None else dtype)


@_stands_for(math.log)
def _log(x: Any, base: Any = None) -> Any:
    return float(np.log(float(x)) if base is None else np.log(float(x)) / np.log(float(base)))


@_stands_for(math.hypot)
def _hypot(first: Any, *others: Any) -> Any:
    length = math.fabs(first)
    for other in others:
        length = float(np.hypot(length, float(other)))
    return length


@_stands_for(math.gcd)
def _gcd(*integers: Any) -> Any:
    a = 0
    for other in integers:
        b = operator.index(other)
        while b:
            a, b = b, a % b
    return abs(a)


_stands_for(math.lcm)(lambda a, b: abs(int(a) // _gcd(a, b) * int(b)))


@_stands_for(math.isqrt)
def _isqrt(n: Any) -> Any:
    root = min(int(math.sqrt(operator.index(n))), 2**32 - 1)
    return root - 1 if np.uint64(root) ** 2 > n else root


@_stands_for(math.isclose)
def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    a, b = float(a), float(b)
    return a == b or (
        math.isfinite(a - b) and abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol)
    )


@_stands_for(np.isclose)
def _np_isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    b = b * 1.0
    return np.equal(a, b) | (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)


@_stands_for(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None) -> Any:
    a = np.asarray(a)
    if a.dtype.kind in "iu":  # a bound that the type cannot hold is no bound
        a_min = max(a_min, np.iinfo(a.dtype).min) if type(a_min) is int else a_min
        a_max = min(a_max, np.iinfo(a.dtype).max) if type(a_max) is int else a_max
    a = a if a_min is None else np.maximum(a, a_min)
    return np.positive(a) if a_max is None else np.minimum(a, a_max)


@_stands_for(np.cross)
def _cross(a: Any, b: Any) -> Any:
    (a0, a1, a2), (b0, b1, b2) = np.asarray(a), np.asarray(b)
    return np.array([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0])


@_stands_for(np.linalg.norm)
def _norm(x: Any) -> Any:
    x = np.asarray(x)
    if x.dtype.kind == "c":
        return np.sqrt(np.sum(x.real * x.real) + np.sum(x.imag * x.imag))
    x = (x if x.dtype.kind == "f" else x.astype(float)).flatten()
    return np.sqrt(np.dot(x, x))


@_stands_for(np.mean)
def _mean(a: Any) -> Any:
    a = np.asarray(a)
    dtype = a.dtype if a.dtype.kind in "fc" else np.dtype(float)
    return (np.sum(a.astype(np.result_type(dtype, np.float32))) / a.size).astype(dtype)


def _position_of(pick: Any) -> Callable[[Any], Any]:
    def position(a: Any) -> Any:
        a = np.asarray(a).flatten()
        best, found = pick(a), 0
        for n, x in reversed(tuple(enumerate(a))):
            found = n if x == best or x != x else found
        return np.int64(found)

    return position


STANDS_FOR[np.argmin], STANDS_FOR[np.argmax] = _position_of(np.min), _position_of(np.max)


def bit_length(x: Any) -> Any:
    smeared = np.uint64(abs(x))
    for shift in (1, 2, 4, 8, 16, 32):
        smeared |= smeared >> shift
    return int(np.bitwise_count(smeared))


def bit_count(x: Any) -> Any:
    return int(np.bitwise_count(np.uint64(abs(x)) if isinstance(x, int) else x))


def is_integer(x: Any) -> Any:
    return bool(x % 1 == 0)


def conjugate(x: Any) -> Any:
    return (
        np.conjugate(x).item()
        if type(x) is complex
        else x
        if type(x) in (int, float)
        else np.conjugate(x)
    )


def fill(a: Any, value: Any) -> None:
    a[...] = value


def tolist(a: Any) -> Any:
    return [tolist(item) for item in a] if a.ndim > 1 else [item.item() for item in a]
