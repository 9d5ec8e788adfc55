"""Functions that give a view where they can and a copy where they cannot, and those that fill."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from aiogpu._cpu import adapters
from aiogpu._cpu.arrays import check_dtype, ndarray, view_of
from aiogpu._cpu.elementwise import assign
from aiogpu._cpu.operations import Operation
from aiogpu._cpu.refusals import refuse_mixture
from aiogpu._cpu.traits import Traits
from aiogpu._runtime.failures import Outcome

_astype = Operation(adapters.astype, Traits(np.ndarray.astype, "numpy"))
_flatten = Operation(np.ndarray.flatten, Traits(np.ndarray.flatten, "numpy"))
_empty_like = Operation(np.empty_like, Traits(np.empty_like, "numpy"))


class Conversion(Operation):
    """Calls `shortcut` if the first argument is a device array."""

    def __init__(self, function: Callable[..., Any], shortcut: Callable[..., Any]) -> None:
        super().__init__(function, Traits(function, "numpy"))
        self.shortcut = shortcut

    def start(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], launch: Outcome | None = None
    ) -> Any:
        kwargs.pop("blocking", None)  # CuPy's. The host's values are always read at once
        if kwargs:
            self.traits.rules.check((), kwargs)
        if args and type(args[0]) is ndarray:
            return self.shortcut(*args, **kwargs)
        if args and self.traits.takes_host:
            refuse_mixture(args[0])
            if hasattr(args[0], "__array__"):
                args = (host := np.asarray(args[0]), *args[1:])
                if len(args) < 3 and self.shortcut in (_array, _asarray) and not host.flags.forc:
                    kwargs.setdefault("order", "C")  # CuPy keeps no other order than Fortran's
        return super().start(args, kwargs, launch)


def _reshape(a: ndarray, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> ndarray:
    data = a._data
    if not copy:
        try:
            return view_of(a, data.reshape(shape, order=order, copy=False))
        except ValueError as error:
            if copy is False or "copy" not in str(error):
                raise
    by_columns = order in ("F", "f") or (order in ("A", "a") and data.flags.fnc)
    order = "F" if by_columns else "C"
    return _reshape(_astype(a, a.dtype, order), shape, order)


def _reshape_method(a: ndarray, /, *shape: Any, **options: Any) -> ndarray:
    if not shape:
        raise TypeError("reshape() takes exactly 1 argument (0 given)")
    return _reshape(a, shape[0] if len(shape) == 1 else shape, **options)


def _ravel(a: ndarray, order: Any = "C") -> ndarray:
    data, letter = a._data, (order or "C").upper()
    if letter == "K":
        data = data.transpose(np.argsort([-abs(stride) for stride in data.strides], stable=True))
    flags = data.flags
    if {"F": flags.f_contiguous, "A": flags.forc}.get(letter, flags.c_contiguous):
        return view_of(a, a._data.ravel(order))
    flat: ndarray = _flatten(a, order)
    return flat


def _array(
    a: ndarray,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    **_: Any,
) -> ndarray:
    if dtype is None and order in (None, "K") and not copy and not ndmin:
        return a
    layout = a._layout
    dtype = layout.dtype if dtype is None else np.dtype(dtype)
    check_dtype(dtype)
    if not copy:
        with contextlib.suppress(*([ValueError] if copy is None else [])):
            np.array(layout, dtype, copy=False, order=order)
            copy = False
    if copy is not False:
        a = _astype(a, dtype, order or "K")
    return a if layout.ndim >= ndmin else view_of(a, np.array(a._data, copy=False, ndmin=ndmin))


def _asarray(a: ndarray, dtype: Any = None, order: Any = None, **options: Any) -> ndarray:
    return _array(a, dtype, order=order, copy=options.get("copy"))


def _in_order(order: str) -> Callable[..., ndarray]:
    return lambda a, dtype=None, **_: _array(a, dtype, copy=None, order=order, ndmin=1)


def _astype_method(
    a: ndarray,
    /,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
    device: None = None,
) -> ndarray:
    check_dtype(dtype := np.dtype(dtype))
    if not copy and dtype == a.dtype:
        return _array(a, copy=None, order=order)
    converted: ndarray = _astype(a, dtype, order, casting)
    return converted


def _conjugate(function: Any) -> Callable[..., ndarray]:
    general = Operation(function, Traits(function, "numpy"))
    return lambda a: general(a) if a.dtype.kind == "c" else a


def _fill(a: ndarray, value: Any) -> None:
    if np.ndim(value):
        raise ValueError("fill() takes one value: write array[...] = values")
    if type(value) is ndarray:
        assign(a, value)
    else:
        (element := np.empty((), a.dtype)).fill(value)
        assign(a, element)


def _full_like(a: ndarray, fill_value: Any, *args: Any, **kwargs: Any) -> ndarray:
    result: ndarray = _empty_like(a, *args, **kwargs)
    on_device = type(fill_value) is ndarray
    assign(result, fill_value if on_device else np.array(fill_value).astype(result._data.dtype))
    return result


SHORTCUTS: dict[Any, Callable[..., Any]] = {
    np.array: _array,
    np.asanyarray: _asarray,
    np.asarray: _asarray,
    np.ascontiguousarray: _in_order("C"),
    np.asfortranarray: _in_order("F"),
    np.astype: _astype_method,
    np.full_like: _full_like,
    np.ones_like: lambda a, *args, **kwargs: _full_like(a, 1, *args, **kwargs),
    np.zeros_like: lambda a, *args, **kwargs: _full_like(a, 0, *args, **kwargs),
    np.ravel: _ravel,
    np.reshape: _reshape,
    np.ndarray.astype: _astype_method,
    np.ndarray.conj: _conjugate(np.ndarray.conj),
    np.ndarray.conjugate: _conjugate(np.ndarray.conjugate),
    np.ndarray.fill: _fill,
    np.ndarray.ravel: _ravel,
    np.ndarray.reshape: _reshape_method,
}
