"""One loop's or thread's streams of one device and priority."""

from __future__ import annotations

import time
from typing import Protocol
from weakref import WeakSet

from aiogpu._runtime.places import Place
from aiogpu._runtime.runtime import Runtime
from aiogpu._runtime.streams import Stream

LIMIT = 128
"""No GPU runs more kernels at once, and each stream costs half a MiB of device memory."""
_RESCAN_AFTER = 2e-3  # seconds, once a search for an idle stream has failed


class Holder(Protocol):
    entered: bool
    awaiting: Stream | None
    """The stream whose work it is waiting for, and will likely add to."""

    def lose(self, pool: Pool) -> None:
        """Forget the idle stream that `pool` is taking back."""


class Lease:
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
        self.leases: dict[Stream, Lease] = {}
        self._abandoned: set[Lease] = set()  # no holders, but work was left on them
        self._rescan_at = 0.0

    def has_room(self) -> bool:
        return bool(self.idle) or len(self.streams) < LIMIT

    def take(self, holder: Holder) -> tuple[Lease, bool]:
        """A lease, and whether others are using it."""
        if not self.idle:
            self._refill()
        if shared := not self.idle:
            lease = self._next_in_turn()
            self._abandoned.discard(lease)
        else:
            stream = self.idle.pop()
            lease = self.leases[stream] = Lease(stream)
        lease.holders.add(holder)
        return lease, shared

    def give_back(self, holder: Holder, lease: Lease) -> None:
        lease.holders.discard(holder)
        lease.unpin(holder)
        if not lease.holders and not self.reclaim(lease):
            self._abandoned.add(lease)

    def _refill(self) -> None:
        if len(self.streams) < LIMIT:
            if not any(map(self.reclaim, list(self._abandoned))):
                self.streams.append(self.runtime.take_stream(self.place))
                self.idle.append(self.streams[-1])
        elif time.perf_counter() >= self._rescan_at and not any(
            self.reclaim(self._next_in_turn()) for _ in range(len(self.leases))
        ):
            self._rescan_at = time.perf_counter() + _RESCAN_AFTER

    def _next_in_turn(self) -> Lease:
        stream = next(iter(self.leases))
        lease = self.leases[stream] = self.leases.pop(stream)
        return lease

    def reclaim(self, lease: Lease) -> bool:
        """Take a stream back from its holders, if it is idle."""
        stream = lease.stream
        if (
            lease.pins
            or any(h.entered or h.awaiting is stream for h in lease.holders)
            or stream.busy()
        ):
            return False
        for holder in lease.holders:
            holder.lose(self)
        self._abandoned.discard(lease)
        del self.leases[lease.stream]
        self.idle.append(lease.stream)
        return True


class Pools(dict[Place, Pool]):
    """One loop's or thread's pools. No other thread uses them."""

    def __init__(self, runtime: Runtime, place: Place | None = None) -> None:
        self.runtime = runtime
        self.place = place or Place(runtime.backend.first_device(), "normal")
        """Of tasks that ask for none."""

    def __missing__(self, place: Place) -> Pool:
        return self.setdefault(place, Pool(self.runtime, place))

    def streams(self) -> list[Stream]:
        return [stream for pool in self.values() for stream in pool.streams]
