"""Tells whether a reduction runs along an axis of a grid that may be split."""

import math
import weakref
from collections.abc import Collection
from typing import Any

from aiogpu._startup import runtime
from aiogpu.halo._halos import inside, view_of
from aiogpu.halo._layers import Layers
from aiogpu.halo._refusals import users_line
from aiogpu.halo._shares import Share, is_a_field

_grids: dict[int, tuple[Layers, frozenset[int]]] = {}  # the live ones


def add(grid: object, layers: Layers, splittable: frozenset[int]) -> None:
    _grids[id(grid)] = layers, splittable
    weakref.finalize(grid, _grids.pop, id(grid))


def hear(array: Any, axes: Collection[int] | None, result: Any) -> None:
    if not (runtime().backend.has_a_shape(array) and array.ndim):
        return
    layers, spanned = _spanned_by(array)
    if layers is None:
        return
    if axes is not None:
        if not (array.ndim == len(spanned) and _has_the_grids_axes(layers, array)):
            return
        spanned = {axis % array.ndim for axis in axes}
    # On one rank, grids that differ only in `parts=` share their layers.
    splittable = [split for theirs, split in list(_grids.values()) if theirs is layers]
    if splittable and spanned.intersection(*splittable):
        Share(layers, users_line()).give(result)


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
    if share := block.share:
        cells = share.layers.part.cells
        if array.size >= math.prod(map(len, cells)):
            return share.layers, set(range(len(cells)))
    return None, set()
