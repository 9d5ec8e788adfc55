"""NumPy's linear algebra for small matrices, written in the kernel language itself."""

import math
from typing import Any

import numpy as np

from aiogpu._compiler.frontend.array_functions import along
from aiogpu._compiler.frontend.prelude import stands_for

stands_for(np.outer)(
    lambda a, b: np.array([x * np.array(b).flatten() for x in np.array(a).flatten()])
)
stands_for(np.inner)(lambda a, b: np.dot(a, np.asarray(b).T))
stands_for(np.vdot)(lambda a, b: np.dot(np.conjugate(a).flatten(), np.asarray(b).flatten()))
stands_for(np.vecdot)(lambda a, b: np.sum(np.conjugate(a) * b, axis=-1))
stands_for(np.trace)(lambda a: np.sum(_diagonal(np.asarray(a))))
stands_for(np.linalg.inv)(lambda a: np.linalg.solve(a, _identity(_inexact(a))))


def _inexact(a: Any) -> Any:
    a = np.asarray(a)
    return a if a.dtype.kind in "fc" else a.astype(float)


def _diagonal(a: Any) -> Any:
    rows, columns = a.shape
    return np.array([a[n, n] for n in range(min(rows, columns))])


def _identity(a: Any) -> Any:
    return np.diag(np.ones(len(a), a.dtype))


@stands_for(np.diag)
def _diag(v: Any) -> Any:
    v = np.asarray(v)
    if v.ndim == 2:
        return _diagonal(v)
    matrix = np.zeros((len(v), len(v)), v.dtype)
    for n, x in tuple(enumerate(v)):
        matrix[n, n] = x
    return matrix


@stands_for(np.cross)
def _cross(a: Any, b: Any) -> Any:
    a, b = np.array(a), np.array(b)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError("in a kernel, np.cross() takes two vectors")
    if len(a) == len(b) == 2:
        return a[0] * b[1] - a[1] * b[0]
    (a0, a1, a2), (b0, b1, b2) = a, b
    return np.array([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0])


@stands_for(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None) -> Any:
    if axis is not None:
        return along(lambda row: np.linalg.norm(row, ord), x, axis)
    x = _inexact(x)
    if ord is None or (x.ndim == 1 and ord == 2):
        x = x if x.ndim == 1 else x.flatten()
        square = np.dot(x.real, x.real)
        return np.sqrt(square + np.dot(x.imag, x.imag) if x.dtype.kind == "c" else square)
    if x.ndim != 1 or ord not in (1, math.inf):
        raise ValueError("in a kernel, only a vector's norm takes an order: 1, 2 or np.inf")
    return np.sum(abs(x)) if ord == 1 else np.max(abs(x))


def _eliminate(a: Any, b: Any) -> Any:
    """Make `a` triangular in place, with partial pivoting, and do to `b` what is done to it.

    Returns the sign of the permutation. Every index is a constant, so both stay in registers.
    """
    if a.ndim != 2 or a.shape[0] != a.shape[1] or len(b) != len(a):
        raise ValueError("this needs a square matrix, and a right-hand side with as many rows")
    sign = 1
    for n in tuple(range(len(a))):
        for m in tuple(range(n + 1, len(a))):
            if abs(a[m, n]) > abs(a[n, n]):
                a[n, n:], a[m, n:] = a[m, n:].copy(), a[n, n:].copy()
                b[n], b[m], sign = b[m].copy(), b[n].copy(), -sign
        for m in tuple(range(n + 1, len(a))):
            factor = a[m, n] / a[n, n] if a[n, n] else a[n, n]
            a[m, n:] -= factor * a[n, n:]
            b[m] -= factor * b[n]
    return sign


@stands_for(np.linalg.det)
def _det(a: Any) -> Any:
    a = np.array(_inexact(a))
    return _eliminate(a, np.zeros(len(a), a.dtype)) * np.prod(_diagonal(a))


@stands_for(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    dtype = np.result_type(_inexact(a), _inexact(b))
    a, x = np.array(a, dtype), np.array(b, dtype)
    _eliminate(a, x)
    for n in tuple(range(len(a)))[::-1]:
        if a[n, n] == 0:
            raise np.linalg.LinAlgError("Singular matrix")
        for m in tuple(range(n + 1, len(a))):
            x[n] -= a[n, m] * x[m]
        x[n] /= a[n, n]
    return x
