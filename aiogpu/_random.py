"""Random numbers as functions of a seed and counters. Kernels inline this very code.

The generator is Philox4x32-10, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as
easy as 1, 2, 3" (2011). Only IEEE 754's exact operations follow it, and no library's `log` or
`sin`, so every backend and Python itself give the same bits.
"""

import math
import operator
from typing import Any

_WORD = 2**32 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_ATANH = tuple(1 / n for n in range(21, 0, -2))  # Taylor's coefficients, the highest first
_SINE = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(21, 0, -2))


def philox(counter: tuple[int, ...], key: tuple[int, ...]) -> tuple[int, int, int, int]:
    """Four random 32-bit words, from a counter of four and a key of two."""
    (a, b, c, d), (low, high) = counter, key
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b = (second >> 32 & _WORD) ^ b ^ low, second & _WORD
        c, d = (first >> 32 & _WORD) ^ d ^ high, first & _WORD
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return a, b, c, d


def _halves(number: Any) -> tuple[int, int]:
    whole = operator.index(number)
    return whole & _WORD, whole >> 32 & _WORD


def _words(seed: Any, counters: tuple[Any, ...], purpose: int) -> tuple[int, ...]:
    """A block holds two counters. With more, each block gives the key of the next."""
    # So that (seed, i) and (seed, i, 0) are unrelated, and so are `uniform` and `normal`.
    offset = (2 * len(counters) + purpose) * _GOLDEN % 2**64
    (low, high), (first, second) = _halves(seed), _halves(offset)
    words: tuple[int, ...] = low ^ first, high ^ second
    for x, y in zip((counters or (0,))[::2], (*counters, 0, 0)[1::2], strict=False):
        words = philox(_halves(x) + _halves(y), words[:2])
    return words


def _fraction(high: int, low: int) -> float:
    return (high << 21 | low >> 11) * 2.0**-53


def _odd_polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * (x * x) + coefficient
    return total * x


def uniform(seed: Any, counters: tuple[Any, ...]) -> float:
    return _fraction(*_words(seed, counters, 0)[:2])


def normal(seed: Any, counters: tuple[Any, ...]) -> float:
    """By Box and Muller's transform."""
    a, b, c, d = _words(seed, counters, 1)
    mantissa, exponent = math.frexp(1 - _fraction(a, b))
    if mantissa < math.sqrt(0.5):
        mantissa, exponent = 2 * mantissa, exponent - 1
    log = exponent * 0.6931471805599453 + 2 * _odd_polynomial(
        _ATANH, (mantissa - 1) / (mantissa + 1)
    )
    return math.sqrt(-2 * log) * _odd_polynomial(_SINE, math.pi * (_fraction(c, d) - 0.5))
