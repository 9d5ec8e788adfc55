"""NumPy's functions that are written in the kernel language itself."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from aiogpu._compiler.frontend.prelude import STANDS_FOR, stands_for


@stands_for(np.round, np.around)
def _np_round(a: Any, decimals: Any = 0) -> Any:
    a = np.positive(a)
    if a.dtype.kind in "iu" and decimals >= 0:
        return a
    scale = 10.0 ** abs(decimals)
    return (np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale).astype(
        a.dtype
    )


stands_for(np.real)(lambda val: val.real)
stands_for(np.imag)(lambda val: val.imag)
stands_for(np.angle)(lambda z: np.arctan2(z.imag, z.real))
stands_for(np.shape)(lambda a: np.asarray(a).shape)
stands_for(np.size)(lambda a: np.asarray(a).size)
stands_for(np.ndim)(lambda a: np.asarray(a).ndim)
stands_for(np.copy)(lambda a: np.array(a))
stands_for(np.zeros)(lambda shape, dtype=float: np.full(shape, 0, dtype))
stands_for(np.empty)(lambda shape, dtype=float: np.full(shape, 0, dtype))
stands_for(np.ones)(lambda shape, dtype=float: np.full(shape, 1, dtype))
stands_for(np.zeros_like, np.empty_like)(lambda a, dtype=None: np.full_like(a, 0, dtype))
stands_for(np.ones_like)(lambda a, dtype=None: np.full_like(a, 1, dtype))


@stands_for(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    a = np.asarray(a)
    return np.full(a.shape, fill_value, a.dtype if dtype is None else dtype)


@stands_for(np.isclose)
def _np_isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    b = b * 1.0
    return np.equal(a, b) | (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)


@stands_for(np.clip)
def _clip_by_any_name(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    return _clip(a, a_min if min is None else min, a_max if max is None else max)


def _clip(a: Any, a_min: Any, a_max: Any) -> Any:
    a = np.asarray(a)
    if a.dtype.kind in "iu":  # a bound that the type cannot hold is no bound
        a_min = max(a_min, np.iinfo(a.dtype).min) if type(a_min) is int else a_min
        a_max = min(a_max, np.iinfo(a.dtype).max) if type(a_max) is int else a_max
    a = a if a_min is None else np.maximum(a, a_min)
    return np.positive(a) if a_max is None else np.minimum(a, a_max)


def fill(a: Any, value: Any) -> None:
    a[...] = value


def tolist(a: Any) -> Any:
    return [tolist(item) for item in a] if a.ndim > 1 else [item.item() for item in a]


stands_for(np.ndindex)(lambda *shape: itertools.product(*[range(n) for n in _sizes(shape)]))
stands_for(np.count_nonzero)(lambda a: np.sum(np.not_equal(a, 0)))
stands_for(np.ptp)(lambda a: np.max(a) - np.min(a))
stands_for(np.std)(lambda a: np.sqrt(np.var(a)))
stands_for(np.var)(lambda a: np.mean(abs(a - np.mean(a)) ** 2))
stands_for(np.diff)(lambda a: np.asarray(a)[..., 1:] - np.asarray(a)[..., :-1])
stands_for(np.flip)(lambda m: np.asarray(m)[(slice(None, None, -1),) * np.ndim(m)])
stands_for(np.transpose)(lambda a: np.asarray(a).T)
stands_for(np.reshape)(lambda a, shape: np.asarray(a).reshape(shape))
stands_for(np.stack)(lambda arrays: np.array([np.asarray(a) for a in arrays]))
stands_for(np.concatenate)(lambda arrays: np.array([x for a in arrays for x in np.asarray(a)]))
stands_for(np.append)(lambda a, b: np.concatenate([np.array([x]).flatten() for x in (a, b)]))
stands_for(np.array_equal)(lambda a, b: np.shape(a) == np.shape(b) and bool(np.all(np.equal(a, b))))
stands_for(np.allclose)(
    lambda a, b, rtol=1e-5, atol=1e-8: bool(np.all(np.isclose(a, b, rtol, atol)))
)


def _sizes(shape: Any) -> Any:
    return shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape


def gather(a: Any, indices: Any) -> Any:
    """`a[indices]`, which is a copy."""
    return np.array([a[n] for n in indices])


@stands_for(np.unravel_index)
def _unravel(index: Any, shape: Any) -> Any:
    """An index that is out of bounds stays so on the first axis."""
    later: Any = ()
    for size in shape[:0:-1]:
        index, later = index // size, (np.int64(index % size), *later)
    return np.int64(index), *later


class Flat(NamedTuple):
    """`array.flat`."""

    array: Any

    def __getitem__(self, index: Any) -> Any:
        return self.array[_unravel(index, self.array.shape)]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.array[_unravel(index, self.array.shape)] = value


def along(reduction: Any, a: Any, axis: Any) -> Any:
    """A reduction of a vector or a matrix along one axis."""
    a = np.asarray(a)
    if not -a.ndim <= axis < a.ndim <= 2:
        raise ValueError("in a kernel, axis= names an axis of a vector or a matrix")
    if a.ndim == 1:
        return reduction(a)
    return np.array([reduction(row) for row in (a if axis % 2 else a.T)])


def reduce_in_a_loop(ufunc: Any, a: Any, dtype: Any, total: Any) -> Any:
    """For an array that is too long to write out. `total` may start as None."""
    for item in a:
        if a.ndim > 1:
            total = reduce_in_a_loop(ufunc, item, dtype, total)
        else:
            total = item.astype(dtype) if total is None else ufunc(total, item.astype(dtype))
    return total


def dot_in_a_loop(a: Any, b: Any, total: Any) -> Any:
    for x, y in zip(a, b, strict=True):
        total += x.astype(total.dtype) * y.astype(total.dtype)
    return total


@stands_for(np.mean)
def _mean(a: Any, axis: Any = None) -> Any:
    if axis is not None:
        return along(np.mean, a, axis)
    a = np.asarray(a)
    dtype = a.dtype if a.dtype.kind in "fc" else np.dtype(float)
    return (np.sum(a, dtype=np.result_type(dtype, np.float32)) / a.size).astype(dtype)


def _position_of(pick: Any) -> Callable[[Any], Any]:
    def position(a: Any) -> Any:
        a = np.asarray(a)
        a, found = a if a.ndim == 1 else a.flatten(), 0
        best = pick(a)
        for n in range(len(a) - 1, -1, -1):
            found = n if a[n] == best or a[n] != a[n] else found
        return np.int64(found)

    return position


STANDS_FOR[np.argmin], STANDS_FOR[np.argmax] = _position_of(np.min), _position_of(np.max)


@stands_for(np.cumsum)
def _cumsum(a: Any) -> Any:
    a = np.asarray(a).flatten()
    sums = a.astype(np.sum(a).dtype)
    for n in tuple(range(1, len(sums))):
        sums[n] += sums[n - 1]
    return sums


@stands_for(np.roll)
def _roll(a: Any, shift: Any) -> Any:
    flat = np.asarray(a).flatten()
    return np.array([flat[(n - shift) % len(flat)] for n in range(len(flat))]).reshape(np.shape(a))


def _before(a: Any, b: Any) -> Any:
    """NumPy's order, in which NaN comes last."""
    return a < b or (b != b and a == a)


