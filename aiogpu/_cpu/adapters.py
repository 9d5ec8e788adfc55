"""Makes NumPy's and SciPy's functions answer as CuPy's do, where the two differ."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from aiogpu._cpu import filters, pool
from aiogpu._cpu.jobs import BRIEF
from aiogpu._cpu.names import words

Function: TypeAlias = Callable[..., Any]

_TAKE_A_DTYPE = words("integers randint random standard_exponential standard_gamma standard_normal")
_BELOW_ONE = words("rand random random_sample")
_POWERS: dict[float, Function] = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal}
_LONG_ROW = 512  # elements, from which a stable sort is slower than a quick one and its repair


def adapted(function: Function) -> Function:
    is_ndimages = "ndimage" in (getattr(function, "__module__", None) or "")
    adapter = (_NDIMAGES if is_ndimages else _ADAPTERS).get(getattr(function, "__name__", ""))
    return function if adapter is None else functools.partial(adapter, function)


def _as_array(function: Function, *args: Any, **kwargs: Any) -> Any:
    """NumPy gives a Python number, where CuPy gives an array and need not wait."""
    result = function(*args, **kwargs)
    return np.array(result) if type(result) in (bool, int, float) else result


def _unwrap(function: Function, p: Any, *args: Any, **kwargs: Any) -> Any:
    """CuPy keeps the array's layout, and NumPy 2.6 does not."""
    result = function(p, *args, **kwargs)
    alike = np.empty_like(p, result.dtype)
    if alike.strides == result.strides:
        return result
    alike[...] = result
    return alike


def _copied(function: Function, *args: Any, **kwargs: Any) -> Any:
    """NumPy gives a read-only view."""
    return np.require(function(*args, **kwargs), requirements="W")


def _stable(function: Function, a: Any, axis: Any = -1, kind: Any = None) -> Any:
    """CuPy keeps equal elements in their order."""
    if axis is None or not a.ndim:
        a, axis = a.ravel(), -1 if axis is None else axis
    rows = a.swapaxes(axis, -1)
    if a.itemsize <= 2 or a.dtype.kind == "c" or not _LONG_ROW <= rows.shape[-1] < 1 << 31:
        return function(a, axis, "stable")
    order = rows.argsort()
    ranked = np.take_along_axis(rows, order, -1)
    before = ranked[..., :-1]
    rises = (ranked[..., 1:] != before) & (before == before)  # NaNs come last, and are all equal
    if not rises.all():  # sort again, by rank and then by position
        order[..., 1:] |= rises.cumsum(-1) << 32
        order.sort()
        order &= (1 << 32) - 1
    return order.swapaxes(axis, -1)


def _sorted(function: Function, x: Any) -> Any:
    return np.sort(function(x))


