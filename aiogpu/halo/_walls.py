"""Fills what needs no other rank: ghost cells at walls, and halos that wrap round within a rank."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from aiogpu._compiler.ir import NUMBERS
from aiogpu.halo._copies import filler
from aiogpu.halo._launches import Repeated, batches
from aiogpu.halo._partition import Part, Ranges, replaced

Wall: TypeAlias = complex | Literal["mirror"] | None
Walls: TypeAlias = Wall | Mapping[tuple[int, int], Wall]

_SIDES = {0: 0, -1: 0, "low": 0, 1: 1, "high": 1}


def face(part: Part, axis: int, side: int | str) -> tuple[int, int]:
    """The axis counted from 0, and the side as 0 or 1."""
    ndim = len(part.axes)
    if not -ndim <= operator.index(axis) < ndim or side not in _SIDES:
        raise ValueError(
            f"there is no side {side!r} of axis {axis}: this grid has axes 0 to {ndim - 1}, "
            "each with side 0 below and side 1 above"
        )
    return axis % ndim, _SIDES[side]


def parse(part: Part, walls: Walls, fields: Sequence[Any]) -> dict[tuple[int, int], Any]:
    """The conditions at the walls that this rank has. It refuses the same on every rank."""
    if walls is None:
        return {}
    if isinstance(walls, Mapping):
        if not all(isinstance(key, tuple) and len(key) == 2 for key in walls):
            raise TypeError(
                f"walls= takes a dict by (axis, side), such as {{(0, 1): 0.0}}: {walls}"
            )
        chosen = {face(part, *key): wall for key, wall in walls.items()}
        if periodic := [axis for axis, _ in chosen if part.axes[axis].periodic]:
            raise ValueError(f"axis {periodic[0]} is periodic, so it has no wall")
    else:
        closed = [n for n, axis in enumerate(part.axes) if not axis.periodic]
        chosen = {(axis, side): walls for axis in closed for side in (0, 1)}
    for wall in chosen.values() if isinstance(walls, Mapping) else [walls]:
        _check(wall, fields)
    return {key: w for key, w in chosen.items() if w is not None and part.neighbour(*key) is None}


class Edges:
    """It takes one axis after another, over the whole of the others, as `numpy.pad` does."""

    def __init__(self, part: Part, wrapped: Sequence[bool]) -> None:
        self._axes = part.axes
        self._wrapped = wrapped
        largest = part.shape(tuple(int(not axis.periodic) for axis in part.axes))
        self._ranges = tuple(map(range, largest))
        self._copy = functools.cache(functools.partial(_copier, part, self._ranges))

    def fill(self, fields: Sequence[Any], walls: Mapping[tuple[int, int], Any]) -> None:
        for n, axis in enumerate(self._axes):
            if self._wrapped[n]:
                self._copy(n, (0, 1), "wrap")(fields)
            elif walls and axis.width:
                sides = {side: walls[n, side] for side in (0, 1) if (n, side) in walls}
                if mirrored := tuple(side for side, wall in sides.items() if isinstance(wall, str)):
                    self._copy(n, mirrored, "mirror")(fields)
                for side in sides.keys() - mirrored:
                    ndrange = _ends(self._ranges, n, axis.width, (side,))
                    kernel = filler(len(ndrange), n, "constant")
                    for batch in batches(len(fields)):
                        kernel(_batch(fields, batch), axis.width, 0, sides[side], ndrange=ndrange)


def _copier(part: Part, ranges: Ranges, axis: int, sides: tuple[int, ...], how: Any) -> Repeated:
    width, cells = part.axes[axis].width, part.shape(part.centred)[axis]
    kernel, ndrange = filler(len(ranges), axis, how), _ends(ranges, axis, width, sides)
    return Repeated(kernel, ndrange, lambda fields, n: (_batch(fields, n), width, cells, 0))


def _batch(fields: Sequence[Any], positions: range) -> tuple[Any, ...]:
    return tuple(fields[positions.start : positions.stop])


def _ends(ranges: Ranges, axis: int, width: int, sides: tuple[int, ...]) -> Ranges:
    return replaced(ranges, axis, range(sides[0] * width, (sides[-1] + 1) * width))


def _check(wall: Any, fields: Sequence[Any]) -> None:
    if wall is None or (isinstance(wall, str) and wall == "mirror"):
        return
    if not isinstance(wall, NUMBERS):
        raise ValueError(f'a wall is a number or "mirror", not {wall!r}: see grid.boundary() too')
    for dtype in {field.dtype for field in fields}:
        if not _holds(dtype, wall):
            raise ValueError(f"a field of {dtype} cannot hold the wall's value, {wall!r}")


def _holds(dtype: np.dtype[Any], value: Any) -> bool:
    if isinstance(value, complex | np.complexfloating) or dtype.kind in "fc":
        return dtype.kind == "c" or not isinstance(value, complex | np.complexfloating)
    if dtype.kind in "iu":
        return bool(np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value % 1 == 0)
    return value in ((0, 1) if dtype.kind == "b" else (0,))
