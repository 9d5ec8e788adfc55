"""Page-locked host memory, which the device can copy to and from on its own."""

import bisect
import ctypes
import math
import mmap
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from cupy.cuda.pinned_memory import is_memory_pinned
from cupy.cuda.runtime import CUDARuntimeError, hostRegister, hostUnregister

from aiogpu._compiler.ir import HostArray
from aiogpu._runtime.backend import Later
from aiogpu._runtime.layouts import address_of

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_ALIGNMENT = 256


def is_pinned(host: HostArray) -> bool:
    return bool(is_memory_pinned(address_of(host)))


class Slab:
    """Pinned bytes, and the ranges of them that are free."""

    def __init__(self, size: int, touch: Callable[[HostArray], object]) -> None:
        # cudaHostAlloc would hold up every other thread's CUDA calls while the system finds the
        # pages. Registering pages that are already there does so for a fifteenth of the time.
        padded = np.empty(size + 2 * mmap.PAGESIZE, np.uint8)
        start = -address_of(padded) % mmap.PAGESIZE
        self.bytes = padded[start : start + size]
        self.address = address_of(self.bytes)
        touch(self.bytes)
        hostRegister(self.address, size, _PORTABLE)
        self.free = [(0, size)]

    def take(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self.free):
            if end - start >= size:
                self.free[index : index + 1] = [(start + size, end)] if end > start + size else []
                return start
        return None

    def give(self, start: int, end: int) -> None:
        first = last = bisect.bisect(self.free, (start, end))
        if first and self.free[first - 1][1] == start:
            first -= 1
            start = self.free[first][0]
        if last < len(self.free) and self.free[last][0] == end:
            end = self.free[last][1]
            last += 1
        self.free[first:last] = [(start, end)]


class Lease(Later):
    """A range of a slab, which is free again when the lease is dropped."""

    __slots__ = ("address", "_give_back", "_range")

    address: int
    _give_back: Callable[["Range"], None]
    _range: "Range"

    def view(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
        """An array that is valid for as long as the caller keeps the lease."""
        return np.ndarray(shape, dtype, self._range[0].bytes, self._range[1])

    def own(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
        """An array that keeps the lease."""
        _, start, end = self._range
        buffer: Any = (ctypes.c_char * (end - start)).from_address(self.address)
        buffer.lease = self
        return np.ndarray(shape, dtype, buffer)

    def __del__(self) -> None:
        self._give_back(self._range)


Range: TypeAlias = tuple[Slab, int, int]


class PinnedPool:
    """Grows up to a limit. It never shrinks, because unpinning waits for every stream."""

    def __init__(self, limit: int, slab_size: int, touch: Callable[[HostArray], object]) -> None:
        self.limit = limit
        self.reserved = 0
        self.returned: deque[Range] = deque()
        self._slab_size = slab_size
        self._touch = touch
        self._slabs: list[Slab] = []
        self._lock = threading.Lock()

    def lease(self, nbytes: int, *, grow: bool) -> Lease | None:
        size = -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        try:  # the last to be returned usually fits, and is the likeliest to be in the cache
            found: Range | None = self.returned.pop()
        except IndexError:
            found = None
        if found is None or found[2] - found[1] != size:
            if found is not None:
                self.returned.append(found)
            if (found := self._find(size) or (self._grow(size) if grow else None)) is None:
                return None
        lease = Lease()
        lease.address, lease._range = found[0].address + found[1], found
        lease._give_back = self.returned.append
        return lease

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any], *, grow: bool) -> HostArray | None:
        """A pinned array that owns its lease, if there is room for one."""
        lease = self.lease(math.prod(shape) * dtype.itemsize, grow=grow)
        return None if lease is None else lease.own(shape, dtype)

    def close(self) -> None:
        while self._slabs:
            hostUnregister(self._slabs.pop().address)

    def _find(self, size: int) -> Range | None:
        with self._lock:
            while self.returned:
                slab, start, end = self.returned.pop()
                if end - start == size:
                    return slab, start, end
                slab.give(start, end)
            for slab in self._slabs:
                if (offset := slab.take(size)) is not None:
                    return slab, offset, offset + size
        return None

    def _grow(self, size: int) -> Range | None:
        slab_size = -(-size // self._slab_size) * self._slab_size
        with self._lock:
            if self.reserved + slab_size > self.limit:
                return None
            self.reserved += slab_size
        try:
            slab = Slab(slab_size, self._touch)
        except CUDARuntimeError:
            return None  # the system pins no more; the bytes stay counted, so we soon stop asking
        slab.take(size)
        with self._lock:
            bisect.insort(self._slabs, slab, key=lambda slab: slab.bytes.size)
        return slab, 0, size
