"""Decides when the device can no longer touch a dropped block of memory.

A block waits for every stream that was given work while it was alive, and not only for those that
the tracker saw use it. So a use that no hook sees is never a use after free. This needs only the
times of the block's birth and of each stream's latest operation.
"""

from __future__ import annotations

import bisect
import contextlib
import math
import threading
from collections import defaultdict, deque
from typing import Any, TypeAlias
from weakref import WeakSet

from aiogpu._runtime.blocks import Segment
from aiogpu._runtime.places import Place
from aiogpu._runtime.streams import Event, Stream

_SPARE_WHILE_INACTIVE = 256 << 10  # bytes that a stream may keep once another has had work


class ReusingStream(Stream):
    """What the reclaimer keeps for each stream."""

    def __init__(self, place: Place, reclaimer: Reclaimer) -> None:
        super().__init__(place)
        self.reclaimer = reclaimer
        self.left: float = -1  # when it last was the active one, on the reclaimer's clock
        self.swept: float = -1  # that value, when the stream was last found idle
        # Dropped blocks that only this stream may take.
        self.spare: defaultdict[object, list[Any]] = defaultdict(list)
        self.spare_bytes = 0

    def activate(self) -> None:
        reclaimer = self.reclaimer
        if (last := reclaimer.active) is self:
            return
        reclaimer.active = None
        reclaimer.switched = reclaimer.now = reclaimer.now + 1
        if last is not None:
            last.left = reclaimer.switched
            if last.spare_bytes > _SPARE_WHILE_INACTIVE:
                reclaimer.flush(last)
        if reclaimer.dropped_bytes >= reclaimer.sweep_at:
            reclaimer.tidy(None, None, 0)  # or the blocks would wait for the coming work too
        self.left = math.inf
        reclaimer.active = self


Dropped: TypeAlias = tuple[float, object, Any]
"""When a block was born, the key of those that can stand in for it, and its `MemoryPointer`.

Letting go of the pointer returns the block to CuPy's pool.
"""


class Batch:
    """Blocks that wait for the same streams. Each of those holds a reference."""

    def __init__(self, memory: list[Any], older: Batch | None) -> None:
        self.memory = memory
        self.older = older


class Reclaimer:
    SPARE_WHILE_ACTIVE = 64 << 20  # bytes that a stream may keep, past which a miss frees them
    _SLACK = 1 << 20  # dropped bytes that may wait for a sweep, for every eight streams
    _FEW = 16  # blocks

    def __init__(self) -> None:
        self.now = 0  # ticks at each allocation and at each switch
        self.active: ReusingStream | None = None  # that of the latest operation
        self.switched = 0  # when it became so
        self._streams: WeakSet[ReusingStream] = WeakSet()
        self.dropped: deque[Dropped] = deque()
        self.dropped_bytes = 0
        self.sweep_at: float = self._SLACK  # a sweep asks every stream, so it must free enough
        self._batches: WeakSet[Batch] = WeakSet()
        self._holds: dict[object, deque[tuple[Event | Segment, object]]] = {}
        self._lock = threading.RLock()

    def watch(self, stream: ReusingStream) -> None:
        with self._lock:
            self._streams.add(stream)
            self.sweep_at = self._SLACK * (1 + len(self._streams) // 8)

    def streams(self) -> list[ReusingStream]:
        with self._lock:
            return list(self._streams)

    def drop(self, born: float, key: object, memory: Any) -> None:
        """Safe from any thread, and inside the garbage collector."""
        self.dropped.append((born, key, memory))
        self.dropped_bytes += memory.mem.size

    def flush(self, stream: ReusingStream) -> None:
        """Offer a stream's spare blocks to everyone. Its owner may be taking them meanwhile."""
        born = min(self.now, stream.left)
        for key, blocks in list(stream.spare.items()):
            with contextlib.suppress(IndexError):
                while True:
                    self.drop(born, key, blocks.pop())
        stream.spare_bytes = 0
        if len(stream.spare) > self._FEW and stream is self.active:
            # A block that another thread adds meanwhile would be lost, so the old lists are kept.
            self.hold(stream.record(), stream.spare)
            stream.spare = defaultdict(list)

    def hold(self, event: Event | Segment, what: object) -> None:
        """Keep `what` alive until `event` is reached."""
        with self._lock:
            holds = self._holds.get(event.stream) or self._holds.setdefault(event.stream, deque())
            holds.append((event, what))
            while len(holds) > 1 and not holds[0][0].pending():
                holds.popleft()

    def tidy(self, stream: ReusingStream | None, key: object, size: int) -> None:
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

    def let_go(self, *streams: ReusingStream) -> None:
        """Drop what these streams, or all, have finished with."""
        with self._lock:
            for stream in streams or list(self._holds):
                self._let_go(stream)

    def held(self) -> list[object]:
        """The objects that it keeps alive for the device, apart from dropped blocks."""
        with self._lock:
            self.let_go()
            return [
                what for holds in self._holds.values() for _, what in holds if type(what) is tuple
            ]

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

    def sweep(self, taker: Any = None, key: object = None) -> None:
        """Free each dropped block, or leave it with the streams that it must wait for."""
        with self._lock:
            self.dropped_bytes = 0
            dropped = [self.dropped.popleft() for _ in range(len(self.dropped))]
            if not dropped:
                return
            busy = self._busy_since(min(born for born, _, _ in dropped))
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
                    taker.spare[key].append(memory)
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

    def _has_room(self, taker: ReusingStream, key: object, size: int) -> bool:
        """Small blocks pile up between sweeps, and every step would pass the whole pile back."""
        return size * self._FEW >= self.sweep_at or len(taker.spare.get(key, ())) < self._FEW

    def _busy_since(self, time: float) -> list[tuple[float, ReusingStream]]:
        """The busy streams that ran at or after `time`, by when they last did."""
        busy = []
        for stream in self.streams():
            left = stream.left
            if left >= time and left != stream.swept:
                if stream.busy():
                    busy.append((left, stream))
                elif left != math.inf and not stream.entered:
                    stream.swept = left
        return sorted(busy, key=lambda entry: entry[0])
