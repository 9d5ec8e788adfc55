"""Lets an index change from one replay to the next, as in `energies[n]` or `data[n : n + 32]`."""

from typing import Any, NamedTuple

import cupy
import numpy as np

from aiogpu._cuda.cupy.arrays import block_of
from aiogpu._cuda.cupy.states import running
from aiogpu._patches import Function, Patches
from aiogpu._runtime.layouts import is_basic_index
from aiogpu._runtime.recording import Recording
from aiogpu._runtime.traced import Traced, follow, frozen, is_traced


class _Moving(NamedTuple):
    """A key that selects `length` items along one axis of a view, or with None a single one."""

    view: Any
    axis: int
    start: Traced
    length: int | None

    def indices(self, recording: Recording) -> Any:
        start = recording.slot(np.int64, self.start)
        return start if self.length is None else start + cupy.arange(self.length)

    def shape(self) -> tuple[int, ...]:
        shape, kept = self.view.shape, () if self.length is None else (self.length,)
        return *shape[: self.axis], *kept, *shape[self.axis + 1 :]


def install(patches: Patches, recording: Recording) -> None:
    def getting(get: Function) -> Function:
        def __getitem__(array: Any, key: Any) -> Any:
            if (moving := _along_an_axis(array, key)) is None:
                return get(array, _frozen(key))
            copy, state = moving.view.take(moving.indices(recording), moving.axis), running()
            assert state.capture
            state.close()  # or the tracker would pass over the next writes
            state.capture.copied_for_a_view(block_of(array), block_of(copy), moving.start)
            return copy

        return __getitem__

    def assigning(assign: Function) -> Function:
        def __setitem__(array: Any, key: Any, value: Any) -> None:
            is_array = isinstance(value, cupy.ndarray)
            if not (is_array or np.isscalar(value)) or not (moving := _along_an_axis(array, key)):
                return assign(array, _frozen(key), value)  # type: ignore[no-any-return]
            part = value
            if not is_array or value.dtype != array.dtype or block_of(value) is block_of(array):
                assign(part := cupy.empty(moving.shape(), array.dtype), ..., value)
            assign(moving.view, (*[slice(None)] * moving.axis, moving.indices(recording)), part)

        return __setitem__

    patches.wrap(cupy.ndarray, "__getitem__", getting)
    patches.wrap(cupy.ndarray, "__setitem__", assigning)


def _along_an_axis(array: Any, key: Any) -> _Moving | None:
    """If one plain index, or the start of one slice, is traced."""
    parts = key if type(key) is tuple else (key,)
    traced = [n for n, p in enumerate(parts) if is_traced(p.start if type(p) is slice else p)]
    if len(traced) != 1 or type(array) is not cupy.ndarray or running().depth:
        return None
    before, index, after = parts[: traced[0]], parts[traced[0]], parts[traced[0] + 1 :]
    if not is_basic_index((*before, *after)):
        return None
    view = array[(*before, slice(None), *after)]
    if any(part is ... for part in before):
        axis = view.ndim - 1 - _axes_made_by(after)
    else:
        axis = _axes_made_by(before)
    size = view.shape[axis]
    if type(index) is not slice:
        is_plain = isinstance(index.value, int | np.integer) and view.size
        is_inside = is_plain and follow(_is_inside, index, size)
        return _Moving(view, axis, index, None) if is_inside else None
    if index.step is not None or index.stop is None or not view.size:
        return None
    start, length = follow(_window, index.start, index.stop, size)
    # Only the start can change. Comparing the length holds the capture to it.
    count = length.value if type(length) is Traced else length
    return _Moving(view, axis, start, count) if length == count > 0 and is_traced(start) else None


def _window(start: int, stop: int, size: int) -> tuple[int, int]:
    start, stop, _ = slice(start, stop).indices(size)
    return start, stop - start


def _axes_made_by(parts: tuple[Any, ...]) -> int:
    return sum(part is None or type(part) is slice for part in parts)


def _is_inside(index: int, size: int) -> bool:
    return bool(-size <= index < size)


def _frozen(key: Any) -> Any:
    return tuple(map(frozen, key)) if type(key) is tuple else frozen(key)
