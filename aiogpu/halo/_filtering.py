"""What a filter, a `roll` or a `pad` does to a field's halo.

Each makes up what lies beyond its array, so the outermost layers of its result are wrong.
"""

import functools
from collections.abc import Callable
from typing import Any

from aiogpu._runtime.blocks import Reach
from aiogpu._startup import runtime
from aiogpu.halo import _halos
from aiogpu.halo._halos import Halo, put, view_of
from aiogpu.halo._layers import COLOURS, Growth, Layers
from aiogpu.halo._planes import Effect
from aiogpu.halo._refusals import refusal

_TOO_FAR = (
    "a field as far as {:g} cells along axis {}, but has {} of the halo: "
    "pass a whole field of a Grid with a larger `width`, or what `await grid.gather(field)` gives"
)


def hear(name: str, array: Any, reach: Reach) -> Callable[[Any], Any] | None:
    """Gives a function for the call's result, if the array holds all of the cells."""
    halo, reads, cells = _halos.read_of(array)
    axes = halo.planes.layers.part.axes
    if len(reads) != 1 or tuple(map(len, reads[0].box)) != array.shape[: len(axes)]:
        return None
    for axis, used, owned in zip(axes, reads[0].box, cells, strict=True):
        if axis.divisible and (used.start > owned.start or used.stop < owned.stop):
            return None
    split = tuple(r if axis.divisible else (0, 0) for r, axis in zip(reach, axes, strict=False))
    if name == "pad":
        shape = tuple(size + sum(ends) for size, ends in zip(array.shape, reach, strict=True))
        return _padding(halo, reads[0], shape, split)
    return _filtering(halo, reads[0], array, split)


def _filtering(halo: Halo, read: Effect, array: Any, reach: Reach) -> Callable[[Any], Any]:
    for axis, sides in enumerate(zip(reach, read.growth, strict=True)):
        for far, has in zip(*sides, strict=True):
            if far > has:
                raise refusal("", _TOO_FAR.format(far, axis, has))
    reach = tuple((int(below), int(above)) for below, above in reach)
    halo.hear([(*view_of(array), False)], reach)
    stale = halo.planes.carried(halo.state, read._replace(growth=reach), ((0, 0),) * len(reach))
    return functools.partial(_right_within, halo.planes.layers, array.shape, reach, stale)


def _padding(halo: Halo, read: Effect, shape: Any, widths: Growth) -> Callable[[Any], Any]:
    planes, layers = halo.planes, halo.planes.layers
    if layers.fits(shape):
        stale = planes.carried(halo.state, read, read.growth)
        return functools.partial(_right_within, layers, shape, widths, stale)
    inner = tuple((max(layers.depth - a, 0), max(layers.depth - b, 0)) for a, b in widths)
    made_up = layers.within(((layers.depth,) * 2,) * len(inner)) & ~layers.within(inner)
    stale = made_up | planes.carried(halo.state, read, inner) | COLOURS
    return functools.partial(_halos.watch_a_temporary, layers, stale)


def _right_within(layers: Layers, shape: Any, margins: Growth, stale: int, result: Any) -> Any:
    """`stale` has the other layers that are wrong, since they come from ones that were."""
    if runtime().backend.has_a_shape(result) and result.shape == shape:
        if layers.fits(shape):
            block, ones = _halos.field_of(layers, result)
            put(block, block.watcher.state | stale * ones)
        if _halos.is_watched(result) and any(map(any, margins)):
            block, view = view_of(result[tuple(slice(a, -b or None) for a, b in margins)])
            before = block.watcher.state
            block.watcher.hear([(block, view, True)], ())
            put(block, block.watcher.state | before)  # that write has mended nothing
    return result
