"""Wraps CuPy's allocator so that a dropped block is not reused too soon."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cupy
from cupy.cuda import get_current_stream
from cupy.cuda.memory import BaseMemory, MemoryPointer
from cupy.cuda.runtime import getDevice, streamSynchronize

from aiogpu._cuda.streams import Guest, pop_stream, push_stream
from aiogpu._runtime.backend import Event, current, poll

if TYPE_CHECKING:
    from aiogpu._cuda.backend import CudaBackend
    from aiogpu._cuda.memory.reclaim import Reclaimer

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
        state = current.state
        if (
            state is not None
            and self.born > reclaimer.left
            and len(reclaimer.running) == 1
            and self.cradle is state.newborn is not None
        ):
            # No other stream has run since its birth, and this one keeps its own work in order.
            stream = state.stream
            stream.spare.setdefault(self.key, []).append(memory)
            stream.spare_bytes += self.size
        else:
            reclaimer.drop(self.born, self.key, memory)


def _in_a_block(
    memory: Any, key: tuple[Any, int, int], reclaimer: Reclaimer, cradle: object
) -> Any:
    block = Block()
    _wrapped[id(block)] = memory
    block.reclaimer, block.key, block.cradle = reclaimer, key, cradle
    block.ptr = memory.ptr
    _, block.device_id, block.size = key
    block.born = reclaimer.now = reclaimer.now + 1
    return MemoryPointer(block, 0)


class Allocator:
    def __init__(self, backend: CudaBackend, wrapped: Callable[[int], Any]) -> None:
        self.backend = backend
        self.reclaimer = backend.reclaimer
        self.wrapped = wrapped
        pool = getattr(wrapped, "__self__", None)
        self.pool = pool if hasattr(pool, "used_bytes") else None
        self.stream_ordered = not isinstance(pool, cupy.cuda.MemoryPool)

    def malloc(self, size: int) -> Any:
        key = (self.wrapped, getDevice(), size)
        state = current.state
        stream: Any = (
            None if state is None else state.stream if state.worked else state.begin_work()
        )
        if not size or (type(stream) is Guest and stream.capturing()):
            return self.wrapped(size)  # the user's graph will touch it at times that we cannot know
        memory = self._reuse(stream, key) or self._allocate(stream, key, size)
        if state is None:
            return _in_a_block(memory, key, self.reclaimer, None)
        if state.newborn is None:
            state.newborn = {}
        return _in_a_block(memory, key, stream.reclaimer, state.newborn)

    @staticmethod
    def _reuse(stream: Any, key: tuple[Any, int, int]) -> Any:
        if stream is not None and (blocks := stream.spare.get(key)):
            memory = blocks.pop()
            stream.spare_bytes -= key[2]
            return memory
        return None

    def _allocate(self, stream: Any, key: tuple[Any, int, int], size: int) -> Any:
        reclaimer = self.reclaimer
        if stream is not None and stream.captured:
            # The graph's own from now on, and freed as any block is when the graph goes.
            stream.hold(
                memory := _in_a_block(self._allocate(None, key, size), key, reclaimer, None)
            )
            return memory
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
        now_on = get_current_stream()
        if now_on.ptr and now_on.ptr not in self.backend.by_ptr:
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
