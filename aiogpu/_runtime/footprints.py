"""Which elements of its arguments a kernel or a transfer uses."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from aiogpu._compiler.ir import Layout
from aiogpu._runtime.backend import Backend
from aiogpu._runtime.blocks import Use


class Footprint:
    """A box of the elements of one argument, and whether they are written."""

    __slots__ = ("position", "write", "offset", "layout", "nbytes")

    def __init__(self, position: int, layout: Layout, box: tuple[slice, ...], write: bool) -> None:
        self.position = position
        self.write = write
        dtype, sizes, strides, _ = layout
        offset, nbytes, shape, steps = 0, dtype.itemsize, [], []
        for n, part in enumerate(box):
            axis, stride = range(sizes[n])[part], strides[n]
            offset += axis.start * stride
            nbytes *= len(axis)
            shape.append(len(axis))
            steps.append(axis.step * stride)
        self.offset, self.nbytes = offset, nbytes
        self.layout = tuple(shape), tuple(steps), dtype.itemsize


@functools.lru_cache(1024)
def whole(position: int, layout: tuple[Any, ...], write: bool) -> Footprint:
    """The footprint of a transfer."""
    return Footprint(position, Layout(*layout), (slice(None),) * len(layout[1]), write)


def uses_of(
    footprints: Sequence[Footprint], addresses: Sequence[Any], blocks: Sequence[Any]
) -> list[Use]:
    """Place footprints in memory. The other two lists are from `Backend.describe`."""
    uses: list[Use] = []
    for footprint in footprints:
        block = blocks[footprint.position]
        if footprint.nbytes == block.size:
            uses.append((block, None, footprint.write))
        elif footprint.nbytes:
            address = addresses[footprint.position] + footprint.offset
            uses.append((block, (address, *footprint.layout), footprint.write))
    return uses


def uses_of_arrays(backend: Backend, values: Sequence[Any], write: bool) -> list[Use]:
    """All elements of those values that are device arrays."""
    kinds, addresses, blocks = backend.describe(tuple(values))
    arrays = (position for position, block in enumerate(blocks) if block is not None)
    return uses_of([whole(n, kinds[n], write) for n in arrays], addresses, blocks)
