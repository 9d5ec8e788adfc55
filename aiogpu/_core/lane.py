"""A task's side of the device: its stream, and what that stream must wait for."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from aiogpu._backends.protocol import Backend, Event, Events, Place, Stream, here
from aiogpu._core.pool import Pool, Pools, Seat

PLACE: ContextVar[Place] = ContextVar("aiogpu.place")
"""The device and priority that the task asked for. Children inherit it with the context."""


class Lane:
    """Keeps one task's work in order, whichever streams it runs on.

    Plain array code cannot be seen coming, so every step runs inside a stream. A lane that has
    done no work only borrows one for the step, and keeps it if the step left it busy.
    """

    __slots__ = (
        "pools",
        "pool",
        "place",
        "backend",
        "stream",
        "seats",
        "visits",
        "waits",
        "outer",
        "in_use",
        "newborn",
        "worked",
        "settled",
        "sharing",
        "inherited",
        "own_end",
        "threaded",
        "__weakref__",
    )

    def __init__(self, pools: Pools, place: Place) -> None:
        self.pools = pools
        self.pool = pools[place]
        self.place = place
        self.backend: Backend = pools.runtime.backend
        self.stream: Any = None  # a Stream: always during a step, and between steps if kept
        self.seats: dict[Pool, Seat] = {}
        self.visits: list[Stream] = []  # the user's own `with stream:` blocks, innermost last
        self.waits: Events = ()  # what the next step must wait for
        self.outer: Lane | None = None  # whose step this one is nested in
        self.in_use = False
        self.newborn: Any = None
        self.worked = False  # its own work is the last thing on the stream
        self.settled = False  # it has worked, so it keeps its stream between steps
        self.sharing = False  # it was put on a stream that others were using
        self.inherited = False  # its stream may be busy with other tasks' work
        self.own_end: Event | None = None  # the end of its own work, before those waits
        self.threaded = False

    def enter(self) -> None:
        """Begin a step."""
        while here.before_next_step:
            here.before_next_step.pop()()
        waits = self.waits
        stream = self.stream
        if stream is None:
            idle = self.pool.idle
            stream = self.stream = idle.pop() if idle and not waits else self._take(waits)
        self.outer = here.lane
        self.in_use = True
        here.lane = self
        stream.enter()
        if waits:
            self.waits = ()
            self.acquire(waits)
        if self.sharing and self.settled:
            self._stop_sharing()

    def leave(self) -> None:
        """End a step."""
        stream = self.stream
        if self.newborn is not None:
            self.backend.seal(self, None, True)
        stream.leave()
        here.lane = self.outer
        self.outer = None
        self.in_use = False
        if self.settled:
            return
        if self.worked:
            self._settle()
        elif stream.busy():
            self._seat()
        elif self.seats:
            self.vacate()
        else:
            self.stream = None
            self.pool.idle.append(stream)

    def begin_work(self, after: Events = ()) -> Stream:
        """The stream for a launch, which is to start after `after`."""
        if not self.settled:
            self._settle()
            if self.sharing:
                self._stop_sharing()
        if after:
            self.acquire(after)
        self.worked = True
        stream: Stream = self.stream
        return stream

    def frontier(self) -> Events:
        """The unfinished work of this lane, and what it waits for."""
        stream = self.stream
        event = stream.record() if stream is not None and stream.busy() else None
        if self.newborn is not None:
            self.backend.seal(self, event, False)
        return (event,) if event else ()

    def acquire(self, events: Events) -> None:
        """Make the running step's later work wait for `events`."""
        stream = self.stream
        for event in events:
            if event.stream is not stream and event.pending():
                if self.worked:
                    self._settle()
                    self.own_end = stream.record()
                    self.worked = False
                self.inherited = True
                stream.wait(event)

    def own_work(self) -> Event | None:
        """The point that the task must reach before it returns.

        Waits that came after its own work are left out: a task that only passes items along
        must not stall on the device, where a timeout would lose the item.
        """
        if self.worked or (not self.inherited and self.stream.busy()):
            event: Event = self.stream.record()
            return event
        return self.own_end

    def pin(self, holder: Lane) -> Stream:
        """Keep the current stream from being handed on while `holder` has it."""
        self.begin_work()
        self.sharing = False
        self._seat().pin(holder)
        stream: Stream = self.stream
        return stream

    def move(self, place: Place) -> None:
        """Carry on with another device or priority."""
        PLACE.set(place)
        if place != self.place:
            self._settle()
            self.place, self.pool = place, self.pools[place]
            self._switch()

    def visit(self, stream: Stream) -> None:
        """Carry on with a stream of the user's."""
        if not self.threaded:
            self._settle()
        self.visits.append(stream)
        self._switch()

    def end_visit(self) -> Stream | None:
        """Go back from the stream last visited, and return it."""
        if not self.visits:
            return None
        stream = self.visits.pop()
        self._switch()
        return stream

    def vacate(self) -> None:
        """Give up every stream, between steps."""
        seats, self.seats = self.seats, {}
        for pool, seat in seats.items():
            pool.give_back(self, seat)
        self.stream = None
        self.settled = self.sharing = self.inherited = False

    def lose(self, pool: Pool) -> None:
        if self.seats.pop(pool).stream is self.stream:
            self.stream = self.own_end = None
            self.worked = self.settled = self.sharing = self.inherited = False

    def _take(self, waits: Events = ()) -> Stream:
        seat = self.seats.get(self.pool)
        if seat is None:
            seat, self.sharing = self.pool.take(self, tuple(e for e in waits if e.pending()))
            self.seats[self.pool] = seat
            self.inherited |= self.sharing
        return seat.stream

    def _seat(self) -> Seat:
        """Keep the stream that this step borrowed."""
        pool = self.pool
        if pool not in self.seats:
            if self.visits:
                self._take()
            else:
                self.seats[pool] = pool.hold(self, self.stream)
        return self.seats[pool]

    def _settle(self) -> None:
        if not self.settled:
            self.settled = True
            self.pool.put_to_work(self._seat())

    def _stop_sharing(self) -> None:
        if self.pool.has_room() and not self.visits:
            pool, seat = self.pool, self.seats.pop(self.pool)
            self._switch()
            pool.give_back(self, seat)

    def _switch(self) -> None:
        """Move to the stream that the place and the visits call for, keeping the work in order."""
        old = self.stream
        visited = (s for s in reversed(self.visits) if s.place.device == self.place.device)
        new = next(visited, None) or self._take()
        if new is not old:
            event = old.record()
            old.leave()
            self.stream = new
            new.enter()
            new.wait(event)


class ThreadLane(Lane):
    """Runs one call in a worker thread, on the stream of the task that asked for it."""

    __slots__ = ("_seat_taken",)

    def __init__(self, owner: Lane) -> None:
        super().__init__(owner.pools, owner.place)
        self.stream = owner.pin(self)
        self._seat_taken = owner.seats[owner.pool]
        self.visits = [self.stream]
        self.settled = self.threaded = True

    def leave(self) -> None:
        del self.visits[1:]
        self._switch()
        super().leave()
        self._seat_taken.unpin(self)
