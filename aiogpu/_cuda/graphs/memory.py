"""Where a graph's stand-ins and results lie, and the cheapest way to copy them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy

from aiogpu._cuda.cupy.arrays import data_of
from aiogpu._runtime.layouts import bounds

_ALIGNMENT = 16  # bytes, of the widest element


class Span(NamedTuple):
    """The bytes from an array's lowest to its highest."""

    start: int  # from its first element's address, and so never positive
    nbytes: int


def span_of(array: Any) -> Span:
    low, high = bounds((0, array.shape, array.strides, array.itemsize))
    return Span(low, high - low)


def view(array: Any, offset: int, dtype: Any, shape: Any, strides: Any) -> Any:
    return cupy.ndarray(shape, dtype, data_of(array) + offset, strides)


def without_repeats(array: Any) -> Any:
    """A broadcast array's elements, each once."""
    axes = [
        (size, stride) for size, stride in zip(array.shape, array.strides, strict=True) if stride
    ]
    return view(array, 0, array.dtype, [size for size, _ in axes], [stride for _, stride in axes])


def is_dense(array: Any) -> bool:
    """Whether its span holds its own elements and nothing else."""
    step = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if stride and size > 1:
            if stride != step:
                return False
            step *= size
    return True


class Results:
    """Those outputs that lie in one block. Their copies share memory as they do."""

    def __init__(self, positions: list[int], arrays: Sequence[Any]) -> None:
        self.positions = positions
        starts = [data_of(array).ptr for array in arrays]
        spans = [span_of(array) for array in arrays]
        low = min(start + span.start for start, span in zip(starts, spans, strict=True))
        high = max(start + sum(span) for start, span in zip(starts, spans, strict=True))
        first = arrays[0]
        self.is_plain = len(arrays) == 1 and first.strides == _c_strides(first)
        self.address = low if self.is_plain else low - low % _ALIGNMENT
        self.nbytes = high - self.address if first.size else 0
        self.shape = first.shape if self.is_plain else (self.nbytes,)
        self.dtype = first.dtype if self.is_plain else cupy.dtype("uint8")
        self.views = [
            (start - self.address if array.size else 0, array.dtype, array.shape, array.strides)
            for start, array in zip(starts, arrays, strict=True)
        ]


def _c_strides(array: Any) -> tuple[int, ...]:
    strides = [array.itemsize]
    for size in array.shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return tuple(strides[: array.ndim])
