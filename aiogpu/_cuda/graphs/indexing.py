"""Lets an index change from one replay to the next, as `step` does in `energies[step] = e`."""

from typing import Any

import cupy
import numpy as np

from aiogpu._cuda.cupy.arrays import block_of
from aiogpu._cuda.cupy.states import running
from aiogpu._patches import Function, Patches
from aiogpu._runtime.layouts import is_basic_index
from aiogpu._runtime.recording import Recording
from aiogpu._runtime.traced import Traced, follow, frozen, is_traced


def install(patches: Patches, recording: Recording) -> None:
    def getting(get: Function) -> Function:
        def __getitem__(array: Any, key: Any) -> Any:
            if (found := _along_an_axis(array, key)) is None:
                return get(array, _frozen(key))
            rows, index = found
            copy, state = rows.take(recording.slot(np.int64, index), axis=0), running()
            assert state.capture
            state.close()  # or the tracker would pass over the next writes
            state.capture.copied_for_a_view(block_of(array), block_of(copy), index)
            return copy

        return __getitem__

    def assigning(assign: Function) -> Function:
        def __setitem__(array: Any, key: Any, value: Any) -> None:
            is_array = isinstance(value, cupy.ndarray)
            if not (is_array or np.isscalar(value)) or not (found := _along_an_axis(array, key)):
                return assign(array, _frozen(key), value)  # type: ignore[no-any-return]
            rows, index = found
            row = value
            if not is_array or value.dtype != array.dtype or block_of(value) is block_of(array):
                assign(row := cupy.empty(rows.shape[1:], array.dtype), ..., value)
            assign(rows, recording.slot(np.int64, index), row)

        return __setitem__

    patches.wrap(cupy.ndarray, "__getitem__", getting)
    patches.wrap(cupy.ndarray, "__setitem__", assigning)


def _along_an_axis(array: Any, key: Any) -> tuple[Any, Traced] | None:
    """If one plain index is traced: a view whose first axis that one runs along, and the index."""
    parts = key if type(key) is tuple else (key,)
    traced = [n for n, part in enumerate(parts) if is_traced(part)]
    if len(traced) != 1 or type(array) is not cupy.ndarray or running().depth:
        return None
    before, index, after = parts[: traced[0]], parts[traced[0]], parts[traced[0] + 1 :]
    if not isinstance(index.value, int | np.integer) or not is_basic_index((*before, *after)):
        return None
    view = array[(*before, slice(None), *after)]
    if any(part is ... for part in before):
        axis = -1 - _axes_made_by(after)
    else:
        axis = _axes_made_by(before)
    rows = cupy.moveaxis(view, axis, 0)
    return (rows, index) if rows.size and follow(_is_inside, index, len(rows)) else None


def _axes_made_by(parts: tuple[Any, ...]) -> int:
    return sum(part is None or type(part) is slice for part in parts)


def _is_inside(index: int, size: int) -> bool:
    return bool(-size <= index < size)


def _frozen(key: Any) -> Any:
    return tuple(map(frozen, key)) if type(key) is tuple else frozen(key)
