"""Reuses large buffers, as a GPU's pool does. Touching fresh pages costs more than a ufunc."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import threading
from collections import deque
from typing import Any

import numpy as np

from aiogpu._compiler.ir import HostArray

_LEAST = 128 << 10  # bytes. The C library reuses smaller buffers well
_MOST = 128 << 20  # bytes that are kept, in all
_MOST_BUFFERS = 64

_free: deque[HostArray] = deque()  # the newest first
_lock = threading.Lock()


class _Buffer(np.ndarray[Any, Any]):
    """NumPy skips the bases of an array's own class, and must not skip a `_Loan`."""


class _Loan(np.ndarray[Any, Any]):
    """The base of an array and of all its views, so it ends when nothing can touch the buffer."""

    buffer: HostArray | None = None

    def __del__(self, free: deque[HostArray] = _free, lock: Any = _lock) -> None:
        # The collector may call this while its own thread holds the lock.
        if self.buffer is not None and lock.acquire(blocking=False):
            try:
                free.appendleft(self.buffer)
                while len(free) > _MOST_BUFFERS or sum(map(len, free)) > _MOST:
                    free.pop()
            finally:
                lock.release()


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any], strides: Any = None) -> HostArray:
    """An uninitialised array. `strides` must leave no gaps."""
    size = math.prod(shape) * dtype.itemsize
    if not _LEAST <= size <= _MOST:
        return np.ndarray(shape, dtype, strides=strides)
    with _lock:
        position = next((n for n, buffer in enumerate(_free) if len(buffer) == size), None)
        if position is not None:
            buffer = _free[position]
            del _free[position]
    if position is None:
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
    with _lock:
        return sum(map(len, _free))


def _pages(size: int) -> mmap.mmap:
    """They cost nothing until they are written, and go back to the system when they are dropped.

    `malloc` gives back only its newest memory, and a queue drops its oldest first.
    """
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, as an option
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


@functools.cache
def _untouched() -> HostArray:
    return np.empty(_MOST, np.uint8)
