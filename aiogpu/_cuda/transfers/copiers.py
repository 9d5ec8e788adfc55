"""Threads that move pageable memory to and from the device, a piece at a time.

One thread's memcpy reaches a fraction of what the bus carries, so several work at once.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import LifoQueue
from typing import Any

import numpy as np
from cupy.cuda import runtime
from cupy.cuda.runtime import memcpyAsync  # from before it is hooked

from aiogpu._compiler.ir import HostArray
from aiogpu._cuda.capture_mode import capture_mode
from aiogpu._cuda.context import new_handle
from aiogpu._cuda.cupy.arrays import data_of
from aiogpu._cuda.transfers.pinned import PinnedPool
from aiogpu._runtime.helpers import with_helpers
from aiogpu._runtime.layouts import address_of

THREADS = min(os.cpu_count() or 1, 8)
LARGEST_PIECE = 8 << 20  # bytes
SMALLEST_PIECE = 4 << 20  # with smaller ones, threads mostly wait for the GIL


class CopyBuffer:
    """What one thread needs for copying: a pinned buffer, and a stream on each device."""

    def __init__(self, pool: PinnedPool) -> None:
        self._pool = pool
        self._buffer: HostArray | None = None
        self._streams: dict[int, Any] = {}

    def buffer(self, like: HostArray, dtype: np.dtype[Any]) -> HostArray:
        if self._buffer is None:
            self._buffer = self._pool.take((LARGEST_PIECE,), np.dtype("B"), grow=True)
        if self._buffer is None or like.size * dtype.itemsize > LARGEST_PIECE:
            return np.empty(like.shape, dtype)  # CUDA copies pageable memory too, more slowly
        return np.ndarray(like.shape, dtype, self._buffer)

    def copy(self, device: int, target: int, source: int, nbytes: int) -> None:
        runtime.setDevice(device)
        stream = self._streams.get(device) or self._streams.setdefault(device, new_handle())
        memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream.ptr)
        runtime.streamSynchronize(stream.ptr)


class Copiers:
    """Each method blocks until its copy is done. Device arrays must be contiguous."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "aiogpu-copier", capture_mode.relax)
        self._pool = PinnedPool(THREADS * LARGEST_PIECE, LARGEST_PIECE, lambda pages: pages.fill(0))
        self._buffers: LifoQueue[CopyBuffer] = LifoQueue()
        for _ in range(THREADS):
            self._buffers.put(CopyBuffer(self._pool))

    def touch(self, pages: HostArray) -> None:
        self._each(pages, lambda staging, offset, piece: piece.fill(0))

    def upload(self, host: HostArray, array: Any) -> None:
        pointer, dtype, device = data_of(array).ptr, array.dtype, data_of(array).device_id

        def copy(staging: CopyBuffer, offset: int, piece: HostArray) -> None:
            runtime.setDevice(device)
            buffer = staging.buffer(piece, dtype)
            np.copyto(buffer, piece)
            staging.copy(
                device, pointer + offset * dtype.itemsize, address_of(buffer), buffer.nbytes
            )

        self._each(host, copy)

    def download(self, array: Any, host: HostArray) -> None:
        pointer, dtype, device = data_of(array).ptr, array.dtype, data_of(array).device_id

        def copy(staging: CopyBuffer, offset: int, piece: HostArray) -> None:
            runtime.setDevice(device)
            buffer = staging.buffer(piece, dtype)
            staging.copy(
                device, address_of(buffer), pointer + offset * dtype.itemsize, buffer.nbytes
            )
            np.copyto(piece, buffer)

        self._each(host, copy)

    def download_to_pinned(self, array: Any, host: HostArray) -> None:
        with self._staging() as staging:
            staging.copy(
                data_of(array).device_id, address_of(host), data_of(array).ptr, host.nbytes
            )

    def close(self) -> None:
        self._threads.shutdown()
        self._pool.close()

    @contextlib.contextmanager
    def _staging(self) -> Iterator[CopyBuffer]:
        staging = self._buffers.get()
        try:
            yield staging
        finally:
            self._buffers.put(staging)

    def _each(self, host: HostArray, work: Callable[[CopyBuffer, int, HostArray], object]) -> None:
        size = min(max(host.nbytes // THREADS, SMALLEST_PIECE), LARGEST_PIECE)
        todo = list(_pieces(host, 0, size))
        pieces = iter(todo)

        def drain() -> None:
            for offset, piece in pieces:
                with self._staging() as staging:  # a piece at a time, so that transfers take turns
                    work(staging, offset, piece)

        with_helpers(self._threads, min(len(todo), THREADS) - 1, drain)


def _pieces(host: HostArray, offset: int, size: int) -> Iterator[tuple[int, HostArray]]:
    """Views of about `size` bytes that cover `host` in C order, each after `offset` elements."""
    if host.nbytes <= size or not host.ndim:
        yield offset, host
        return
    row = host.size // len(host)
    if rows := size // (row * host.itemsize):
        for index in range(0, len(host), rows):
            yield offset + index * row, host[index : index + rows]
    else:
        for index in range(len(host)):
            yield from _pieces(host[index, ...], offset + index * row, size)
