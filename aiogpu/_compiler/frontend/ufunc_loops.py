"""The loops of NumPy's ufuncs that are written in the kernel language itself, and so only once.

The operands are NumPy's numbers, of the type that the loop works in.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Loop = Callable[..., Any]
_LOOPS: dict[tuple[np.ufunc, str], Loop] = {}


def find(ufunc: np.ufunc, kind: str) -> Loop | None:
    return _LOOPS.get((ufunc, kind))


def _loop(kinds: str, *ufuncs: np.ufunc) -> Callable[[Loop], Loop]:
    def register(function: Loop) -> Loop:
        _LOOPS.update({(ufunc, kind): function for ufunc in ufuncs for kind in kinds})
        return function

    return register


_loop("biufc", np.positive)(lambda x: x)
_loop("biuf", np.conjugate)(lambda x: x)
_loop("biu", np.floor, np.ceil, np.trunc)(lambda x: x)
_loop("biufc", np.square)(lambda x: x * x)
_loop("fc", np.reciprocal)(lambda x: 1 / x)
_loop("biufc", np.logical_not)(lambda x: not x)
_loop("biufc", np.logical_and)(lambda a, b: bool(a) & bool(b))
_loop("biufc", np.logical_or)(lambda a, b: bool(a) | bool(b))
_loop("biufc", np.logical_xor)(lambda a, b: bool(a) ^ bool(b))
_loop("biuf", np.isnan)(lambda x: x != x)
_loop("biuf", np.isinf)(lambda x: abs(x) == math.inf)
_loop("biuf", np.isfinite)(lambda x: abs(x) < math.inf)
_loop("iuf", np.divmod)(lambda a, b: (a // b, a % b))
_loop("iuf", np.sign)(lambda x: x if x != x else int(x > 0) - int(x < 0))

_loop("b", np.invert)(lambda x: not x)
_loop("bu", np.absolute)(lambda x: x)
_loop("i", np.absolute)(lambda x: np.maximum(x, -x))
_loop("i", np.invert)(lambda x: x ^ -1)
_loop("u", np.invert)(lambda x: x ^ np.iinfo(x.dtype).max)
_loop("iu", np.fmod)(lambda a, b: a % b - b if a % b and (a < 0) != (b < 0) else a % b)
_loop("iu", np.reciprocal)(lambda x: x if abs(x) == 1 else 0)


@_loop("iu", np.power)
def _integer_power(base: Any, exponent: Any) -> Any:
    if exponent < 0:
        raise ValueError("NumPy's integers cannot be raised to a negative power")
    result = base.dtype.type(1)
    while exponent:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


def _magnitude(x: Any) -> Any:
    return -np.uint64(x) if x < 0 else np.uint64(x)


@_loop("iu", np.gcd)
def _gcd(a: Any, b: Any) -> Any:
    a, b = _magnitude(a), _magnitude(b)
    while b:
        a, b = b, a % b
    return a


_loop("iu", np.lcm)(lambda a, b: _magnitude(a) // _gcd(a, b) * _magnitude(b))

_loop("f", np.signbit)(lambda x: np.copysign(1, x) < 0)
_loop("f", np.deg2rad, np.radians)(lambda x: x * (x.dtype.type(math.pi) / 180))
_loop("f", np.rad2deg, np.degrees)(lambda x: x * (180 / x.dtype.type(math.pi)))
_loop("f", np.fmin)(lambda a, b: b if b < a or a != a else a)
_loop("f", np.fmax)(lambda a, b: b if b > a or a != a else a)
_loop("f", np.heaviside)(lambda x, at_zero: at_zero if x == 0 else x if x != x else x > 0)
_loop("f", np.spacing)(lambda x: np.nextafter(x, -math.inf if x < 0 else math.inf) - x)
_loop("f", np.modf)(lambda x: (np.copysign(0 if np.isinf(x) else x - np.trunc(x), x), np.trunc(x)))


@_loop("f", np.remainder)
def _float_remainder(a: Any, b: Any) -> Any:
    rest = np.fmod(a, b)
    if rest == 0:
        return np.copysign(rest, b)
    return rest + b if (rest < 0) != (b < 0) else rest


@_loop("f", np.floor_divide)
def _float_floor_divide(a: Any, b: Any) -> Any:
    if b == 0:
        return a / b
    rest = np.fmod(a, b)
    quotient = (a - rest) / b
    if rest != 0 and (rest < 0) != (b < 0):
        quotient -= 1
    if quotient == 0:
        return np.copysign(quotient, a / b)
    whole = np.floor(quotient)
    return whole + 1 if quotient - whole > 0.5 else whole  # mends the rounding of the division


@_loop("f", np.logaddexp)
def _logaddexp(a: Any, b: Any) -> Any:
    return a + math.log(2) if a == b else np.maximum(a, b) + np.log1p(np.exp(-abs(a - b)))


@_loop("f", np.logaddexp2)
def _logaddexp2(a: Any, b: Any) -> Any:
    return a + 1 if a == b else np.maximum(a, b) + np.log1p(np.exp2(-abs(a - b))) / math.log(2)


def _power_of_two(exponent: Any) -> Any:
    return np.int64(exponent + 1023 << 52).view(np.float64)


@_loop("f", np.frexp)
def _frexp(x: Any) -> Any:
    wide = np.float64(x)
    if wide == 0 or not np.isfinite(wide):
        return wide, 0
    shift = 64 if abs(wide) < 2.0**-1022 else 0  # makes a subnormal number normal
    bits = int((wide * _power_of_two(shift)).view(np.int64))
    mantissa = np.int64(bits & ~(2047 << 52) | 1022 << 52).view(np.float64)
    return mantissa, (bits >> 52 & 2047) - 1022 - shift


@_loop("f", np.ldexp)
def _ldexp(x: Any, exponent: Any) -> Any:
    mantissa, own = _frexp(x)
    total = min(max(own + min(max(int(exponent), -4096), 4096), -2000), 2000)
    return mantissa * _power_of_two(total // 2) * _power_of_two(total - total // 2)


_loop("c", np.add)(lambda a, b: complex(a.real + b.real, a.imag + b.imag))
_loop("c", np.subtract)(lambda a, b: complex(a.real - b.real, a.imag - b.imag))
_loop("c", np.negative)(lambda z: complex(-z.real, -z.imag))
_loop("c", np.conjugate)(lambda z: complex(z.real, -z.imag))
_loop("c", np.rint)(lambda z: complex(np.rint(z.real), np.rint(z.imag)))
_loop("c", np.absolute)(lambda z: np.hypot(z.real, z.imag))
_loop("c", np.sign)(lambda z: complex(z.real / abs(z), z.imag / abs(z)) if z else 0)
_loop("c", np.equal)(lambda a, b: (a.real == b.real) & (a.imag == b.imag))
_loop("c", np.not_equal)(lambda a, b: (a.real != b.real) | (a.imag != b.imag))
_loop("c", np.isnan)(lambda z: np.isnan(z.real) | np.isnan(z.imag))
_loop("c", np.isinf)(lambda z: np.isinf(z.real) | np.isinf(z.imag))
_loop("c", np.isfinite)(lambda z: np.isfinite(z.real) & np.isfinite(z.imag))


@_loop("c", np.multiply)
def _complex_multiply(a: Any, b: Any) -> Any:
    return complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


@_loop("c", np.divide)
def _complex_divide(a: Any, b: Any) -> Any:
    """Smith's way, which squares nothing and so does not overflow."""
    if b == 0:
        return complex(a.real / abs(b.real), a.imag / abs(b.real))
    if abs(b.real) >= abs(b.imag):
        ratio = b.imag / b.real
        scale = 1 / (b.real + b.imag * ratio)
        return complex((a.real + a.imag * ratio) * scale, (a.imag - a.real * ratio) * scale)
    ratio = b.real / b.imag
    scale = 1 / (b.imag + b.real * ratio)
    return complex((a.real * ratio + a.imag) * scale, (a.imag * ratio - a.real) * scale)


