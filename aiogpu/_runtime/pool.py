"""One loop's streams of one device and priority."""

from __future__ import annotations

import time
from typing import Protocol
from weakref import WeakSet

from aiogpu._runtime.backend import Place, Stream
from aiogpu._runtime.runtime import Runtime

LIMIT = 128
"""No GPU runs more kernels at once, and each stream costs half a MiB of device memory."""
_RESCAN_AFTER = 2e-3  # seconds, once a search for an idle stream has failed


class Holder(Protocol):
    in_step: bool
    awaiting: Stream | None
    """The stream whose work it is waiting for, and will likely add to."""

    def lose(self, pool: Pool) -> None:
        """Forget the idle stream that `pool` is taking back."""


class Seat:
    """Who is using a stream."""

    __slots__ = ("stream", "holders", "pins")

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.holders: set[Holder] = set()
        self.pins: WeakSet[Holder] | None = None  # holders that it cannot be taken from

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
        self.idle: list[Stream] = []
        self.streams: list[Stream] = []
        self.seats: dict[Stream, Seat] = {}
        self._abandoned: set[Seat] = set()  # no holders, but work was left on them
        self._rescan_at = 0.0

    def has_room(self) -> bool:
        return bool(self.idle) or len(self.streams) < LIMIT

    def crowded(self) -> bool:
        return len(self.seats) > LIMIT // 4

    def take(self, holder: Holder) -> tuple[Seat, bool]:
        """A seat, and whether others are using it."""
        if not self.idle:
            self._refill()
        if shared := not self.idle:
            seat = self._next_in_turn()
            self._abandoned.discard(seat)
        else:
            stream = self.idle.pop()
            seat = self.seats[stream] = Seat(stream)
        seat.holders.add(holder)
        return seat, shared

    def give_back(self, holder: Holder, seat: Seat) -> None:
        seat.holders.discard(holder)
        seat.unpin(holder)
        if not seat.holders and not self.reclaim(seat):
            self._abandoned.add(seat)

    def _refill(self) -> None:
        if len(self.streams) < LIMIT:
            if not any(map(self.reclaim, list(self._abandoned))):
                self.streams.append(self.runtime.lease(self.place))
                self.idle.append(self.streams[-1])
        elif time.perf_counter() >= self._rescan_at and not any(
            self.reclaim(self._next_in_turn()) for _ in range(len(self.seats))
        ):
            self._rescan_at = time.perf_counter() + _RESCAN_AFTER

    def _next_in_turn(self) -> Seat:
        stream = next(iter(self.seats))
        seat = self.seats[stream] = self.seats.pop(stream)
        return seat

    def reclaim(self, seat: Seat) -> bool:
        """Take a stream back from its holders, if it is idle."""
        stream = seat.stream
        if (
            seat.pins
            or any(h.in_step or h.awaiting is stream for h in seat.holders)
            or stream.busy()
        ):
            return False
        for holder in seat.holders:
            holder.lose(self)
        self._abandoned.discard(seat)
        del self.seats[seat.stream]
        self.idle.append(seat.stream)
        return True


class Pools(dict[Place, Pool]):
    """One loop's pools. Only its thread uses them."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.backend = runtime.backend
        self.place = Place(self.backend.current_device(), "normal")  # of tasks that name none

    def __missing__(self, place: Place) -> Pool:
        return self.setdefault(place, Pool(self.runtime, place))

    def streams(self) -> list[Stream]:
        return [stream for pool in self.values() for stream in pool.streams]
