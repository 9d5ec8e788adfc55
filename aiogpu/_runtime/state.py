"""A task's side of the device: its stream, and what that stream must wait for."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from aiogpu._runtime.backend import Backend, Event, Events, Place, Stream, current
from aiogpu._runtime.ordering import merge
from aiogpu._runtime.pool import Pool, Pools, Seat

PLACE: ContextVar[Place] = ContextVar("aiogpu.place")
"""The device and priority that the task asked for. Children inherit it with the context."""


class Lane:
    """Keeps one task's work in order, whichever streams it runs on.

    A state has no stream until the backend sees array work begin. Until then it only collects
    the events that the work will have to wait for, so tasks that do none cost the device nothing.
    Work that the backend fails to see goes to the default stream, which is slow but in order.
    """

    __slots__ = (
        "pools",
        "backend",
        "place",
        "stream",
        "seats",
        "visits",
        "waits",
        "outer",
        "in_step",
        "awaiting",
        "newborn",
        "worked",
        "sharing",
        "inherited",
        "own_end",
        "__weakref__",
    )

    threaded = False

    def __init__(self, pools: Pools) -> None:
        self.pools = pools
        self.backend: Backend = pools.backend
        self.place = pools.place
        self.stream: Any = None
        self.seats: dict[Pool, Seat] = {}
        self.visits: tuple[Stream, ...] = ()  # the user's `with stream:` blocks, innermost first
        self.waits: Events = ()  # not yet put on a stream
        self.outer: Lane | None = None  # whose step this one is nested in
        self.in_step = False
        self.awaiting: Stream | None = None
        self.newborn: Any = None
        self.worked = False  # its own work is the last thing on its stream
        self.sharing = False  # it was put on a stream that others were using
        self.inherited = False  # its stream may be busy with other tasks' work
        self.own_end: Event | None = None  # the end of its own work, before those waits

    def enter(self) -> None:
        """Begin a step."""
        local = current.__dict__
        while local["before_next_step"]:
            local["before_next_step"].pop()()
        if (outer := local["state"]) is not None:
            self.outer = outer
            if outer.stream is not None:
                outer.stream.leave()
        if self.waits:
            # Many tasks that only wait for one kernel must not keep a stream busy each.
            for pool, seat in list(self.seats.items()):
                if pool.crowded():
                    pool.reclaim(seat)
        local["state"] = self
        self.awaiting = None
        self.in_step = True
        if self.stream is not None:
            self.stream.enter()
            if self.waits:
                self._wait()
            if self.sharing:
                self._stop_sharing()
        usual = self.pools.place
        if (place := PLACE.get(usual)) is not usual or self.place is not usual:
            self._go(place)

    def leave(self) -> None:
        """End a step."""
        if self.newborn is not None:
            self.backend.seal(self, None, True)
        if self.stream is not None:
            self.stream.leave()
        self.in_step = False
        current.state = outer = self.outer
        if outer is not None:
            self.outer = None
            if outer.stream is not None:
                outer.stream.enter()

    def claim(self) -> Stream:
        """The stream that the running step's work goes to, taken now if it has none."""
        if self.stream is None:
            self.stream = self._take()
            self.stream.enter()
            self._wait()
        stream: Stream = self.stream
        return stream

    def begin_work(self) -> Stream:
        stream: Stream = self.stream or self.claim()
        self.worked = True
        return stream

    def frontier(self) -> Events:
        """The unfinished work of this state, and what it waits for."""
        stream = self.stream
        event = stream.record() if stream is not None and stream.busy() else None
        if self.newborn is not None:
            self.backend.seal(self, event, False)
        if self.waits:
            self.waits = tuple([waited for waited in self.waits if waited.pending()])
        return merge(self.waits, (event,)) if event else self.waits

    def acquire(self, events: Events) -> None:
        """Make the task's later work wait for `events`."""
        self.waits = merge(self.waits, events)
        if self.in_step and self.stream is not None:
            self._wait()

    def own_work(self) -> Event | None:
        """The point that the task must reach before it returns.

        Waits that came after its own work are left out: a task that only passes items along
        must not stall on the device, where a timeout would lose the item.
        """
        if self.stream is None or (self.inherited and not self.worked):
            return self.own_end
        event: Event = self.stream.record()
        return event

    def hand_over(self) -> Events:
        """The frontier, for one who takes it over: the task need not reach it before it returns."""
        self.worked, self.inherited, self.own_end = False, True, None
        return self.frontier()

    def end(self) -> Event:
        """The point after everything that the task has queued or waits for."""
        if self.stream is None and len(waits := self.frontier()) == 1:
            return waits[0]  # tasks that only wait must not use up the streams
        return self.claim().record()

    def pin(self, holder: Lane) -> Seat:
        """Keep the task's stream from being handed on while `holder` has it."""
        self.begin_work()
        self._take()
        self.sharing = False
        seat = self.seats[self.pools[self.place]]
        seat.pin(holder)
        return seat

    def move(self, place: Place) -> None:
        """Carry on with another device or priority."""
        PLACE.set(place)
        self._go(place)

    def visit(self, stream: Stream) -> None:
        """Carry on with a stream of the user's."""
        self.claim()
        self.visits = (stream, *self.visits)
        self._switch()

    def end_visit(self) -> Stream | None:
        """Go back from the stream last visited, and return it."""
        if not self.visits:
            return None
        self.claim()
        stream, self.visits = self.visits[0], self.visits[1:]
        self._switch()
        return stream

    def vacate(self) -> None:
        """Give up every stream, between steps."""
        while self.seats:
            pool, seat = self.seats.popitem()
            pool.give_back(self, seat)
        self._forget_stream()

    def lose(self, pool: Pool) -> None:
        if self.seats.pop(pool).stream is self.stream:
            self._forget_stream()

    def _forget_stream(self) -> None:
        self.stream = self.own_end = None
        self.worked = self.sharing = self.inherited = False

    def _take(self) -> Stream:
        pool = self.pools[self.place]
        if pool not in self.seats:
            self.seats[pool], self.sharing = pool.take(self)
            self.inherited |= self.sharing
        return self.seats[pool].stream

    def _wait(self) -> None:
        stream = self.stream
        waits, self.waits = self.waits, ()
        for event in waits:
            if event.stream is not stream and event.pending():
                if self.worked:
                    self.own_end = stream.record()
                    self.worked = False
                self.inherited = True
                stream.wait(event)

    def _go(self, place: Place) -> None:
        moved, self.place = place != self.place, place
        if self.stream is None:
            if place.device != self.pools.place.device:
                self.claim()  # which makes the device current
        elif moved:
            self._switch()

    def _stop_sharing(self) -> None:
        pool = self.pools[self.place]
        if pool.has_room() and not self.visits and pool in self.seats:
            seat = self.seats.pop(pool)
            self._switch()
            pool.give_back(self, seat)

    def _switch(self) -> None:
        """Move to the stream that the place and the visits call for, keeping the work in order."""
        old = self.stream
        visited = (stream for stream in self.visits if stream.place.device == self.place.device)
        new = next(visited, None) or self._take()
        if new is not old:
            event = old.record()
            old.leave()
            self.stream = new
            new.enter()
            new.wait(event)


class ThreadLane(Lane):
    """Runs one call in a worker thread, on the stream of the task that asked for it."""

    __slots__ = ("owner", "_seat")

    threaded = True

    def __init__(self, owner: Lane) -> None:
        super().__init__(owner.pools)
        self.owner = owner
        self._seat = owner.pin(self)
        self.place = owner.place
        self.stream = owner.stream
        self.visits = (self.stream,)  # so that it never asks the pool, which is the loop's

    def leave(self) -> None:
        self.visits = self.visits[-1:]
        self._switch()
        super().leave()
        self._seat.unpin(self)
