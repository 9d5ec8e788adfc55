"""Wraps CuPy's allocator, so that each allocation is tracked, and is not reused too soon."""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import cupy
from cupy.cuda import get_current_stream
from cupy.cuda.memory import BaseMemory, MemoryPointer
from cupy.cuda.runtime import getDevice, streamSynchronize

from aiogpu._cuda.context import Context
from aiogpu._cuda.memory.reclaim import Reclaimer
from aiogpu._cuda.streams import CudaStream, UserStream, pop_stream, push_stream
from aiogpu._runtime.blocks import Block, Segment
from aiogpu._runtime.current import current
from aiogpu._runtime.observers import observers
from aiogpu._runtime.streams import poll

Key = tuple[object, int, int]  # the wrapped allocator, the device and the size

_SPARE_SIZES = 256  # different sizes of block that one stream keeps for itself

chosen_allocator: ContextVar[Any] = ContextVar("aiogpu.allocator", default=None)
"""The wrapped allocator of the innermost `using_allocator` block."""

# The wrapped allocator's pointer for each live block. Kept apart, because the collector finalises
# everything in a dead cycle at once, and would not wait for the block to hand its memory on.
_wrapped: set[Any] = set()


class Allocation(BaseMemory, Block):  # type: ignore[misc]
    """What an array's `data.mem` is."""

    # Each new array makes one, and slots make that quicker. They hide `Block`'s defaults.
    __slots__ = (
        "born",
        "exported",
        "key",
        "mark",
        "memory",
        "parts",
        "readers",
        "reclaimer",
        "writer",
    )

    let_go = _wrapped.discard  # module globals may be gone when the last blocks go
    reclaimer: Reclaimer
    memory: Any  # the wrapped allocator's pointer
    key: Key
    born: int
    exported: bool  # whether its address has left CuPy

    @property
    def identity(self) -> Any:
        return self.memory.mem.identity  # how CuPy recognises managed memory

    def __del__(self) -> None:
        reclaimer, memory = self.reclaimer, self.memory
        if self.born > reclaimer.switched and (stream := reclaimer.active) is not None:
            # No other stream has had work since its birth, and this one keeps its own in order.
            stream.spare[self.key].append(memory)
            stream.spare_bytes += self.size
        else:
            reclaimer.drop(self.born, self.key, memory)
        self.let_go(memory)  # last, or Ctrl-C could free it too soon


def _allocation(
    memory: Any,
    key: Key,
    reclaimer: Reclaimer,
    stream: CudaStream | None = None,
    writer: Segment | None = None,
) -> Allocation:
    block = Allocation()
    _wrapped.add(memory)
    block.memory, block.reclaimer, block.key = memory, reclaimer, key
    block.writer = block.mark = writer
    block.readers = block.parts = None
    block.exported = False
    block.ptr = memory.ptr
    _, block.device_id, block.size = key
    block.born = reclaimer.now = reclaimer.now + 1
    if stream is not reclaimer.active:  # another thread's work came in between
        reclaimer.switched = block.born
        if stream is not None:
            stream.left = max(stream.left, block.born)
    return block


class Allocator:
    def __init__(self, context: Context, wrapped: Callable[[int], Any]) -> None:
        self.context = context
        self.reclaimer = context.reclaimer
        self.wrapped = wrapped
        pool = getattr(wrapped, "__self__", None)
        self.pool = pool if hasattr(pool, "used_bytes") else None
        self.stream_ordered = not isinstance(pool, cupy.cuda.MemoryPool)

    def malloc(self, size: int) -> Any:
        if (chosen := chosen_allocator.get()) is not None:
            return _ask(chosen, size)
        state = current.state or current.find()
        segment = state.segment
        if (
            not state.depth
            or segment is None
            or (state.several_devices and getDevice() != state.place.device)
        ):
            segment = state.prepare()
        stream: Any = segment.stream
        if not size or (type(stream) is UserStream and stream.capturing()):
            return self.wrapped(size)  # the user's graph will touch it at times that we cannot know
        if stream is None:  # one of our own threads
            key = (self.wrapped, getDevice(), size)
            return MemoryPointer(_allocation(self._allocate(None, key), key, self.reclaimer), 0)
        key = (self.wrapped, stream.place[0], size)
        try:
            memory = stream.spare[key].pop()
            stream.spare_bytes -= size
        except IndexError:
            memory = self._allocate(stream, key)
        # CuPy fills a new array without passing it through any hook.
        if state.capture is None:
            return MemoryPointer(_allocation(memory, key, stream.reclaimer, stream, segment), 0)
        block = _allocation(memory, key, stream.reclaimer, stream)
        state.order(segment, [(block, None, True)])
        return MemoryPointer(block, 0)

    def _allocate(self, stream: CudaStream | None, key: Key) -> Any:
        reclaimer, size = self.reclaimer, key[2]
        if stream is not None and stream.captured:
            # The graph's own from now on, and freed as any block is when the graph goes.
            block = _allocation(self._allocate(None, key), key, reclaimer)
            stream.hold(block)
            return MemoryPointer(block, 0)
        if stream is not None and (
            stream.spare_bytes > reclaimer.SPARE_WHILE_ACTIVE or len(stream.spare) > _SPARE_SIZES
        ):
            reclaimer.flush(stream)
        reclaimer.tidy(stream, key, size)
        if stream is not None and stream.spare.get(key):
            with contextlib.suppress(IndexError):  # another thread may flush them first
                memory = stream.spare[key].pop()
                stream.spare_bytes -= size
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

        observers.about_to_block()
        poll(unchanged)

    def _from_wrapped(self, size: int, device: int) -> Any:
        handle = get_current_stream()
        if handle.ptr and handle.ptr not in self.context.by_ptr:
            return self.wrapped(size)  # a stream of the user's keeps its own arena
        # CuPy's pool keeps an arena for each stream. Asking under one stream gives all tasks
        # one arena, apart from the blocks that were made before aiogpu started.
        home = self.context.home(device)
        try:
            push_stream(home)  # in here, since Python raises Ctrl-C right after a call
            memory = self.wrapped(size)
        finally:
            pop_stream(home)
        if self.stream_ordered:
            streamSynchronize(home.ptr)
        return memory


def _ask(chosen: Callable[[int], Any], size: int) -> Any:
    token = chosen_allocator.set(None)  # it may pass the request on to the usual allocator
    try:
        return chosen(size)
    finally:
        chosen_allocator.reset(token)


def wrap_allocator(context: Context, allocator: Callable[[int], Any]) -> Callable[[int], Any]:
    if isinstance(getattr(allocator, "__self__", None), Allocator):
        return allocator
    return Allocator(context, allocator).malloc