@_loop("c", np.power, np.float_power)
def _complex_power(base: Any, exponent: Any) -> Any:
    if base == 0:
        return complex(exponent == 0) if exponent == 0 or exponent.real > 0 else math.nan * 1j
    return _exp(exponent * _log(np.complex128(base)))


def _times(a: Any, b: Any) -> Any:
    """A product in which zero beats infinity, so that a real result stays real."""
    return a * b if a != 0 and b != 0 else math.copysign(0, a) * math.copysign(1, b)


def rect(radius: Any, angle: Any) -> Any:
    return np.complex128(
        complex(_times(float(radius), math.cos(angle)), _times(float(radius), math.sin(angle)))
    )


@_loop("c", np.exp)
def _exp(z: Any) -> Any:
    if z.real > 700:  # the radius may overflow where the parts do not
        root = math.exp(z.real / 2)
        w = complex(rect(root, z.imag))
        return np.complex128(complex(_times(w.real, root), _times(w.imag, root)))
    return rect(math.exp(z.real), z.imag)


@_loop("c", np.log)
def _log(z: Any) -> Any:
    size, phase = math.hypot(z.real, z.imag), math.atan2(z.imag, z.real)
    if math.isinf(size):
        return complex(math.log(math.hypot(z.real / 2, z.imag / 2)) + math.log(2), phase)
    return complex(math.log(size), phase)


