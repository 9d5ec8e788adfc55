"""In-order queues of Python calls."""

from __future__ import annotations

import heapq
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from aiogpu._cpu.ordering import running
from aiogpu._cpu.workers import Workers
from aiogpu._errors import AiogpuError
from aiogpu._runtime.places import Place
from aiogpu._runtime.streams import Event, Stream

_tickets = itertools.count()


class CpuEvent(Event):
    """A stream's `seq` counts its jobs, so an event is only a number."""

    __slots__ = ()

    stream: CpuStream

    def pending(self) -> bool:
        return self.seq > self.stream.reached

    def needs_the_gil(self) -> bool:
        return True

    def block(self) -> None:
        if not self.pending():
            return
        if os.getpid() != self.stream.pid:
            raise AiogpuError("this array's work was left behind in the parent of a forked process")
        reached = threading.Event()
        self.notify(reached.set)
        reached.wait()

    def notify(self, callback: Callable[[], object]) -> bool:
        stream = self.stream
        with stream.lock:
            if self.seq > stream.reached:
                heapq.heappush(stream.watchers, (self.seq, next(_tickets), callback))
                return True
        callback()
        return True


class CpuStream(Stream):
    def __init__(self, workers: Workers, place: Place) -> None:
        super().__init__(place)
        self.workers = workers
        self.pid = os.getpid()
        self.lock = threading.Lock()
        self.watchers: list[tuple[int, int, Callable[[], object]]] = []
        self._queue: deque[Any] = deque()
        self._active = False

    def __repr__(self) -> str:
        device, priority = self.place
        return f"<CPU stream of device {device}, {priority} priority, at {id(self):#x}>"

    def busy(self) -> bool:
        return self.seq > self.reached

    def record(self) -> CpuEvent:
        event = CpuEvent()
        event.stream = self
        event.seq = self.seq
        return event

    def wait(self, event: Event) -> None:
        if event.pending():
            with self.lock:
                self.seq += 1
                self._push(event)

    def then(self, callback: Callable[[], object]) -> None:
        with self.lock:
            self.seq += 1
            self._push(callback)

    def occupy(self, seconds: float, expired: Callable[[], None] | None) -> Callable[[], None]:
        released = threading.Event()
        self.then(lambda: released.wait(seconds) or (expired and expired()))
        return released.set

    def _push(self, item: Any) -> None:
        self._queue.append(item)
        if not self._active:
            self._active = True
            self._schedule()

    def _schedule(self) -> None:
        self.workers.submit(self._run, self.place.priority == "high")

    def _run(self) -> None:
        """Work through the queue. A stream that must wait for an event gives up its thread."""
        more = True
        while more:
            item = self._queue[0]
            if callable(item):
                running.job, running.device = True, self.place.device
                item()
            elif item.pending():
                item.notify(self._schedule)
                return
            del item
            self._queue.popleft()  # before the count moves, so that the arguments are freed by then
            due = []
            with self.lock:
                self.reached += 1
                while self.watchers and self.watchers[0][0] <= self.reached:
                    due.append(heapq.heappop(self.watchers)[2])
                more = self._active = bool(self._queue)
            for callback in due:
                callback()
