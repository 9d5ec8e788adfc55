"""Which stream and device a task or a thread is on."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from types import FrameType
from typing import Any, Protocol

from aiogpu._runtime.blocks import Segment, Use
from aiogpu._runtime.observers import observers
from aiogpu._runtime.places import Choice, Place, asked_for, chosen_place, in_generators
from aiogpu._runtime.pool import Lease, Pool, Pools
from aiogpu._runtime.streams import Event, Events, Stream, merge


class ThreadLocal(Protocol):
    """A library's thread-local setting that one task has made, and others must not see."""

    def enter(self) -> None:
        """Put it in force on this thread."""

    def leave(self) -> None:
        """Take it off again."""


class Placement:
    """The half of a `State` that chooses its stream.

    It has none until array work begins. Until then it only collects the events that the work
    will have to wait for, so tasks that do none cost the device nothing. Between steps a thread
    is on CUDA's default stream, so work that no hook sees is slow but in order.
    """

    __slots__ = (
        "pools",
        "runtime",
        "backend",
        "several_devices",
        "asked",
        "place",
        "stream",
        "leases",
        "user_streams",
        "thread_locals",
        "waits",
        "entered",
        "awaiting",
        "sharing",
        "segment",
        "exposure",
        "depth",
        "lent",
        "__weakref__",
    )

    def __init__(self, pools: Pools) -> None:
        self.pools = pools
        self.runtime = pools.runtime
        self.backend = backend = pools.runtime.backend
        self.several_devices = backend.device_count > 1
        self.asked: Place | None = None  # by its scopes
        self.place = pools.place  # which differs after a bare `cudaSetDevice`
        self.stream: Stream | None = None
        self.leases: dict[Pool, Lease] = {}
        self.user_streams: tuple[Stream, ...] = ()  # of `with stream:` blocks, innermost first
        self.thread_locals: tuple[ThreadLocal, ...] = ()
        self.waits: Events = ()  # not yet put on a stream
        self.entered = False
        self.awaiting: Stream | None = None  # whose event it is suspended on
        self.sharing = False  # whether it was put on a stream that others were using
        self.segment: Segment | None = None  # the open one
        self.exposure: Segment | None = None  # of the uses that last until the step ends
        self.depth = 0  # of operations that have begun and not ended
        self.lent = False  # whether another library has its stream, and may queue work at any time

    def enter(self) -> None:
        """Put this thread on the state's device, and on its stream if it has one."""
        if not self.entered:
            if (other := this_thread.entered) is not None:
                other.leave()
            this_thread.entered = self
            self.entered = True
            if self.several_devices:
                self._enter_device()
            if self.stream is not None:
                self.stream.enter(self)
            if self.thread_locals:
                for setting in self.thread_locals:
                    setting.enter()
        if self.several_devices or in_generators or chosen_place() is not self.asked:
            self.locate()

    def leave(self) -> None:
        if not self.entered:
            return
        self.depth = 0  # Ctrl-C may have cut an operation short
        if self.segment is not None or self.exposure is not None:
            self.close(True)
        self.entered = False
        this_thread.entered = None
        if self.runtime.active is self:
            self.runtime.active = None
        if self.thread_locals:
            for setting in reversed(self.thread_locals):
                setting.leave()
        if self.stream is not None:
            self.stream.leave(self)
        if self.several_devices:
            self._leave_device()

    def locate(self) -> None:
        """Go where the running code has asked to be. The state is entered."""
        asked = asked_for(self.pools.place) if in_generators else chosen_place()
        if asked != self.asked:
            self.asked = asked
            self.move(asked or self.pools.place)
        elif self.several_devices:
            self._follow_device()

    def open_scope(self, opener: FrameType | None, **choice: Any) -> Choice:
        """Change the place, for the `with` block that `opener` is entering, or for good."""
        made = Choice(self.pools.place, opener, choice)
        self.runtime.active = None
        self.enter()
        if self.lent:
            self.expose(())
        return made

    def move(self, place: Place) -> None:
        """Carry on with another device or priority. The work stays in order."""
        if place != self.place:
            self._drop_stream()
            self.place = place
            if self.several_devices:
                self.backend.set_device(place.device)

    def claim(self) -> Stream:
        """The stream that the next work goes to, taken now if there is none, and entered."""
        self.enter()
        if self.sharing:
            self._stop_sharing()
        stream = self.stream
        if stream is None:
            stream = (self.user_streams and self._chosen()) or self._lease().stream
            self.stream = stream
            stream.enter(self)
            self._enter_stream(stream)
        if self.waits:
            waits, self.waits = self.waits, ()
            for event in waits:
                if event.stream is not stream and event.pending():
                    self.wait(event)
        return stream

    def acquire(self, events: Events) -> None:
        """Make the state's later work wait for `events`."""
        self.waits = merge(self.waits, events)
        if self.runtime.active is self:
            self.runtime.active = None

    def wait(self, event: Event) -> None:
        """Make the stream wait now."""
        assert self.stream is not None
        if observers.tracer is None:
            self.stream.wait(event)
        else:
            observers.tracer.wait(self, self.stream, event)

    def enter_user_stream(self, stream: Stream) -> None:
        self._set_user_streams((stream, *self.user_streams))
        self.claim()

    def exit_user_stream(self) -> Stream | None:
        """Go back from the user's innermost stream, and return it."""
        if not self.user_streams:
            return None
        stream, *others = self.user_streams
        self._set_user_streams(tuple(others))
        return stream

    def pin(self, holder: Placement) -> Lease:
        """Keep the state's stream from being handed on while `holder` has it."""
        self.claim()
        lease = self._lease()
        self.sharing = False
        lease.pin(holder)
        return lease

    def vacate(self) -> None:
        """Give up every stream. The state is not entered."""
        while self.leases:
            pool, lease = self.leases.popitem()
            pool.give_back(self, lease)
        self.stream, self.sharing = None, False

    def lose(self, pool: Pool) -> None:
        """Forget the idle stream that `pool` is taking back."""
        if self.leases.pop(pool).stream is self.stream:
            self.stream, self.sharing = None, False

    def _enter_device(self) -> None:
        if self.backend.current_device() != self.place.device:
            self.backend.set_device(self.place.device)

    def _leave_device(self) -> None:
        if self.place.device != self.pools.place.device:
            self.backend.set_device(self.pools.place.device)

    def _follow_device(self) -> None:
        """CuPy and other libraries set the device behind our back, as to copy from it."""
        if (device := self.backend.current_device()) != self.place.device:
            self.move(self.place._replace(device=device))

    def close(self, exposure: bool = False) -> None:
        raise NotImplementedError

    def expose(self, uses: Sequence[Use]) -> Stream:
        raise NotImplementedError

    def _enter_stream(self, stream: Stream) -> None:
        raise NotImplementedError

    def _leave_stream(self, stream: Stream) -> None:
        """Make the next stream wait for this one."""
        raise NotImplementedError

    def _chosen(self) -> Stream | None:
        """The stream that its place and its `with stream:` blocks call for, if it has that."""
        for stream in self.user_streams:
            if stream.place.device == self.place.device:
                return stream
        lease = self.leases.get(self.pools[self.place])
        return lease.stream if lease else None

    def _set_user_streams(self, streams: tuple[Stream, ...]) -> None:
        self.enter()
        self.user_streams = streams
        if self._chosen() is not self.stream:
            self._drop_stream()

    def _drop_stream(self) -> None:
        if (stream := self.stream) is not None:
            self._leave_stream(stream)
            stream.leave(self)
            self.stream = self.runtime.active = None

    def _lease(self) -> Lease:
        pool = self.pools[self.place]
        if pool not in self.leases:
            lease, self.sharing = pool.take(self)
            if self.leases.setdefault(pool, lease) is not lease:  # a signal handler came first
                pool.give_back(self, lease)
        return self.leases[pool]

    def _stop_sharing(self) -> None:
        pool = self.pools[self.place]
        if pool.has_room() and not self.user_streams and pool in self.leases:
            self._drop_stream()
            pool.give_back(self, self.leases.pop(pool))
            self.sharing = False


class _ThisThread(threading.local):
    entered: Placement | None = None
    """The state whose stream and device this thread is on."""

    def leave(self) -> None:
        if self.entered is not None:
            self.entered.leave()


this_thread = _ThisThread()


def close_scope(choice: Choice, exception: object) -> None:
    closing = exception is GeneratorExit
    choice.undo(closing)
    if (state := this_thread.entered) is not None:
        state.runtime.active = None
        if not closing:
            state.locate()
            if state.lent:
                state.expose(())
