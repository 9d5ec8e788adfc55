"""One loop's streams of one device and priority."""

from __future__ import annotations

import time
from collections import deque
from typing import Protocol
from weakref import WeakSet

from aiogpu._backends.protocol import Events, Place, Stream
from aiogpu._core.runtime import Runtime

LIMIT = 128
"""No GPU runs more kernels at once, and each stream costs half a MiB of device memory."""
WAITING_LIMIT = 32
"""How many streams tasks may take up merely by waiting for the same work."""
_RESCAN_AFTER = 2e-3  # seconds, once a search for an idle stream has failed


class Holder(Protocol):
    in_use: bool
    """Whether it is in a step just now."""

    def lose(self, pool: Pool) -> None:
        """Forget the idle stream that `pool` is taking back."""


class Seat:
    """Who is using a stream."""

    __slots__ = ("stream", "holders", "pins", "follows")

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.holders: set[Holder] = set()
        self.pins: WeakSet[Holder] | None = None  # holders that it cannot be taken from
        self.follows: frozenset[Stream] | None = None  # what it waits for, if that is all it does

    def pin(self, holder: Holder) -> None:
        self.pins = self.pins or WeakSet()
        self.pins.add(holder)

    def unpin(self, holder: Holder) -> None:
        if self.pins:
            self.pins.discard(holder)


class Pool:
    """Hands out a stream for each busy task, and shares them past the limit."""

    def __init__(self, runtime: Runtime, place: Place) -> None:
        self.runtime = runtime
        self.place = place
        self.idle: list[Stream] = []  # a step may pop one, and put it back if it stays idle
        self.streams: list[Stream] = []
        self.seats: dict[Stream, Seat] = {}
        self._abandoned: set[Seat] = set()  # no holders, but work was left on them
        self._waiting: deque[Seat] = deque()
        self._rescan_at = 0.0

    def has_room(self) -> bool:
        return bool(self.idle) or len(self.streams) < LIMIT

    def take(self, holder: Holder, waits: Events = ()) -> tuple[Seat, bool]:
        """A seat for a task that must first wait for `waits`, and whether others are using it."""
        follows = frozenset(event.stream for event in waits)
        if follows and (seat := self._already_waiting(follows)):
            return self.hold(holder, seat.stream), True
        if not self.idle:
            self._refill()
        if not self.idle:
            return self.hold(holder, self._next_in_turn().stream), True
        seat = self.hold(holder, self.idle.pop())
        if follows:
            seat.follows = follows
            self._waiting.append(seat)
        return seat, False

    def hold(self, holder: Holder, stream: Stream) -> Seat:
        seat = self.seats.get(stream) or self.seats.setdefault(stream, Seat(stream))
        seat.holders.add(holder)
        self._abandoned.discard(seat)
        return seat

    def put_to_work(self, seat: Seat) -> None:
        """Stop offering the seat to tasks that only wait."""
        if seat.follows:
            seat.follows = None
            self._waiting.remove(seat)

    def give_back(self, holder: Holder, seat: Seat) -> None:
        seat.holders.discard(holder)
        seat.unpin(holder)
        if not seat.holders and not self._reclaim(seat):
            self._abandoned.add(seat)

    def _already_waiting(self, follows: frozenset[Stream]) -> Seat | None:
        if len(self._waiting) >= WAITING_LIMIT:
            for seat in self._waiting:
                if seat.follows == follows:
                    self._waiting.remove(seat)
                    self._waiting.append(seat)
                    return seat
        return None

    def _refill(self) -> None:
        if len(self.streams) < LIMIT:
            if not any(map(self._reclaim, list(self._abandoned))):
                self.streams.append(self.runtime.lease(self.place))
                self.idle.append(self.streams[-1])
        elif time.perf_counter() >= self._rescan_at and not any(
            self._reclaim(self._next_in_turn()) for _ in range(len(self.seats))
        ):
            self._rescan_at = time.perf_counter() + _RESCAN_AFTER

    def _next_in_turn(self) -> Seat:
        stream = next(iter(self.seats))
        seat = self.seats[stream] = self.seats.pop(stream)
        return seat

    def _reclaim(self, seat: Seat) -> bool:
        if seat.pins or any(holder.in_use for holder in seat.holders) or seat.stream.busy():
            return False
        for holder in seat.holders:
            holder.lose(self)
        self.put_to_work(seat)
        self._abandoned.discard(seat)
        del self.seats[seat.stream]
        self.idle.append(seat.stream)
        return True


class Pools(dict[Place, Pool]):
    """One loop's pools. Only its thread uses them."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def __missing__(self, place: Place) -> Pool:
        return self.setdefault(place, Pool(self.runtime, place))

    def streams(self) -> list[Stream]:
        return [stream for pool in self.values() for stream in pool.streams]
