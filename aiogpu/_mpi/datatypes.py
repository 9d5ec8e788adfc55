"""Describes memory to MPI, whose counts are 32-bit integers before version 4."""

import weakref
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from aiogpu._mpi.world import MPI

MOST = 1 << 30  # elements in one count


def message(buffer: Any) -> list[Any]:
    """A contiguous array of any size and dtype, as mpi4py takes it for a send or a receive."""
    if buffer.nbytes <= MOST:
        return [buffer, MPI.BYTE]
    datatype = _repeated(MPI.BYTE, buffer.nbytes, 1).Commit()
    weakref.finalize(buffer, datatype.free)
    return [buffer, 1, datatype]


def pieces(flat: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Cut an array for a collective call. Some libraries count even its bytes in 32 bits."""
    step = MOST // flat.itemsize
    return (flat[start : start + step] for start in range(0, flat.size, step))


def part_of(whole: NDArray[Any], box: tuple[slice, ...]) -> Any:
    """The datatype of `whole[box]` within a C-ordered `whole`. The caller frees it."""
    part = whole[box]
    types = [_repeated(MPI.BYTE, part.shape[len(box) - 1] * whole.strides[len(box) - 1], 1)]
    for axis in reversed(range(len(box) - 1)):
        types.append(_repeated(types[-1], part.shape[axis], whole.strides[axis]))
    placed = types[-1].Create_hindexed([1], [part.ctypes.data - whole.ctypes.data]).Commit()
    for datatype in types:
        datatype.Free()
    return placed


def _repeated(datatype: Any, count: int, stride: int) -> Any:
    starts = range(0, count, MOST)
    lengths = [min(MOST, count - start) for start in starts]
    item = datatype.Create_resized(0, stride)
    repeated = item.Create_hindexed(lengths, [start * stride for start in starts])
    item.Free()
    return repeated
