"""`scipy.signal`'s recursive filters, with CuPy's state.

SciPy's state holds partial sums. CuPy's holds the last inputs and then the last outputs, each with
the oldest first, so the two differ in length and in meaning.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


def lfilter(
    scipys: Callable[..., Any], b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None
) -> Any:
    if zi is None:
        return scipys(b, a, x, axis)
    dtype = np.result_type(b / a[0], a, x)
    x, zi = np.moveaxis(x, axis, -1), np.moveaxis(np.asarray(zi, dtype), axis, -1)
    inputs, outputs = np.split(zi, [len(b) - 1], -1)
    order = max(len(a), len(b)) - 1

    def sums(taps: Any, past: Any) -> Any:
        """What past values add to the next `order` outputs."""
        rest = np.zeros((*past.shape[:-1], order), dtype)
        unit = np.eye(1, order + 1, dtype=dtype)[0]
        return scipys(taps / a[0], unit, past, zi=rest)[1] if past.size else rest

    y, _ = scipys(b, a, x, zi=sums(b, inputs) - sums(a, outputs))
    state = np.concatenate([_latest(inputs, x), _latest(outputs, y)], -1)
    return np.moveaxis(y, -1, axis), np.moveaxis(state, -1, axis)


def lfiltic(_: object, b: Any, a: Any, y: Any, x: Any = None) -> Any:
    parts = [(past, len(taps) - 1) for past, taps in ((x, b), (y, a)) if past is not None]
    return np.concatenate([_latest(np.zeros(count), past[::-1]) for past, count in parts])


def lfilter_zi(_: object, b: Any, a: Any) -> Any:
    return np.concatenate([np.ones(len(b) - 1), np.full(len(a) - 1, b.sum() / a.sum())])


def sosfilt_zi(_: object, sos: Any) -> Any:
    levels = np.cumprod([1, *sos[:, :3].sum(1) / sos[:, 3:].sum(1)], dtype=sos.dtype)
    return np.stack([levels[:-1], levels[:-1], levels[1:], levels[1:]], 1)


def _latest(past: Any, new: Any) -> Any:
    """As many values as `past` has, once `new` has followed it."""
    count = past.shape[-1]
    joined = np.concatenate([past, new[..., max(new.shape[-1] - count, 0) :]], -1)
    return joined[..., joined.shape[-1] - count :]
