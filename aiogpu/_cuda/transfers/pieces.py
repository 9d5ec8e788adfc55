"""Copies that the loop's own thread makes through a pinned buffer.

The device moves one piece while the host copies another.
"""

import functools
from typing import Any

import numpy as np
from cupy.cuda.runtime import memcpyAsync, memcpyDefault  # from before it is hooked

from aiogpu._compiler.ir import HostArray
from aiogpu._cuda.host_work import Callback
from aiogpu._cuda.streams import CudaStream
from aiogpu._cuda.transfers.pinned import Lease
from aiogpu._runtime.backend import SMALL

PIECES = 4
_PAGE = 4096
_BYTE = np.dtype("B")


def upload(stream: CudaStream, target: int, lease: Lease, host: HostArray) -> None:
    for offset, piece, staged in _cut(host, lease, host.dtype):
        staged[...] = piece
        queue_copy(stream, target + offset, lease.address + offset, piece.nbytes)


def download(
    stream: CudaStream, host: HostArray, lease: Lease, source: int, dtype: np.dtype[Any]
) -> None:
    """Each piece is copied out by whoever first sees that it has arrived."""
    for offset, piece, staged in _cut(host, lease, dtype):
        queue_copy(stream, lease.address + offset, source + offset, staged.nbytes)
        work = Callback(stream.record(), functools.partial(_unstage, piece, staged, lease))
        work.host, work.writes_host = piece, True
        stream.add_host_work(work)


def queue_copy(stream: CudaStream, target: int, source: int, nbytes: int) -> None:
    if nbytes:
        memcpyAsync(target, source, nbytes, memcpyDefault, stream.ptr)


def _cut(
    host: HostArray, lease: Lease, dtype: np.dtype[Any]
) -> list[tuple[int, HostArray, HostArray]]:
    """Each piece has its offset, its part of the array, and its part of the lease."""
    if host.nbytes <= SMALL:  # which may have any layout
        return [(0, host, lease.view(host.shape, dtype))]
    flat, staged = np.asarray(host).reshape(-1).view(_BYTE), lease.view((host.nbytes,), _BYTE)
    size = -(-flat.size // (PIECES * _PAGE)) * _PAGE
    return [(n, flat[n : n + size], staged[n : n + size]) for n in range(0, flat.size, size)]


def _unstage(host: HostArray, staged: HostArray, keep: Lease) -> None:
    np.copyto(host, staged)
