"""Makes NumPy's and SciPy's functions answer as CuPy's do, where the two differ."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from aiogpu._cpu import pool
from aiogpu._cpu.jobs import BRIEF
from aiogpu._cpu.names import words

Function: TypeAlias = Callable[..., Any]

_TAKE_A_DTYPE = words("integers randint random standard_exponential standard_gamma standard_normal")
_BELOW_ONE = words("rand random random_sample")


def adapted(function: Function) -> Function:
    adapter = _ADAPTERS.get(getattr(function, "__name__", ""))
    return function if adapter is None else functools.partial(adapter, function)


def _as_array(function: Function, *args: Any, **kwargs: Any) -> Any:
    """NumPy gives a Python number, where CuPy gives an array and need not wait."""
    result = function(*args, **kwargs)
    return np.array(result) if type(result) in (bool, int, float) else result


def _copied(function: Function, *args: Any, **kwargs: Any) -> Any:
    """NumPy gives a read-only view."""
    return np.require(function(*args, **kwargs), requirements="W")


def _stable(function: Function, a: Any, axis: Any = -1, kind: Any = None) -> Any:
    """CuPy keeps equal elements in their order."""
    return function(a, axis, kind or "stable")


def _on_the_host(function: Function, *args: Any, **kwargs: Any) -> Any:
    """CuPy's positions are the host's integers."""
    found = function(*args, **kwargs)
    if type(found) is tuple:
        return tuple(map(int, found))
    return [tuple(map(int, position)) for position in found]


_ADAPTERS: dict[str, Function] = {
    **dict.fromkeys(words("allclose array_equal array_equiv count_nonzero matrix_rank"), _as_array),
    **dict.fromkeys(words("maximum_position minimum_position"), _on_the_host),
    "argsort": _stable,
    "diag": _copied,
}


def drawing(method: Any) -> Function:
    """A random generator's method. CuPy's take a dtype, and never give Python's numbers."""
    name = method.__name__
    is_new = isinstance(method.__self__, np.random.Generator)
    converts = name != "randint" and not (is_new and name in _TAKE_A_DTYPE)

    def draw(*args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.pop("dtype", None) if converts else None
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
