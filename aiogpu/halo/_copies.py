"""The kernels that copy halos. Each handles all fields in one launch, whatever their shapes."""

import functools
from typing import Any

import aiogpu
from aiogpu import lang

_AXES = (0, 1, 2)
_LATER_AXES = (6, 5, 4, 3, 2, 1)  # of components, the last first


@functools.cache
def packer(ndim: int, packs: bool) -> aiogpu.Kernel:
    """Copies fields to a buffer, or back. A table's columns have a point, and its place there."""

    def copy_messages(buffer: Any, table: Any, field: Any, first: int) -> None:
        n = lang.index()
        if n < table.shape[1]:
            point: Any = ()
            for axis in _AXES:
                if axis < ndim:
                    point = (*point, table[axis, n])
            place = table[ndim, n] + first
            for c in range(_count(field, ndim)):
                if packs:
                    buffer[place + c] = field[point + _component(field, ndim, c)]
                else:
                    field[point + _component(field, ndim, c)] = buffer[place + c]

    copy_messages.__name__ = "pack_halos" if packs else "unpack_halos"
    return aiogpu.kernel(check_bounds=False)(copy_messages)


@functools.cache
def filler(ndim: int, along: int, mirrors: bool) -> aiogpu.Kernel:
    """Fills the ends of an axis from within the same array: mirrored, or from the other end.

    The index `along` it counts the points of the lower end, and then those of the upper.
    """

    def fill_halos(field: Any, width: int, cells: int) -> None:
        index = lang.index() if ndim > 1 else (lang.index(),)
        k, size = index[along], field.shape[along]
        target = k if k < width else size - 2 * width + k
        if not mirrors:
            source = size - 2 * width + k if k < width else k
        elif k < width:
            source = 2 * width - 1 - k + (size - cells)  # a staggered field has a point on the wall
        else:
            source = cells - 1 - k
        inside = True
        for axis in _AXES:
            if axis < ndim:
                inside = inside and index[axis] < field.shape[axis]
        if inside:
            for c in range(_count(field, ndim)):
                component = _component(field, ndim, c)
                value = field[_moved(index, along, source) + component]
                field[_moved(index, along, target) + component] = value

    return aiogpu.kernel(check_bounds=False)(fill_halos)


def _moved(index: Any, along: int, to: Any) -> Any:
    point: Any = ()
    for axis in _AXES:
        if axis < len(index):
            point = (*point, to if axis == along else index[axis])
    return point


def _count(field: Any, ndim: int) -> Any:
    count = 1
    for axis in _LATER_AXES:
        if ndim <= axis < field.ndim:
            count = count * field.shape[axis]
    return count


def _component(field: Any, ndim: int, number: Any) -> Any:
    index: Any = ()
    for axis in _LATER_AXES:
        if ndim <= axis < field.ndim:
            index = (number if axis == ndim else number % field.shape[axis], *index)
            number = number // field.shape[axis]
    return index