def _power(function: Function, base: Any, exponent: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the short ways that NumPy's `**` takes."""
    is_inexact = type(base) is np.ndarray and base.dtype.kind in "fc"
    if is_inexact and type(exponent) in (int, float) and exponent in _POWERS:
        return _POWERS[exponent](base, *args, **kwargs)
    return function(base, exponent, *args, **kwargs)


def _histogram(
    function: Function,
    a: Any,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Any = None,
) -> Any:
    """CuPy adds weights in 64 bits. A call that gave `bins` itself back could not be queued."""
    if weights is not None:
        weights = weights.astype({"f": float, "c": complex}.get(weights.dtype.kind, int))
    counts, edges = function(a, bins, range, density, weights)
    return counts, edges.copy()


def _wrapping(function: Function, *args: Any, **kwargs: Any) -> Any:
    """CuPy's default `mode`."""
    before_mode = 3 if function.__name__ == "put" else 2
    return function(*args, **(kwargs if len(args) > before_mode else {"mode": "wrap"} | kwargs))


def saturated(data: Any, dtype: np.dtype[Any]) -> Any:
    """`data`, ready to be cast as a GPU does it: floats saturate at 32 or 64 bits, and then wrap.

    What NumPy makes of a float that the type cannot hold depends on the processor.
    """
    if dtype.kind not in "iu" or type(data) is not np.ndarray or data.dtype.kind != "f":
        return data
    wide = np.dtype(f"{dtype.kind}{max(dtype.itemsize, 4)}")
    least, most, half = np.iinfo(wide).min, np.iinfo(wide).max, 1 << 8 * wide.itemsize - 1
    if not data.size or (least <= float(data.min()) and float(data.max()) < half):
        return data
    with np.errstate(invalid="ignore"):
        result = data.astype(wide)
    nan = (least or half) if 8 in (data.itemsize, wide.itemsize) else 0
    np.copyto(result, least, where=data <= np.float64(least))
    np.copyto(result, most, where=data >= np.float64(most))
    np.copyto(result, nan, where=np.isnan(data))
    return result


def astype(a: Any, dtype: np.dtype[Any], order: Any, casting: Any = "unsafe") -> Any:
    if a.dtype.kind == "f" and dtype.kind == "i" and dtype.itemsize >= 4:
        # For these the processor says if a value does not fit, which saves looking for one.
        with contextlib.suppress(FloatingPointError), np.errstate(invalid="raise"):
            return a.astype(dtype, order, casting)
    return (saturated(a, dtype) if casting == "unsafe" else a).astype(dtype, order, casting)


def _setitem(function: Function, a: Any, key: Any, value: Any) -> None:
    function(a, key, saturated(value, a.dtype))


def _on_the_host(function: Function, *args: Any, **kwargs: Any) -> Any:
    """CuPy's positions are the host's integers."""
    found = function(*args, **kwargs)
    if type(found) is tuple:
        return tuple(map(int, found))
    return [tuple(map(int, position)) for position in found]


_NDIMAGES = dict.fromkeys(words("maximum_position minimum_position"), _on_the_host)
_ADAPTERS: dict[str, Function] = {
    **dict.fromkeys(words("allclose array_equal array_equiv count_nonzero matrix_rank"), _as_array),
    **dict.fromkeys(words("put ravel_multi_index"), _wrapping),
    **{name: getattr(filters, name) for name in words("lfilter lfilter_zi lfiltic sosfilt_zi")},
    "argsort": _stable,
    "diag": _copied,
    "histogram": _histogram,
    "power": _power,
    "setitem": _setitem,
    "unique_values": _sorted,
    "unwrap": _unwrap,
}


def drawing(method: Any) -> Function:
    """A random generator's method. CuPy's take a dtype, and never give Python's numbers."""
    name = method.__name__
    is_new = isinstance(method.__self__, np.random.Generator)
    converts = name != "randint" and not (is_new and name in _TAKE_A_DTYPE)

    def draw(*args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.pop("dtype", None) if converts else None
        if converts and args and isinstance(args[-1], str | type | np.dtype):
            args, dtype = args[:-1], args[-1]
        result = _as_array(method, *args, **kwargs)
        if dtype is None:
            return result
        result = result.astype(dtype, copy=False)
        if name in _BELOW_ONE:  # rounding must not reach it
            np.minimum(result, 1 - np.finfo(dtype).epsneg, out=result)
        return result

    return draw


def transforming(numpys: Any, scipys: Any) -> Function:
    """SciPy's FFT in NumPy's place, which holds the GIL for few rows and so stops the loop."""
    keeps_layout = numpys.__name__.removeprefix("i").startswith("fft")

    @functools.wraps(numpys)
    def transform(a: Any, *args: Any, **kwargs: Any) -> Any:
        if keeps_layout and type(a) is np.ndarray and a.dtype.kind == "c" and a.size > BRIEF:
            # A copy into a buffer that has been used before costs less than fresh pages do.
            return scipys(pool.copy(a, a.dtype), *args, **kwargs, overwrite_x=True)
        return scipys(a, *args, **kwargs)

    return transform
