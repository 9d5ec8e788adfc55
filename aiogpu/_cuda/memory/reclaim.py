"""Decides when the device can no longer touch a dropped block of memory.

Nothing in CuPy sees every use of an array. So a block waits for every stream that ran while it
was alive, which needs only the times of its birth and of each stream's last step.
"""

from __future__ import annotations

import bisect
import math
import threading
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from aiogpu._runtime.backend import Event, current

if TYPE_CHECKING:
    from aiogpu._cuda.streams import CudaStream


class Dropped(NamedTuple):
    born: float
    key: object  # blocks with equal keys can stand in for each other
    memory: Any  # the MemoryPointer; letting go of it returns the block to CuPy's pool


class Batch:
    """Blocks that wait for the same streams. Each of those holds a reference."""

    def __init__(self, memory: list[Any], older: Batch | None) -> None:
        self.memory = memory
        self.older = older


class Reclaimer:
    SPARE_IN_STEP = 64 << 20  # bytes that a step may keep for itself, past which a miss frees them
    SPARE_BETWEEN_STEPS = 256 << 10
    _SLACK = 1 << 20  # dropped bytes that may wait for a sweep, for every eight streams
    _FEW = 16  # blocks

    def __init__(self) -> None:
        self.now = 0  # ticks at each allocation and at each step's end
        self.left = 0  # when any stream was last left
        self.running: list[CudaStream] = []
        self._streams: WeakSet[CudaStream] = WeakSet()
        self.dropped: deque[Dropped] = deque()
        self.dropped_bytes = 0
        self.sweep_at: float = self._SLACK  # a sweep asks every stream, so it must free enough
        self._batches: WeakSet[Batch] = WeakSet()
        self._holds: dict[object, deque[tuple[Event, object]]] = {}
        self._lock = threading.RLock()

    def watch(self, stream: CudaStream) -> None:
        with self._lock:
            self._streams.add(stream)
            self.sweep_at = self._SLACK * (1 + len(self._streams) // 8)

    def streams(self) -> list[CudaStream]:
        with self._lock:
            return list(self._streams)

    def drop(self, born: float, key: object, memory: Any) -> None:
        """Safe from any thread, and inside the garbage collector."""
        self.dropped.append(Dropped(born, key, memory))
        self.dropped_bytes += memory.mem.size

    def flush(self, stream: CudaStream) -> None:
        """Offer a stream's spare blocks to everyone. Its owner may be taking them meanwhile."""
        born = self.now if stream in self.running else stream.left
        for key, blocks in list(stream.spare.items()):
            while blocks:
                self.drop(born, key, blocks.pop())
        stream.spare_bytes = 0
        if current.state is not None and current.state.stream is stream and len(self.running) <= 1:
            stream.spare = {key: blocks for key, blocks in list(stream.spare.items()) if blocks}

    def hold(self, event: Event, what: object) -> None:
        """Keep `what` alive until `event` is reached."""
        with self._lock:
            self._let_go(event.stream)
            self._holds.setdefault(event.stream, deque()).append((event, what))

    def tidy(self, stream: CudaStream | None, key: object, size: int) -> None:
        """Before an allocation: free what can be, and give `stream` what only it still uses."""
        if self.dropped_bytes + size >= self.sweep_at:
            self.sweep(stream, key)
            self.let_go()

    def collect(self) -> None:
        """Free everything that the device is finished with."""
        self.let_go()  # what is held may own blocks, as a graph does
        for stream in self.streams():
            self.flush(stream)
        self.sweep()
        self.let_go()

    def let_go(self, *streams: CudaStream) -> None:
        """Drop what these streams, or all, have finished with."""
        with self._lock:
            for stream in streams or list(self._holds):
                self._let_go(stream)

    def waiting(self) -> list[Any]:
        """The blocks that the device is holding back."""
        with self._lock:
            return [memory for batch in list(self._batches) for memory in batch.memory]

    def _let_go(self, stream: object) -> None:
        holds = self._holds.get(stream)
        while holds and not holds[0][0].pending():
            holds.popleft()
        if not holds:
            self._holds.pop(stream, None)

    def sweep(self, taker: CudaStream | None = None, key: object = None) -> None:
        """Free each dropped block, or leave it with the streams that it must wait for."""
        with self._lock:
            self.dropped_bytes = 0
            dropped = [self.dropped.popleft() for _ in range(len(self.dropped))]
            if not dropped:
                return
            busy = self._busy_since(min(block.born for block in dropped))
            times = [left for left, _ in busy]
            # A block in group i waits for busy[i:], and the last group waits for nothing.
            groups: list[list[Any]] = [[] for _ in range(len(busy) + 1)]
            for born, its_key, memory in dropped:
                first = bisect.bisect_left(times, born)
                if (
                    its_key == key
                    and first == len(busy) - 1
                    and busy[first][1] is taker
                    and self._has_room(taker, key, memory.mem.size)
                ):
                    taker.spare.setdefault(key, []).append(memory)
                    taker.spare_bytes += memory.mem.size
                else:
                    groups[first].append(memory)
            batch = None
            for (_, stream), group in zip(busy, groups, strict=False):
                if group:
                    batch = Batch(group, batch)
                    self._batches.add(batch)
                if batch:
                    self.hold(stream.record(), batch)

    def _has_room(self, taker: CudaStream, key: object, size: int) -> bool:
        """Small blocks pile up between sweeps, and every step would pass the whole pile back."""
        return size * self._FEW >= self.sweep_at or len(taker.spare.get(key, ())) < self._FEW

    def _busy_since(self, time: float) -> list[tuple[float, CudaStream]]:
        """The busy streams that ran at or after `time`, by when they last did."""
        running = set(self.running)
        busy = []
        for stream in self.streams():
            left = math.inf if stream in running else stream.left
            if left >= time and left != stream.swept:
                if stream.busy():
                    busy.append((left, stream))
                elif left != math.inf:
                    stream.swept = left
        return sorted(busy, key=lambda entry: entry[0])