@_loop("c", np.sqrt)
def _sqrt(z: Any) -> Any:
    z = complex(z)
    if math.isinf(z.imag):
        return complex(abs(z.imag), z.imag)
    scale = 4 if abs(z) > 1 else 1  # so that the sum does not overflow
    real, imag = z.real / scale**2, z.imag / scale**2
    large = scale * math.sqrt((math.hypot(real, imag) + abs(real)) / 2)
    small = abs(z.imag) / (2 * large) if large else large
    if z.real < 0:
        large, small = small, large
    return complex(large, math.copysign(small, z.imag))


@_loop("c", np.sinh)
def _sinh(z: Any) -> Any:
    x, y = z.real, z.imag
    return complex(_times(math.sinh(x), math.cos(y)), _times(math.cosh(x), math.sin(y)))


@_loop("c", np.cosh)
def _cosh(z: Any) -> Any:
    x, y = z.real, z.imag
    return complex(_times(math.cosh(x), math.cos(y)), _times(math.sinh(x), math.sin(y)))


@_loop("c", np.tanh)
def _tanh(z: Any) -> Any:
    if abs(z.real) > 300:  # both would overflow
        return complex(math.copysign(1, z.real), math.copysign(0, math.sin(2 * z.imag)))
    return _sinh(z) / _cosh(z)


def _turned(function: Any, z: Any) -> Any:
    """-i f(iz), which makes a circular function of a hyperbolic one."""
    w = function(complex(-z.imag, z.real))
    return complex(w.imag, -w.real)


_loop("c", np.sin)(lambda z: _turned(_sinh, z))
_loop("c", np.tan)(lambda z: _turned(_tanh, z))
_loop("c", np.cos)(lambda z: _cosh(complex(-z.imag, z.real)))
_loop("c", np.log10)(lambda z: complex(_log(z).real / math.log(10), _log(z).imag / math.log(10)))
_loop("c", np.log2)(lambda z: complex(_log(z).real / math.log(2), _log(z).imag / math.log(2)))
_loop("c", np.log1p)(lambda z: _log(complex(z.real + 1, z.imag)))
_loop("c", np.exp2)(lambda z: _exp(complex(z) * math.log(2)))


@_loop("c", np.expm1)
def _expm1(z: Any) -> Any:
    x, y = z.real, z.imag
    real = math.expm1(x) * math.cos(y) - 2 * math.sin(y / 2) ** 2
    return complex(real, _times(math.exp(x), math.sin(y)))


# The inverse functions are Kahan's, from "Branch cuts for complex elementary functions" (1987).
@_loop("c", np.arccos)
def _arccos(z: Any) -> Any:
    z = complex(z)
    a, b = _sqrt(complex(1 - z.real, -z.imag)), _sqrt(complex(1 + z.real, z.imag))
    return complex(2 * math.atan2(a.real, b.real), math.asinh(b.real * a.imag - b.imag * a.real))


@_loop("c", np.arccosh)
def _arccosh(z: Any) -> Any:
    z = complex(z)
    a, b = _sqrt(complex(z.real - 1, z.imag)), _sqrt(complex(z.real + 1, z.imag))
    return complex(math.asinh(a.real * b.real + a.imag * b.imag), 2 * math.atan2(a.imag, b.real))


@_loop("c", np.arcsinh)
def _arcsinh(z: Any) -> Any:
    x, y = float(z.real), float(z.imag)
    a, b = _sqrt(complex(1 + y, -x)), _sqrt(complex(1 - y, x))
    real = math.asinh(a.real * b.imag - b.real * a.imag)
    return complex(real, math.atan2(y, a.real * b.real - a.imag * b.imag))


@_loop("c", np.arctanh)
def _arctanh(z: Any) -> Any:
    x, y = abs(float(z.real)), float(z.imag)
    real = math.log1p(4 * x / ((1 - x) ** 2 + y * y)) / 4
    return complex(math.copysign(real, z.real), math.atan2(2 * y, (1 - x) * (1 + x) - y * y) / 2)


_loop("c", np.arcsin)(lambda z: _turned(_arcsinh, z))
_loop("c", np.arctan)(lambda z: _turned(_arctanh, z))
