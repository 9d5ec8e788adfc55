"""Python's functions that are written in the kernel language itself."""

import cmath
import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from aiogpu._compiler.frontend.ufunc_loops import rect

STANDS_FOR: dict[Any, Any] = {}


def stands_for(*originals: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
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


def by_parts(op: Any, a: Any, b: Any) -> Any:
    """Arithmetic on one complex number and one real one."""
    if op in (operator.mul, operator.truediv):
        z, x = (a, b) if type(a) is complex else (b, a)
        return complex(op(z.real, x), op(z.imag, x))
    imag = a.imag if type(a) is complex else b.imag if op is operator.add else -b.imag
    return complex(op(a.real, b.real), imag)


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


@stands_for(sum)
def _sum(items: Any, /, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


@stands_for(math.prod)
def _prod(items: Any, /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


@stands_for(any)
def _any(items: Any, /) -> Any:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


@stands_for(all)
def _all(items: Any, /) -> Any:
    return not _any(not item for item in items)


@stands_for(pow)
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


@stands_for(round)
def _round(number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return int(number if isinstance(number, (int, np.integer)) else np.rint(number))
    if isinstance(number, np.generic):
        return np.round(number, ndigits)
    return _round_in_decimal(number, ndigits)


def fused(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once. The compiler knows it by name."""


def _round_in_decimal(x: Any, digits: Any) -> Any:
    """Python goes by the float's exact value, so a product that only seems to be a tie is none."""
    if not 0 <= digits <= 22:  # the powers of ten that a float holds exactly
        raise ValueError("in a kernel, round() takes 0 to 22 digits: use np.round()")
    scale = 1.0
    for _ in range(digits):
        scale *= 10
    if isinstance(x, int) or not abs(x * scale) < 2.0**53:
        return x
    whole, lost = float(np.rint(x * scale)), fused(x, scale, -(x * scale))
    rest = x * scale - whole
    if abs(rest) == 0.5 and lost * rest > 0:
        whole += 2 * rest
    return whole / scale


def _to_whole(ufunc: Any) -> Callable[[Any], Any]:
    """NumPy's integers go through a float, unless they have a method for it."""
    exact = (int, np.integer) if hasattr(np.int64, f"__{ufunc.__name__}__") else int
    return lambda x: int(x if isinstance(x, exact) else ufunc(float(x)))


def _of_floats(ufunc: Any) -> Callable[..., Any]:
    """`math` works in float64, and gives Python's numbers."""
    return lambda *args: ufunc(*[np.float64(float(arg)) for arg in args]).item()


def _of_complex(ufunc: Any) -> Callable[[Any], Any]:
    return lambda z: ufunc(np.complex128(z)).item()


_FROM_MATH = """acos acosh asin asinh atan atan2 atanh cbrt copysign cos cosh degrees exp
    exp2 expm1 fabs fmod isfinite isinf isnan log10 log1p log2 nextafter pow radians sin sinh sqrt
    tan tanh"""
_FROM_CMATH = """acos acosh asin asinh atan atanh cos cosh exp isfinite isinf isnan log log10 sin
    sinh sqrt tan tanh"""
for _name in _FROM_MATH.split():
    STANDS_FOR[getattr(math, _name)] = _of_floats(getattr(np, _name))
for _name in _FROM_CMATH.split():
    STANDS_FOR[getattr(cmath, _name)] = _of_complex(getattr(np, _name))
for _name in ("floor", "ceil", "trunc"):
    STANDS_FOR[getattr(math, _name)] = _to_whole(getattr(np, _name))

stands_for(divmod)(lambda a, b: (a // b, a % b))
stands_for(math.frexp)(lambda x: tuple(part.item() for part in np.frexp(float(x))))
stands_for(math.modf)(lambda x: tuple(part.item() for part in np.modf(float(x))))
stands_for(math.ldexp)(lambda x, i: float(np.ldexp(np.float64(x), np.int64(i))))
stands_for(math.dist)(
    lambda p, q: math.hypot(*[float(a) - float(b) for a, b in zip(p, q, strict=True)])
)
stands_for(cmath.phase)(lambda z: math.atan2(z.imag, z.real))
stands_for(cmath.polar)(lambda z: (abs(complex(z)), cmath.phase(z)))
stands_for(cmath.rect)(lambda r, phi: complex(rect(r, phi)))


@stands_for(math.log)
def _log(x: Any, base: Any = None) -> Any:
    return float(np.log(float(x)) if base is None else np.log(float(x)) / np.log(float(base)))


@stands_for(math.hypot)
def _hypot(first: Any, *others: Any) -> Any:
    length = math.fabs(first)
    for other in others:
        length = float(np.hypot(length, float(other)))
    return length


@stands_for(math.gcd)
def _gcd(*integers: Any) -> Any:
    a = 0
    for other in integers:
        b = operator.index(other)
        while b:
            a, b = b, a % b
    return abs(a)


stands_for(math.lcm)(lambda a, b: abs(int(a) // _gcd(a, b) * int(b)))


@stands_for(math.comb)
def _comb(n: Any, k: Any, /) -> Any:
    result = int(0 <= k <= n)
    for m in range(min(k, n - k)):
        shared = _gcd(result, m + 1)  # divided first, so that only the result has to fit
        result = result // shared * ((int(n) - m) // ((m + 1) // shared))
    return result


stands_for(math.factorial)(lambda n, /: _prod(range(2, n + 1)))


@stands_for(functools.reduce)
def _reduce(function: Any, items: Any, total: Any = None, /) -> Any:
    for item in items:
        total = item if total is None else function(total, item)
    return total


@stands_for(itertools.product)
def _product(*factors: Any, repeat: Any = 1) -> Any:
    rows: Any = ((),)
    for factor in factors * repeat:
        rows = tuple((*row, item) for row in rows for item in factor)
    return rows


def index(items: Any, value: Any, /) -> Any:
    for position, item in enumerate(items):
        if item == value:
            return position
    raise ValueError("the value is not in the tuple")


def count(items: Any, value: Any, /) -> Any:
    return sum(bool(item == value) for item in items)


@stands_for(math.isqrt)
def _isqrt(n: Any) -> Any:
    root = min(int(math.sqrt(operator.index(n))), 2**32 - 1)
    return root - 1 if np.uint64(root) ** 2 > n else root


@stands_for(math.isclose)
def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    a, b = float(a), float(b)
    return a == b or (
        math.isfinite(a - b) and abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol)
    )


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
