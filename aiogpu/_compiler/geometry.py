"""Checks a launch's `ndrange` and `group`."""

import math
import operator
from typing import Any

GROUP_LIMIT = 1024  # items, as on a GPU
MOST_AXES = 5
_DEFAULT_GROUPS = {1: (256,), 2: (16, 16), 3: (4, 8, 8), 4: (1, 4, 8, 8), 5: (1, 1, 4, 8, 8)}
_ITEM_LIMIT = 2**38


def ranges_of(ndrange: Any) -> tuple[range, ...]:
    if ndrange is None:
        raise TypeError("a kernel that is given no array needs ndrange=")
    try:
        ranges = (
            tuple(map(_range, ndrange))
            if isinstance(ndrange, (tuple, list))
            else (_range(ndrange),)
        )
    except TypeError:
        raise TypeError(
            f"ndrange takes an int, a shape, or a range or slice for each axis, not {ndrange!r}"
        ) from None
    if len(ranges) > MOST_AXES:
        raise ValueError(f"ndrange takes 0 to {MOST_AXES} axes, not {len(ranges)}")
    items = 1
    for axis in ranges:
        if abs(axis.start) | abs(axis.stop) | abs(axis.step) >= 2**62:
            raise ValueError(f"ndrange {ndrange!r} has an index of more than 2**62")
        items *= len(axis)
    if items > _ITEM_LIMIT:
        raise ValueError(f"ndrange {ndrange!r} has more than 2**38 items")
    return ranges


def _range(axis: Any) -> range:
    if isinstance(axis, range):
        return axis
    if not isinstance(axis, slice):
        if operator.index(axis) < 0:
            raise ValueError(f"ndrange takes sizes of 0 or more, not {axis}")
        return range(axis)
    found = range(axis.start or 0, axis.stop, 1 if axis.step is None else axis.step)
    if min(found.start, found.stop) < 0 or (found.step < 0 and axis.start is None):
        raise ValueError(
            f"ndrange has no array to count from the end of: {axis} needs real indices"
        )
    return found


def group_of(group: Any, ndim: int) -> tuple[int, ...]:
    """A range with no axes is run as one with one item."""
    if group is None:
        return _DEFAULT_GROUPS.get(ndim, (1,))
    try:
        sizes = tuple(map(operator.index, group if isinstance(group, tuple | list) else [group]))
    except TypeError:
        raise TypeError(f"group takes an int or a shape, not {group!r}") from None
    if len(sizes) != ndim or min(sizes, default=1) < 1:
        raise ValueError(f"group needs a positive size for each of the {ndim} axes, not {group!r}")
    if math.prod(sizes) > GROUP_LIMIT:
        raise ValueError(f"a group of {group!r} is too large: it may have {GROUP_LIMIT} items")
    return sizes or (1,)


def hashable(given: Any) -> Any:
    """An `ndrange` or a `group`, as part of a key."""
    if type(given) is slice:
        return slice, given.start, given.stop, given.step
    return tuple(map(hashable, given)) if isinstance(given, (tuple, list)) else given
