"""Wraps CuPy's allocator so that a dropped block is not reused too soon."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cupy
from cupy.cuda import get_current_stream
from cupy.cuda.memory import BaseMemory, MemoryPointer
from cupy.cuda.runtime import getDevice, streamSynchronize

from aiogpu._backends.cuda.streams import Guest, pop_stream, push_stream
from aiogpu._backends.protocol import Event, here, poll

if TYPE_CHECKING:
    from aiogpu._backends.cuda.backend import CudaBackend
    from aiogpu._backends.cuda.reclaim import Reclaimer

_SPARE_SIZES = 256  # different sizes of block that one stream keeps for itself

# The wrapped allocator's pointer for each live block. Kept apart, because the collector finalises
# everything in a dead cycle at once, and would not wait for the block to hand its memory on.
_wrapped: dict[int, Any] = {}


class Block(BaseMemory):  # type: ignore[misc]
    """One allocation, shared by an array and its views."""

    take_wrapped = _wrapped.pop  # module globals may be gone when the last blocks go
    reclaimer: Reclaimer
    key: object
    born: int
    cradle: object = None  # the `newborn` of the step that made it
    ready: Event | None = None  # the point at which its first contents are written
    writers: tuple[Any, ...] = ()  # uploads into it that are not queued yet, with their targets

    @property
    def identity(self) -> Any:
        return _wrapped[id(self)].mem.identity  # how CuPy recognises managed memory

    def __del__(self) -> None:
        reclaimer = self.reclaimer
        memory = self.take_wrapped(id(self))
        lane = here.lane
        if (
            lane is not None
            and self.born > reclaimer.left
            and len(reclaimer.running) == 1
            and self.cradle is lane.newborn is not None
        ):
            # No other stream has run since its birth, and this one keeps its own work in order.
            stream = lane.stream
            stream.spare.setdefault(self.key, []).append(memory)
            stream.spare_bytes += self.size
        else:
            reclaimer.drop(self.born, self.key, memory)


class Allocator:
    def __init__(self, backend: CudaBackend, wrapped: Callable[[int], Any]) -> None:
        self.backend = backend
        self.reclaimer = backend.reclaimer
        self.wrapped = wrapped
        pool = getattr(wrapped, "__self__", None)
        self.pool = pool if hasattr(pool, "used_bytes") else None
        self.stream_ordered = not isinstance(pool, cupy.cuda.MemoryPool)

    def malloc(self, size: int) -> Any:
        reclaimer = self.reclaimer
        device = getDevice()
        key = (self.wrapped, device, size)
        lane = here.lane
        stream = None if lane is None else lane.stream if lane.worked else lane.begin_work()
        if type(stream) is Guest and stream.capturing():
            return self.wrapped(size)  # the user's graph will touch it at times that we cannot know
        memory = self._reuse(stream, key) or self._allocate(stream, key, size)
        if not size:
            return memory

        block = Block()
        block.reclaimer = reclaimer
        _wrapped[id(block)] = memory
        block.key = key
        block.ptr = memory.ptr
        block.size = size
        block.device_id = device
        block.born = reclaimer.now = reclaimer.now + 1
        if lane is not None:
            if lane.newborn is None:
                lane.newborn = {}
            block.cradle = lane.newborn
        return MemoryPointer(block, 0)

    @staticmethod
    def _reuse(stream: Any, key: tuple[Any, int, int]) -> Any:
        if stream is not None and (blocks := stream.spare.get(key)):
            memory = blocks.pop()
            stream.spare_bytes -= key[2]
            return memory
        return None

    def _allocate(self, stream: Any, key: tuple[Any, int, int], size: int) -> Any:
        reclaimer = self.reclaimer
        if stream is not None and (
            stream.spare_bytes > reclaimer.SPARE_IN_STEP or len(stream.spare) > _SPARE_SIZES
        ):
            reclaimer.flush(stream)
        reclaimer.tidy(stream, key, size)
        if memory := self._reuse(stream, key):
            return memory
        try:
            return self._from_wrapped(size, key[1])
        except MemoryError:
            pass
        # Out of memory: wait for the blocks that the device still holds, a batch at a time.
        reclaimer.collect()
        while True:
            waiting = len(reclaimer.waiting())
            try:
                return self._from_wrapped(size, key[1])
            except MemoryError:
                if not waiting:
                    raise
            self._wait_for_fewer_than(waiting)

    def _wait_for_fewer_than(self, blocks: int) -> None:
        def unchanged() -> bool:
            self.reclaimer.let_go()
            return len(self.reclaimer.waiting()) == blocks

        self.backend.about_to_block()
        poll(unchanged)

    def _from_wrapped(self, size: int, device: int) -> Any:
        current = get_current_stream()
        if current.ptr and current.ptr not in self.backend.by_ptr:
            return self.wrapped(size)  # a stream of the user's keeps its own arena
        # CuPy's pool keeps an arena for each stream. Asking under one stream gives all tasks
        # one arena, apart from the blocks that were made before aiogpu started.
        home = self.backend.home(device)
        push_stream(home)
        try:
            memory = self.wrapped(size)
        finally:
            pop_stream(home)
        if self.stream_ordered:
            streamSynchronize(home.ptr)
        return memory
