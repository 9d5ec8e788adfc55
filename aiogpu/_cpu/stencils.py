"""Tells a grid of the shifted views that CuPy would take where NumPy makes one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from aiogpu._cpu.arrays import uses_of
from aiogpu._runtime import watchers
from aiogpu._runtime.blocks import Use


class _Pass(NamedTuple):
    axis: int
    reads: list[slice]
    write: slice | None  # the part of the result that is right
    result: int = 0


def _diff(a: Any, n: int = 1, axis: int = -1, *_: Any, **__: Any) -> list[_Pass]:
    return [_Pass(axis, [slice(n, None), slice(-n or None)], None)]


def _gradient(f: Any, *_: Any, axis: Any = None, **__: Any) -> list[_Pass]:
    axes = range(f.ndim) if axis is None else np.atleast_1d(axis)
    return [_Pass(n, [slice(2, None), slice(-2)], slice(1, -1), k) for k, n in enumerate(axes)]


_PASSES: dict[str, Callable[..., list[_Pass]]] = {
    "diff": _diff,
    "gradient": _gradient,
}
NAMES = _PASSES.keys()


def heir(name: str, args: Any, kwargs: Any, uses: list[Use]) -> Callable[[Any], Any]:
    """Tell of a call's reads. The function that this gives tells of its result."""
    try:
        passes = _PASSES[name](*args, **kwargs)
        reads = [use for each in passes for use in _uses(args[0], each.axis, each.reads, False)]
    except (TypeError, ValueError, IndexError, AttributeError):  # NumPy has the last word on those
        watchers.tell(uses, watchers.UNBOUNDED)
        return watchers.heir(uses)
    watchers.tell(reads)
    inherit = watchers.heir(reads or uses)

    def finish(result: Any) -> Any:
        arrays = inherit(result) if type(result) in (tuple, list) else [inherit(result)]
        for axis, parts, write, n in passes:
            if write:
                right = _uses(arrays[n], axis, [write], True)
                watchers.tell(watchers.partly(right) + _uses(args[0], axis, parts, False))
        return result

    return finish


def _uses(array: Any, axis: int, parts: list[slice], write: bool) -> list[Use]:
    before = (slice(None),) * range(array.ndim)[axis]
    return uses_of([array[(*before, part)] for part in parts], write)
