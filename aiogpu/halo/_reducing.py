"""Tells whether a reduction runs along an axis of a grid that may be split."""

import math
from collections.abc import Callable
from typing import Any

from aiogpu._runtime.observers import KERNEL_OBSERVER
from aiogpu._runtime.reductions import ALONG_LINES, Axes
from aiogpu._runtime.watchers import unchanged
from aiogpu.halo._halos import inside, view_of
from aiogpu.halo._layers import Layers
from aiogpu.halo._refusals import users_line
from aiogpu.halo._shares import Share, is_a_field


def hear(name: str, operands: list[tuple[Any, Axes]], out: Any) -> Callable[[Any], Any]:
    if name in ALONG_LINES and operands:
        ((array, axes),) = operands
        step: Any = KERNEL_OBSERVER.get()
        if step is not None and step.is_first:
            lines = axes or ({0} if array.ndim == 1 else set())
            step.working_along(name, array, lines, name == "gradient")
        # Integers in a row may be places in a list of particles, which is each rank's own.
        gives_places = array.dtype.kind in "biu" or name == "argsort"
        if name == "gradient" or (gives_places and (axes is None or array.ndim == 1)):
            return unchanged
    found = [along for operand in operands if (along := _along(*operand))]
    # A matrix that is applied along a whole axis may happen to have the shape of a field.
    if found and all(axes & layers.splittable for layers, axes in found):
        return Share(found[0][0], users_line()).claim(out)
    return unchanged


def _along(array: Any, axes: Axes) -> tuple[Layers, set[int]] | None:
    """The array's grid and those of its axes that are combined, if we can tell."""
    layers, spanned = _spanned_by(array)
    if layers and axes is not None and len(axes) < array.ndim:
        is_aligned = array.ndim == len(spanned) and _has_the_grids_axes(layers, array)
        spanned = axes if is_aligned else set()
    return (layers, spanned) if layers and spanned else None


def _has_the_grids_axes(layers: Layers, array: Any) -> bool:
    """A table of particles has not, nor has a transposed view."""
    if not layers.spans_the_cells(array.shape):
        return False
    strides = [abs(step) for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
    fits = all(size <= most + 1 for size, most in zip(array.shape, layers.shape, strict=True))
    return fits and strides == sorted(strides, reverse=True)


def _spanned_by(array: Any) -> tuple[Layers | None, set[int]]:
    """Its grid, and the axes along which it holds all of this rank's cells."""
    block, view = view_of(array)
    if is_a_field(block):
        layers = block.watcher.planes.layers
        reads = block.watcher.planes.of_array(inside(block, view), False, None, ())
        spanned = layers.spanned_by(reads[0].box) if reads else set()
        return layers, {n for n in spanned if len(reads[0].box[n]) > 1}
    if (share := block.share) and not share.regions:
        cells = share.layers.part.cells
        if array.size >= math.prod(map(len, cells)):
            return share.layers, set(range(len(cells)))
    return None, set()
