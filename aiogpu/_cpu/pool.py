"""Reuses large buffers, as a GPU's pool does. Touching fresh pages costs more than a ufunc."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
from typing import Any

import numpy as np

from aiogpu._compiler.ir import HostArray
from aiogpu._runtime.layouts import Pages

_LEAST = 128 << 10  # bytes. The C library reuses smaller buffers well
_MOST = 128 << 20  # bytes that are kept, in all
_MOST_BUFFERS = 64

# By id, the oldest first. Whoever pops a buffer has it. That needs no lock, which a finalizer or
# a signal handler could ask for while its own thread holds it.
_free: dict[int, HostArray] = {}


class _Buffer(np.ndarray[Any, Any]):
    """NumPy skips the bases of an array's own class, and must not skip a `_Loan`."""


class _Loan(np.ndarray[Any, Any]):
    """The base of an array and of all its views, so it ends when nothing can touch the buffer."""

    buffer: HostArray | None = None

    def __del__(self, free: dict[int, HostArray] = _free) -> None:
        if self.buffer is not None:
            free[id(self.buffer)] = self.buffer
            kept = list(free.values())
            while len(kept) > _MOST_BUFFERS or sum(map(len, kept)) > _MOST:
                free.pop(id(kept.pop(0)), None)


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any], strides: Any = None) -> HostArray:
    """An uninitialised array. `strides` must leave no gaps."""
    size = math.prod(shape) * dtype.itemsize
    if not _LEAST <= size <= _MOST:
        return np.ndarray(shape, dtype, strides=strides)
    for buffer in reversed(list(_free.values())):
        if len(buffer) == size and _free.pop(id(buffer), None) is not None:
            break
    else:
        buffer = _Buffer(size, np.uint8, _pages(size))
    loan = buffer.view(_Loan)
    loan.buffer = buffer
    return np.ndarray(shape, dtype, loan, strides=strides)


def copy(data: HostArray, dtype: np.dtype[Any], order: Any = "C") -> HostArray:
    if data.nbytes < _LEAST or order != "C":
        return data.astype(dtype, order)
    result = allocate(data.shape, dtype)
    np.copyto(result, data)
    return result


def blank(shape: Any, dtype: np.dtype[Any]) -> HostArray:
    """An array that only shows a layout. It is never written, so many can share their pages."""
    if _LEAST <= math.prod(shape) * dtype.itemsize <= _MOST:
        return np.ndarray(shape, dtype, _untouched())
    return np.empty(shape, dtype)


def idle_bytes() -> int:
    return sum(map(len, list(_free.values())))


def _pages(size: int) -> Pages:
    """They cost nothing until they are written, and go back to the system when they are dropped.

    `malloc` gives back only its newest memory, and a queue drops its oldest first.
    """
    pages = Pages(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, as an option
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


@functools.cache
def _untouched() -> HostArray:
    return np.empty(_MOST, np.uint8)
