"""Functions that combine elements along axes. Of a field, they see only this rank's cells."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from aiogpu._runtime.current import current
from aiogpu._runtime.watchers import unchanged

METHODS = "all any argmax argmin max mean min prod ptp std sum var"
SUMS = "nanprod nansum prod sum trapezoid"
ORDERS = "amax amin nanmax nanmin percentile ptp quantile"
PLACES = "argmax argmin nanargmax nanargmin"
MOMENTS = "average mean median nanmean nanmedian nanstd nanvar std var"
COMPARISONS = "allclose array_equal"
PRODUCTS = "dot inner tensordot vdot"
# These give a value for each element.
SCANS = "cumprod cumsum cumulative_prod cumulative_sum nancumprod nancumsum"
SORTS = "argsort sort"
FFTS = "fft fft2 fftn ifft ifft2 ifftn irfft irfft2 irfftn rfft rfft2 rfftn"
REAL_TRANSFORMS = "dct dctn dst dstn idct idctn idst idstn"
ALONG_LINES = frozenset(f"{SCANS} {SORTS} {FFTS} {REAL_TRANSFORMS} gradient unwrap".split())

Axes: TypeAlias = set[int] | None  # None if the array is flattened
_Finder: TypeAlias = Callable[[Sequence[Any], dict[str, Any]], list[Any]]
"""From a call's arguments to an `axis` for each operand in turn."""


def listener(name: str, operands: list[tuple[Any, Axes]], out: Any) -> Callable[[Any], Any]:
    """May refuse a call, and gives a function for its result. `halo` replaces it."""
    return unchanged


def heir(name: str, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> Callable[[Any], Any]:
    """Of a call that is about to be made. `out` is the array that it writes, if any."""
    try:
        operands = [
            (array, None if axis is None else {n % ndim for n in np.ravel(axis).tolist()})
            for array, axis in zip(args, _FINDERS[name](args, kwargs), strict=False)
            if (ndim := _ndim(array))
        ]
    except (LookupError, TypeError, ValueError):  # the function will say what is wrong
        operands = []
    return listener(name, operands, out)


def _ndim(value: Any) -> int:
    """0 unless it is an array whose shape is known, since to ask any other would wait."""
    backend = (current.state or current.find()).backend
    return value.ndim if backend.has_a_shape(value) else 0


def _axis(position: int, default: int | None = None) -> _Finder:
    return lambda args, kwargs: [
        args[position] if len(args) > position else kwargs.get("axis", kwargs.get("axes", default))
    ]


def _several_axes(position: int, count: int = 0) -> _Finder:
    """For a transform, whose sizes come before its axes."""

    def find(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        (axes,) = _axis(position)(args, kwargs)
        sizes = args[position - 1] if len(args) >= position else kwargs.get("s")
        last = count or (_ndim(args[0]) if sizes is None else np.size(sizes))
        return [range(-last, 0) if axes is None else axes]

    return find


def _product(second: int) -> _Finder:
    def find(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        only_scales = not (_ndim(args[0]) and _ndim(args[1]))
        return [] if only_scales else [-1, max(second, -_ndim(args[1]))]

    return find


def _gradient(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    axis = kwargs.get("axis")
    return [range(_ndim(args[0])) if axis is None else axis]


def _tensordot(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    (axes,) = _axis(2, 2)(args, kwargs)
    return list(axes) if np.iterable(axes) else [range(-axes, 0), range(axes)]


def _einsum(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    if not isinstance(args[0], str):
        return []
    inputs, arrow, kept = args[0].replace(" ", "").partition("->")
    summed = {c for c in inputs if (c not in kept if arrow else inputs.count(c) > 1)}
    axes: list[Any] = [()]
    for term in inputs.split(","):
        head, _, tail = term.partition("...")
        labels = (*enumerate(head), *enumerate(tail, -len(tail)))
        axes.append([n for n, label in labels if label in summed])
    return axes


def _table(rows: dict[str, _Finder]) -> dict[str, _Finder]:
    return {name: finder for names, finder in rows.items() for name in names.split()}


_FINDERS = _table(
    {  # a later row overrides an earlier one
        f"{METHODS} {SUMS} {ORDERS} {PLACES} {MOMENTS} {SCANS} count_nonzero": _axis(1),
        "norm percentile quantile": _axis(2),
        f"{COMPARISONS} vdot": lambda args, _: [None, None],
        "dot matmul __matmul__": _product(second=-2),
        "inner": _product(second=-1),
        "tensordot": _tensordot,
        "einsum": _einsum,
        "gradient": _gradient,
        SORTS: _axis(1, -1),
        "fft ifft irfft rfft unwrap": _axis(2, -1),
        "dct dst idct idst trapezoid": _axis(3, -1),
        "fft2 ifft2 irfft2 rfft2": _several_axes(2, count=2),
        "fftn ifftn irfftn rfftn": _several_axes(2),
        "dctn dstn idctn idstn": _several_axes(3),
    }
)
NAMES = frozenset(_FINDERS)