@stands_for(np.sort)
def _sort(a: Any) -> Any:
    a = np.array(a)
    (length,) = a.shape
    for n in range(1, length):
        for m in range(n, 0, -1):
            if _before(a[m], a[m - 1]):
                a[m], a[m - 1] = a[m - 1], a[m]
    return a


@stands_for(np.median)
def _median(a: Any) -> Any:
    a = np.sort(np.asarray(a).flatten())
    return np.mean(a[(len(a) - 1) // 2 : len(a) // 2 + 1]) if a[-1] == a[-1] else np.mean(a)


@stands_for(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: Any = "left") -> Any:
    a, v = np.asarray(a), np.asarray(v)
    low, high = 0, len(a)
    while low < high:
        middle = (low + high) // 2
        here = a[min(max(middle, 0), len(a) - 1)]  # which tells the host that it is in bounds
        if _before(here, v) if side == "left" else not _before(v, here):
            low = middle + 1
        else:
            high = middle
    return np.int64(low)


@stands_for(np.interp)
def _interp(x: Any, xp: Any, fp: Any) -> Any:
    x, xp, fp = np.float64(x), np.asarray(xp), np.asarray(fp)
    n = np.searchsorted(xp, x, "right") - 1
    if x != x:
        return x
    if n < 0 or n == len(xp) - 1 or xp[n] == x:
        return np.float64(fp[max(n, 0)])
    slope = (np.float64(fp[n + 1]) - fp[n]) / (np.float64(xp[n + 1]) - xp[n])
    return slope * (x - xp[n]) + fp[n]


@stands_for(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    x = np.asarray(x)
    y = np.zeros_like(x)
    for coefficient in np.asarray(p):
        y = y * x + coefficient
    return y


@stands_for(np.sinc)
def _sinc(x: Any) -> Any:
    x = math.pi * np.asarray(x)
    y = np.where(x, x, np.finfo(x.dtype).eps)
    return np.sin(y) / y


@stands_for(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: Any = 0.0) -> Any:
    x = np.asarray(x)
    if x.dtype.kind != "f" and x.dtype.kind != "c":
        return np.copy(x)
    return np.where(np.isnan(x), nan, np.clip(x, np.finfo(x.dtype).min, np.finfo(x.dtype).max))
