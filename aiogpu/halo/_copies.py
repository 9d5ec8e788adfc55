"""The kernels that copy halos. Each handles all fields in one launch, whatever their shapes."""

import functools
from typing import Any, Literal

import numpy as np

import aiogpu
from aiogpu import lang


@functools.cache
def packer(ndim: int, packs: bool, by_rows: bool) -> aiogpu.Kernel:
    """Copies fields to a buffer, or back.

    A table's columns have a point, and its place there. `by_rows`, that point begins a row, and
    they also have its length and the distance between its points' places.
    """

    def copy_messages(groups: Any) -> None:
        n = lang.index()
        for buffer, table, fields in groups:
            if n < table.shape[1]:
                row = tuple(table[axis, n] for axis in range(ndim - 1))
                first, place = np.int64(table[ndim - 1, n]), np.int64(table[ndim, n])
                length, step = (table[ndim + 1, n], table[ndim + 2, n]) if by_rows else (1, 0)
                for field in fields:
                    for c in _numbers(field.shape[ndim:]):
                        component = _unravel(c, field.shape[ndim:])
                        for k in range(length) if by_rows else (0,):
                            if packs:
                                buffer[place + k * step] = field[(*row, first + k, *component)]
                            else:
                                field[(*row, first + k, *component)] = buffer[place + k * step]
                        place += 1

    copy_messages.__name__ = "pack_halos" if packs else "unpack_halos"
    return aiogpu.kernel(check_bounds=False)(copy_messages)


@functools.cache
def filler(ndim: int, along: int, how: Literal["wrap", "mirror", "constant"]) -> aiogpu.Kernel:
    """Fills the ends of an axis: from its other end, from the points inside, or with a value.

    The index `along` it counts the points of the lower end, and then those of the upper.
    """

    def fill_halos(fields: Any, width: int, cells: int, value: Any) -> None:
        index = lang.index() if ndim > 1 else (lang.index(),)
        before, k, after = index[:along], index[along], index[along + 1 :]
        for field in fields:
            size = field.shape[along]
            target = k if k < width else size - 2 * width + k
            if how == "wrap":
                source = size - 2 * width + k if k < width else k
            else:  # a staggered field has a point more than there are cells, on the wall
                source = size - cells + 2 * width - 1 - k if k < width else cells - 1 - k
            if all(index[axis] < field.shape[axis] for axis in range(ndim)):
                for c in _numbers(field.shape[ndim:]):
                    rest = after + _unravel(c, field.shape[ndim:])
                    if how == "constant":
                        field[(*before, target, *rest)] = value
                    else:
                        field[(*before, target, *rest)] = field[(*before, source, *rest)]

    return aiogpu.kernel(check_bounds=False)(fill_halos)


def _numbers(shape: Any) -> Any:
    """Of the components. A loop over a tuple is unrolled, which lets the CPU run it at once."""
    count = 1
    for size in shape:
        count *= size
    return range(count) if len(shape) else (0,)


def _unravel(number: Any, shape: Any) -> Any:
    index: Any = ()
    for size in reversed(shape[1:]):
        number, index = number // size, (number % size, *index)
    return (number, *index) if len(shape) else ()
