"""What a capture makes of copies from and to the host, which CuPy refuses to capture.

A host value that the function uploads is the same in every replay, since all that it was made
from has been checked. So it is uploaded once, beside the capture. A traced number in it is assigned
afterwards.
"""

from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from aiogpu._cuda.context import Context
from aiogpu._cuda.cupy.arrays import NUMBERS
from aiogpu._cuda.cupy.states import running
from aiogpu._cuda.graphs.numbers import dtype_of
from aiogpu._cuda.graphs.streams import captured_stream, outside_any_task
from aiogpu._cuda.streams import pop_stream, push_stream
from aiogpu._errors import Unreplayable
from aiogpu._patches import Function, Patches
from aiogpu._runtime.traced import Traced, is_traced

_GROUP = 8
_TRACED = 64  # elements of one array, each of which is a node of the graph
_ELEMENTS = NUMBERS | {Traced}


def install(patches: Patches, context: Context) -> None:
    def uploading(create: Function) -> Function:
        def array(obj: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
            if is_traced(obj):
                return create(cupy.full((), obj, dtype), dtype, *args, **kwargs)
            if not _is_on_the_host(obj) or (stream := captured_stream()) is None:
                return create(obj, dtype, *args, **kwargs)
            traced = dict(_traced_in(obj))
            if 0 < len(traced) <= _TRACED:
                obj = _with_values(obj)
            else:
                traced = {}
            push_stream(home := context.home(stream.place.device))
            try:
                with outside_any_task():
                    constant = create(obj, dtype, *args, **kwargs)
                    home.synchronize()
            finally:
                pop_stream(home)
            made = constant.copy("K")  # which the function is free to change
            for index, number in traced.items():
                made[(0,) * (made.ndim - np.ndim(obj)) + index] = number  # `ndmin` adds axes
            return made

        return array

    def with_host_indices(index: Function) -> Function:
        def call(array: Any, key: Any, *value: Any) -> Any:
            parts = key if type(key) is tuple else (key,)
            if any(map(_is_host_index, parts)) and running().capture:
                key = tuple(cupy.array(part) if _is_host_index(part) else part for part in parts)
            return index(array, key, *value)

        return call

    def with_a_mask(assign: Function) -> Function:
        """To assign one number through a mask, CuPy would read how many elements that selects."""

        def __setitem__(array: Any, key: Any, value: Any) -> None:
            is_one = np.isscalar(value) or (type(value) is cupy.ndarray and not value.ndim)
            is_a_mask = type(key) is cupy.ndarray and key.dtype == bool
            if is_one and is_a_mask and key.shape == array.shape[: key.ndim] and running().capture:
                assign(number := cupy.empty((), array.dtype), ..., value)
                mask = key.copy()[(..., *[None] * (array.ndim - key.ndim))]
                cupy.copyto(array, number, where=mask)
            else:
                assign(array, key, value)

        return __setitem__

    def in_groups(concatenate: Function) -> Function:
        """For many arrays of one dtype, CuPy would upload a table of their addresses."""

        def concatenate_method(tup: Any, axis: int, *args: Any, **kwargs: Any) -> Any:
            arrays = list(tup)
            if running().capture and len({getattr(a, "dtype", None) for a in arrays}) == 1:
                while len(arrays) > _GROUP:
                    starts = range(0, len(arrays), _GROUP)
                    arrays = [concatenate(arrays[n : n + _GROUP], axis) for n in starts]
            return concatenate(arrays, axis, *args, **kwargs)

        return concatenate_method

    def refusing(get: Function) -> Function:
        def get_(*args: Any, **kwargs: Any) -> Any:
            if captured_stream() is not None:
                raise Unreplayable("it reads an array's value on the host")
            return get(*args, **kwargs)

        return get_

    patches.wrap(cupy._core, "array", uploading)
    patches.wrap(cupy._core, "concatenate_method", in_groups)
    patches.wrap(cupy.ndarray, "__getitem__", with_host_indices)
    patches.wrap(cupy.ndarray, "__setitem__", with_host_indices)
    patches.wrap(cupy.ndarray, "__setitem__", with_a_mask)
    patches.wrap(cupy.ndarray, "get", refusing)


def _is_on_the_host(value: Any) -> bool:
    if isinstance(value, list | tuple | range):
        return all(type(item) in _ELEMENTS or _is_on_the_host(item) for item in value)
    return isinstance(value, np.ndarray)


def _traced_in(value: Any, index: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if is_traced(value):
        yield index, value
    elif type(value) in (list, tuple):
        for n, item in enumerate(value):
            yield from _traced_in(item, (*index, n))


def _with_values(value: Any) -> Any:
    if type(value) in (list, tuple):
        return [_with_values(item) for item in value]
    if not is_traced(value):
        return value
    dtype_of(value)  # holds the capture to it
    return value.value


def _is_host_index(part: Any) -> bool:
    if type(part) not in (list, np.ndarray) or not _is_on_the_host(part):
        return False
    host = np.asarray(part)
    return host.dtype.kind in "iu" and host.ndim > 0
