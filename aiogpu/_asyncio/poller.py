"""Resumes whoever waits for an event, without ever blocking the loop.

There are three tiers. A lone task spins on the event for some microseconds. Then the oldest
event of each stream is polled once per turn of the loop. Then a timer polls, ever more rarely.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sized
from functools import partial
from heapq import heapify, heappop, heappush
from math import inf
from time import perf_counter

from aiogpu._asyncio.alarm import CoarseAlarm, TimerfdAlarm, make_alarm
from aiogpu._runtime.streams import Event, Stream

_TURN = 400e-6  # seconds that a task may keep the loop with awaits that never suspend
_EAGER = 250e-6  # seconds of polling on every turn, after the last sign of life
_pollers: set[weakref.ref[Poller]] = set()  # a WeakSet cannot be copied while threads add to it


def pollers() -> list[Poller]:
    """Those of the loops that are open."""
    return [poller for reference in list(_pollers) if (poller := reference())]


class Watch:
    """Something to do, on the loop, once an event is reached."""

    __slots__ = ("event", "live")

    event: Event
    live: bool

    def fire(self) -> None:
        raise NotImplementedError


class Call(Watch):
    """A callback that the poller makes."""

    __slots__ = ("_poller", "_callback")

    def __init__(self, poller: Poller, event: Event, callback: Callable[[], object]) -> None:
        self.event = event
        self.live = True
        self._poller = poller
        self._callback = callback
        poller.add(self)

    def fire(self) -> None:
        callback, self._callback = self._callback, bool  # it may refer back to us
        callback()

    def cancel(self) -> None:
        self._callback = bool
        self._poller.cancel(self)


class Follow(Call):
    """Has an event polled, also after the loop has closed, since only that runs its host work."""

    __slots__ = ()

    def __init__(self, poller: Poller, event: Event) -> None:
        super().__init__(poller, event, bool)


class Poller:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        # Taken before the loop is hooked: polling wakes no task by itself.
        self._loop = loop
        self._soon = loop.call_soon
        self.soon_threadsafe = loop.call_soon_threadsafe
        self._ready: Sized = getattr(loop, "_ready", ())  # uvloop does not show its queue
        self._alarm: CoarseAlarm | TimerfdAlarm | None = None
        self._watches: dict[Stream, list[tuple[int, int, Watch]]] = {}  # a heap for each stream
        self._fresh: list[Watch] = []  # not polled yet. Most short kernels never reach a heap
        self._due: deque[Watch] = deque()
        self._tickets = itertools.count()
        self._cancelled = 0
        self._scheduled = False
        self._polling = False  # whether this backend's events need it
        self._stirred_at = 0.0
        self._turn_ends = 0.0
        _pollers.add(reference := weakref.ref(self, _pollers.discard))
        self._forget = partial(_pollers.discard, reference)

    def spin_until_done(self, event: Event) -> bool:
        """Wait in place if that is cheaper than suspending. True if the event was reached."""
        if (self._due or self._ready or self._scheduled) and event.seq > event.stream.reached:
            return False
        now = perf_counter()
        if not self._turn_ends:
            self._turn_ends = now + _TURN
        elif now > self._turn_ends:
            return False
        return event.spin_until_done()

    def add(self, watch: Watch) -> None:
        self._fresh.append(watch)
        self._turn_ends = 0.0
        if self._polling or not watch.event.notify(self._wake):
            self._polling = True
            if not self._scheduled:
                self._scheduled = True
                self._soon(self._tick)

    def cancel(self, watch: Watch) -> None:
        watch.live = False
        self._cancelled += 1
        # Dead entries leave at the head of their heap. Those behind a long wait must not pile up.
        if self._cancelled % 256 == 0 and 2 * self._cancelled > self.size():
            self._cancelled = 0
            self._fresh = [watch for watch in self._fresh if watch.live]
            for heap in self._watches.values():
                heap[:] = [entry for entry in heap if entry[2].live]
                heapify(heap)

    def size(self) -> int:
        return len(self._fresh) + sum(map(len, self._watches.values()))

    def watches(self) -> list[Watch]:
        """Those that are live. Any thread may ask."""
        queued = [entry[2] for heap in list(self._watches.values()) for entry in list(heap)]
        return [watch for watch in self._fresh + queued if watch.live]

    def close(self) -> None:
        self._forget()
        for watch in self.watches():
            if isinstance(watch, Follow) and watch.event.pending():
                threading.Thread(target=watch.event.block, daemon=True).start()
        if self._alarm:
            self._alarm.close()

    def _wake(self) -> None:
        """From any thread."""
        if not self._scheduled:
            self._scheduled = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.soon_threadsafe(self._tick)

    def _ring(self) -> None:
        if not self._scheduled:
            self._tick()

    def _tick(self) -> None:
        due, watches = self._due, self._watches
        self._scheduled = False
        for stream, heap in list(watches.items()):
            while heap and not ((watch := heap[0][2]).live and watch.event.pending()):
                due.append(heappop(heap)[2])
            if not heap:
                del watches[stream]
        fresh, self._fresh = self._fresh, []
        for watch in fresh:
            event = watch.event
            oldest = watches.get(event.stream)
            if (not oldest or event.seq < oldest[0][0]) and not event.pending():
                due.append(watch)
            else:
                if self._polling:
                    event.notify(self._wake)
                heap = watches.setdefault(event.stream, [])
                heappush(heap, (event.seq, next(self._tickets), watch))
        stirred = bool(due or fresh)
        try:
            # Tasks resume from here, not through `call_soon`, which would cost as much again.
            while due:
                watch = due.popleft()
                if watch.live:
                    watch.live = False
                    watch.fire()
        finally:
            if due or (watches and self._polling):
                self._poll_again(stirred)

    def _poll_again(self, stirred: bool) -> None:
        now = perf_counter()
        if stirred:
            self._stirred_at = now
        if self._scheduled:
            return
        waited = now - self._stirred_at
        oldest = (heap[0][2].event for heap in self._watches.values() if heap)
        if self._due or (waited < _EAGER and not all(event.needs_the_gil() for event in oldest)):
            self._scheduled = True
            self._soon(self._tick)
            return
        pauses = (heap[0][2].event.pause(waited) for heap in self._watches.values() if heap)
        if (pause := min(pauses, default=inf)) < inf:
            self._alarm = self._alarm or make_alarm(self._loop, self._ring)
            self._alarm.set(pause)
