"""Pinned host memory that all ranks of a node map, so that MPI need not copy a message."""

import atexit
import mmap
import os
import shutil
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import aiogpu
from aiogpu._mpi.world import MPI, NODE, translate

_MOST = 256 << 20  # bytes for each rank. Pages take memory only once they are used
_LEAST = 1 << 16  # bytes in a block
_PORTABLE = 1  # cudaHostRegisterPortable


class Block(NamedTuple):
    """Where some shared bytes are. It means the same on every rank of the node."""

    owner: int
    start: int
    size: int


class Window:
    """Making a window blocks until all ranks do, so there is one, made as MPI starts.

    Each rank hands out blocks of its own part. They are never merged or unpinned, because
    unpinning waits for every stream.
    """

    def __init__(self) -> None:
        # A container's /dev/shm may be small, and touching a page that does not fit is fatal.
        room = shutil.disk_usage("/dev/shm").free // 4 if os.path.isdir("/dev/shm") else _MOST
        self._size = min(_MOST, room // NODE.size)
        self.sync: Callable[[], object] = bool
        """A memory barrier, for before a signal is sent and after one has come."""
        if NODE.size > 1:
            window = MPI.Win.Allocate_shared(self._size + mmap.PAGESIZE, comm=NODE)
            window.Lock_all(MPI.MODE_NOCHECK)
            atexit.register(lambda: MPI.Is_finalized() or window.Unlock_all())
            self.sync = window.Sync
            self._parts = [window.Shared_query(rank)[0] for rank in range(NODE.size)]
        else:
            self._parts = [MPI.buffer.allocate(self._size + mmap.PAGESIZE)]
        self._used = 0
        self._free: defaultdict[int, list[Block]] = defaultdict(list)
        self._pinned: set[Block] = set()

    def take(self, nbytes: int) -> tuple[Block, NDArray[np.uint8]] | None:
        """A block and its bytes, if there is room. It is free again when no array is over it."""
        size = max(1 << (nbytes - 1).bit_length(), _LEAST)
        if not self._free[size]:
            if self._used + size > self._size:
                return None
            self._free[size].append(Block(NODE.rank, self._used, size))
            self._used += size
        data = self.bytes(block := self._free[size].pop())
        weakref.finalize(data, self._free[size].append, block)
        return block, data

    def bytes(self, block: Block) -> NDArray[np.uint8]:
        """Any rank's block, pinned for this one's device."""
        memory = self._parts[block.owner]
        start = block.start + -memory.address % mmap.PAGESIZE
        data = np.frombuffer(memory, np.uint8, block.size, start)
        if block not in self._pinned and aiogpu.backend() == "cuda":
            aiogpu.xp.cuda.runtime.hostRegister(data.ctypes.data, block.size, _PORTABLE)
            self._pinned.add(block)
        return data


WINDOW: Window = MPI and Window()


def on_this_node(comm: Any, ranks: list[int]) -> set[int]:
    translated = translate(comm, ranks, NODE)
    return {rank for rank, here in zip(ranks, translated, strict=True) if here != MPI.UNDEFINED}
