"""Operations that are written in the kernel language itself, and so only once."""

import cmath
import math
from collections.abc import Callable
from typing import Any


def integer_power(base: Any, exponent: Any) -> Any:
    if exponent < 0:  # the fraction is cut off
        return base * 0 + (abs(base) == 1) * (base if exponent & 1 else 1)
    result = base * 0 + 1
    while exponent:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


def float_remainder(a: Any, b: Any) -> Any:
    rest = math.fmod(a, b)
    if rest == 0:
        return math.copysign(rest, b)
    return rest + b if (rest < 0) != (b < 0) else rest


def float_floor_divide(a: Any, b: Any) -> Any:
    if b == 0:
        return a / b
    rest = math.fmod(a, b)
    quotient = (a - rest) / b - (rest != 0 and (rest < 0) != (b < 0))
    whole = round(quotient) if abs(quotient) < 2**62 else quotient  # mends rounding errors
    return math.copysign(whole, a / b)


def complex_power(base: Any, exponent: Any) -> Any:
    if base == 0:
        return base + (exponent == 0)
    return cmath.exp(exponent * cmath.log(base))


def complex_divide(a: Any, b: Any) -> Any:
    """Smith's way, which squares nothing and so does not overflow."""
    if b == 0:
        return complex(a.real / abs(b.real), a.imag / abs(b.real))
    if abs(b.real) < abs(b.imag):
        a, b = complex(a.imag, -a.real), complex(b.imag, -b.real)
    ratio = b.imag / b.real
    norm = b.real + b.imag * ratio
    return complex((a.real + a.imag * ratio) / norm, (a.imag - a.real * ratio) / norm)


def complex_abs(z: Any) -> Any:
    return math.hypot(z.real, z.imag)


def conjugate(z: Any) -> Any:
    return complex(z.real, -z.imag)


def _times(a: Any, b: Any) -> Any:
    """A product in which zero beats infinity, so that a real result stays real."""
    return a * b if a != 0 and b != 0 else math.copysign(0, a) * math.copysign(1, b)


def _rect(radius: Any, angle: Any) -> Any:
    return complex(_times(radius, math.cos(angle)), _times(radius, math.sin(angle)))


def _exp(z: Any) -> Any:
    if z.real > 80:  # the radius may overflow where the parts do not
        root = math.exp(z.real / 2)
        w = _rect(root, z.imag)
        return complex(_times(w.real, root), _times(w.imag, root))
    return _rect(math.exp(z.real), z.imag)


def _phase(z: Any) -> Any:
    return math.atan2(z.imag, z.real)


def _log(z: Any) -> Any:
    size = abs(z)
    if math.isinf(size):
        half = math.hypot(z.real / 2, z.imag / 2)
        return complex(math.log(half) + math.log(math.copysign(2, size)), _phase(z))
    return complex(math.log(size), _phase(z))


def _sqrt(z: Any) -> Any:
    if math.isinf(z.imag):
        return complex(abs(z.imag), z.imag)
    scale = 4 if abs(z) > 1 else 1  # so that the sum does not overflow
    real, imag = z.real / scale**2, z.imag / scale**2
    large = scale * math.sqrt((math.hypot(real, imag) + abs(real)) / 2)
    small = abs(z.imag) / (2 * large) if large else large
    if z.real < 0:
        large, small = small, large
    return complex(large, math.copysign(small, z.imag))


def _sin(z: Any) -> Any:
    x, y = z.real, z.imag
    return complex(_times(math.sin(x), math.cosh(y)), _times(math.cos(x), math.sinh(y)))


def _cos(z: Any) -> Any:
    x, y = z.real, z.imag
    return complex(_times(math.cos(x), math.cosh(y)), -_times(math.sin(x), math.sinh(y)))


def _pi_like(x: Any) -> Any:
    """Pi in the precision of `x`, which may be infinite."""
    return math.acos(-abs(math.copysign(1, x)))


def _degrees(x: Any) -> Any:
    return x * 180 / _pi_like(x)


def _radians(x: Any) -> Any:
    return x * _pi_like(x) / 180


def _divmod(a: Any, b: Any) -> Any:
    return a // b, a % b


def _gcd(a: Any, b: Any) -> Any:
    while b:
        a, b = b, a % b
    return abs(a)


STANDS_FOR: dict[Any, Callable[..., Any]] = {
    cmath.cos: _cos,
    cmath.exp: _exp,
    cmath.log: _log,
    cmath.phase: _phase,
    cmath.rect: _rect,
    cmath.sin: _sin,
    cmath.sqrt: _sqrt,
    divmod: _divmod,
    math.degrees: _degrees,
    math.gcd: _gcd,
    math.radians: _radians,
}
