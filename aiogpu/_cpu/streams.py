"""In-order queues of Python calls."""

from __future__ import annotations

import heapq
import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Callable

from aiogpu._cpu.memory import running
from aiogpu._cpu.workers import Workers
from aiogpu._errors import AiogpuError
from aiogpu._runtime.observers import observers
from aiogpu._runtime.places import Place
from aiogpu._runtime.streams import Event, Stream

_MOST_JOBS = 1024  # about what a GPU's queue holds
_MOST_BYTES = 256 << 20  # of the memory that a queue's jobs brought with them
_FEW_JOBS = 16  # that may bring any amount, so that a function of a few huge arrays never blocks
_A_WHILE = 2e-3  # seconds, in which a few brief jobs end

_tickets = itertools.count()


class CpuEvent(Event):
    """A stream's `seq` counts its jobs, so an event is only a number."""

    __slots__ = ()

    stream: CpuStream

    def pending(self) -> bool:
        return self.seq > self.stream.reached

    def pause(self, waited: float) -> float:
        return math.inf

    def needs_the_gil(self) -> bool:
        return True

    def block(self, timeout: float = -1) -> None:
        if not self.pending():
            return
        if os.getpid() != self.stream.pid:
            raise AiogpuError("this array's work was left behind in the parent of a forked process")
        reached = threading.Lock()  # Ctrl-C can break an `Event`
        reached.acquire()
        self.notify(reached.release)
        reached.acquire(timeout=timeout)

    def notify(self, callback: Callable[[], object]) -> bool:
        stream = self.stream
        stream.workers.wake()  # in case Ctrl-C came before `push` did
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
        ready = workers.ready
        self._enlist = ready.appendleft if place.priority == "high" else ready.append
        self.pid = os.getpid()
        self.lock = threading.RLock()  # a signal handler or a finalizer may queue work too
        self.watchers: list[tuple[int, int, Callable[[], object]]] = []
        self._queue: deque[Callable[[], object] | Event | None] = deque()
        self._active = False  # whether a thread has it, or it waits for one or for an event
        self._taken_for: object = None
        self._last_long = 0  # the number of the latest item that is not known to be brief
        self._held: deque[tuple[int, int]] = deque()  # a job's number, and the bytes that it holds
        self._held_bytes = 0
        self._releases: set[Callable[[], None]] = set()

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
            self.push(event)

    def then(self, callback: Callable[[], object]) -> None:
        if self.busy():
            self.push(callback, brief=True)
        else:
            callback()

    def occupy(self, seconds: float, expired: Callable[[], None] | None) -> Callable[[], None]:
        released = threading.Event()

        def sleep() -> None:
            if not released.wait(seconds) and expired:
                expired()
            self._releases.discard(released.set)

        self._releases.add(released.set)
        self.push(sleep)
        return released.set

    def release(self) -> None:
        """End every delay and latch."""
        for release in list(self._releases):
            release()

    def push(self, item: Callable[[], object] | Event, held: int = 0, brief: bool = False) -> None:
        """Queue an event to wait for, or a call that does not raise and that holds some bytes."""
        # Python raises Ctrl-C only after a call or in a loop, so this block's only call is last.
        with self.lock:
            self.seq += 1
            self._queue += (item,)
            if not brief:
                self._last_long = self.seq
            if held:
                self._held += ((self.seq, held),)
                self._held_bytes += held
            if self._active:
                return
            self._active = True
            self._enlist(self._run)
        self.workers.wake()

    def make_room(self) -> None:
        """Hold back a producer that is far ahead, as a GPU's full queue does."""
        if self.seq - self.reached < _MOST_JOBS and self._held_bytes < _MOST_BYTES:
            return
        room = self.record()
        with self.lock:
            if self.seq - self.reached >= _MOST_JOBS:
                room.seq = self.reached + _FEW_JOBS  # which saves most of the wake-ups
            elif len(self._held) > _FEW_JOBS:
                room.seq = self._held[0][0]
            else:
                return
        observers.about_to_block()
        room.block()

    def let_brief_jobs_finish(self) -> None:
        """Wait for a few, if only such are left.

        They fall behind only for want of the GIL, and on an idle stream the next run at once.
        """
        if self._last_long <= self.reached < self.seq:
            few = self.record()
            few.seq = min(few.seq, self.reached + _FEW_JOBS)
            few.block(_A_WHILE)

    def take(self, work: object) -> bool:
        """If it is idle, count the calling thread's work as its job, until `give_back`."""
        with self.lock:
            if self._active:
                return False
            self.seq += 1
            self._queue += (None,)
            self._active, self._taken_for, self._last_long = True, work, self.seq
        return True

    def give_back(self, work: object) -> None:
        """It does nothing unless `work` has the stream, so it may be called again after Ctrl-C."""
        with self.lock:
            if self._taken_for is not work:
                return
            self._taken_for = None
            if self.seq == self.reached + 1 and not self.watchers:
                del self._queue[0]
                self.reached, self._active = self.seq, False
                return
            self._enlist(self._run)  # others are waiting behind it
        self.workers.wake()

    def _schedule(self) -> None:
        self._enlist(self._run)
        self.workers.wake()

    def _run(self) -> None:
        """Work through the queue. A stream that must wait for an event gives up its thread."""
        running.device = self.place.device
        more = True
        while more:
            item = self._queue[0]
            if callable(item):
                item()
            elif item is not None and item.pending():
                item.notify(self._schedule)
                return
            del item
            more = self._advance()

    def _advance(self) -> bool:
        """Count the first item as done, and say whether there are more."""
        self._queue.popleft()  # before the count moves, so that the arguments are freed by then
        due = []
        with self.lock:
            self.reached += 1
            if self._held and self._held[0][0] == self.reached:
                self._held_bytes -= self._held.popleft()[1]
            while self.watchers and self.watchers[0][0] <= self.reached:
                due.append(heapq.heappop(self.watchers)[2])
            more = self._active = bool(self._queue)
        for callback in due:
            callback()
        return more
