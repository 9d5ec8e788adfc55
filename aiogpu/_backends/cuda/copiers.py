"""Threads that move pageable memory to and from the device, a piece at a time.

One thread's memcpy reaches a fraction of what the bus carries, so several work at once.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from aiogpu._backends.cuda.pinned import PinnedPool, address
from aiogpu._backends.protocol import HostArray

PIECE = 2 << 20  # bytes
THREADS = min(os.cpu_count() or 1, 10)


class Copiers:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "aiogpu-copier")
        self._local = threading.local()
        self.buffers = PinnedPool(THREADS * PIECE, PIECE, lambda pages: pages.fill(0))

    def touch(self, pages: HostArray) -> None:
        self._each(pages, lambda _, piece: piece.fill(0))

    def upload(self, host: HostArray, array: Any) -> None:
        """Copy into a contiguous device array, and block until that is done."""
        pointer, dtype, device = array.data.ptr, array.dtype, array.data.device_id

        def copy(offset: int, piece: HostArray) -> None:
            buffer = self._buffer(piece, dtype)
            np.copyto(buffer, piece)
            self.copy(device, pointer + offset, address(buffer), piece.nbytes)

        self._each(host, copy)

    def download(self, array: Any, host: HostArray) -> None:
        """Copy from a contiguous device array, and block until that is done."""
        pointer, dtype, device = array.data.ptr, array.dtype, array.data.device_id

        def copy(offset: int, piece: HostArray) -> None:
            buffer = self._buffer(piece, dtype)
            self.copy(device, address(buffer), pointer + offset, piece.nbytes)
            np.copyto(piece, buffer)

        self._each(host, copy)

    def copy(self, device: int, target: int, source: int, nbytes: int) -> None:
        """One blocking copy, on a stream of this thread's own."""
        runtime.setDevice(device)
        streams = vars(self._local).setdefault("streams", {})
        stream = streams.get(device) or streams.setdefault(device, cupy.cuda.Stream())
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream.ptr)
        runtime.streamSynchronize(stream.ptr)

    def close(self) -> None:
        self._threads.shutdown()
        self.buffers.close()

    def _buffer(self, like: HostArray, dtype: np.dtype[Any]) -> HostArray:
        buffer = getattr(self._local, "buffer", None)
        if buffer is None:
            buffer = self._local.buffer = self.buffers.take(np.empty(PIECE, np.uint8), grow=True)
        if buffer is None or like.nbytes > PIECE:
            return np.empty(like.shape, dtype)  # CUDA copies pageable memory too, more slowly
        return np.ndarray(like.shape, dtype, buffer)

    def _each(self, host: HostArray, work: Callable[[int, HostArray], object]) -> None:
        todo = list(_pieces(host, 0))
        pieces = iter(todo)

        def drain() -> None:
            for offset, piece in pieces:
                work(offset, piece)

        futures = [self._threads.submit(drain) for _ in todo[:THREADS]]
        wait(futures)  # all of them, before an error lets go of the memory that they use
        for future in futures:
            future.result()


def _pieces(host: HostArray, offset: int) -> Iterator[tuple[int, HostArray]]:
    """Views that cover `host` in C order, each with its byte offset in a contiguous copy."""
    if host.nbytes <= PIECE or not host.ndim:
        yield offset, host
        return
    row = host.nbytes // len(host)
    if row > PIECE:
        for index in range(len(host)):
            yield from _pieces(host[index, ...], offset + index * row)
    else:
        rows = PIECE // row
        for index in range(0, len(host), rows):
            yield offset + index * row, host[index : index + rows]
